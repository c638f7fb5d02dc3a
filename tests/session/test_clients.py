"""Real libraries, unmodified, get our session through the patch and give the same results."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import apollo_tvm
from apollo_tvm.session import comparison
from devtools import clients
from relay_passes.needed.runs import SKIPPED

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat on a mat ran far away".split()
TEXTS = ["the cat sat on a mat", "a dog", "the dog ran far far away on the mat", "cat"]
INPUTS = "input_ids", "attention_mask", "token_type_ids"


def saved(folder, kind):
    """A BERT of one layer, with its tokenizer and its ONNX export."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = kind(
        transformers.BertConfig(vocab_size=len(WORDS), num_labels=1, initializer_range=0.2, **sizes)
    ).eval()
    tokenizer = transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}, model_max_length=256)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text("{}")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    given = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=True)
    open_sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=256)}
    program = torch.onnx.export(
        model, tuple(given[name] for name in INPUTS), dynamic_shapes=[open_sizes] * 3, verbose=False
    )
    program.save(folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("encoder"), transformers.BertModel)


def check(make, folder, **options):
    plain = make(folder)
    with (
        apollo_tvm.patch_onnxruntime(**options),
        mock.patch.object(comparison, "is_slower", return_value=False),
    ):
        patched = make(folder)
        for _ in range(3):  # perhaps while it compiles; when it is compared; and once it has taken over
            np.testing.assert_allclose(patched.answer(TEXTS), plain.answer(TEXTS), atol=1e-5)
            assert patched.session.wait(120)
    assert patched.session.engine == "apollo-tvm" and SKIPPED in patched.session.model.plan.skipped


def test_fastembed_and_chroma_embed(encoder):
    for make in (clients.fastembed_embedder, clients.chroma_embedder):
        check(make, encoder, skip_padding="attention_mask")


def test_fastembed_reranks(tmp_path):
    check(clients.fastembed_reranker, saved(tmp_path, transformers.BertForSequenceClassification))


def test_sentence_transformers_through_torch_compile(encoder):
    from sentence_transformers import SentenceTransformer

    model, plans = SentenceTransformer(str(encoder), device="cpu"), []
    wanted = model.encode(TEXTS)
    options = {"skip_padding": "attention_mask", "on_plan": plans.append}
    model.compile(backend="apollo", dynamic=True, options=options)
    np.testing.assert_allclose(model.encode(TEXTS), wanted, atol=1e-5)
    assert [SKIPPED in each.skipped for each in plans] == [True]
