"""The benchmark's published models, without the hub."""

import dataclasses

import pytest
import transformers

import apollo_tvm
from apollo_tvm.bench import hub
from tests.helpers import assert_close


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(hub, "PACKAGES", ("numpy", "not_a_package"))
    with pytest.raises(apollo_tvm.ModelError, match="pip install not_a_package$"):
        hub.HUB_MODELS["minilm"].module()


def test_a_tiny_bert_is_right_from_torch_and_from_its_kept_export(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path / "bert")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    published = dataclasses.replace(hub.HUB_MODELS["bert-base"], repository=str(tmp_path / "bert"))
    inputs, path = published.inputs(), published.onnx_file()
    inputs["attention_mask"][:, 100:] = 0
    for source in (path, published.module()):
        model = apollo_tvm.compile(source, list(inputs.values()))
        assert not model.plan.fallbacks
        assert_close(model(*inputs.values()), published.reference(inputs))
    written = path.stat().st_mtime_ns
    assert published.onnx_file().stat().st_mtime_ns == written
