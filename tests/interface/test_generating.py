"""The example and the benchmark of generation, on a tiny decoder in the form of the published ones."""

import runpy
from pathlib import Path

import numpy as np
import onnx
from typer.testing import CliRunner

import apollo_tvm
from apollo_tvm.bench.generate import files, measure
from apollo_tvm.cli import application
from tests.frontend.test_decoding import model_of
from tests.helpers import normal

PAST = "float[b, 1, p, 64]"
HEADER = f"""(int64[b, s] input_ids, int64[b, t] attention_mask,
    {PAST} "past_key_values.k", {PAST} "past_key_values.v")
    => (float[] logits, float[] "present.k", float[] "present.v")"""
BODY = """one = Constant<value_int = 1>()  axes = Constant<value_ints = [1]>()
    count = Constant<value_int = 50>()
    used = ReduceSum<keepdims = 0>(attention_mask, axes)  last = Sub(used, one)  lasts = Cast<to = 6>(last)
    shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    ids = Mod(input_ids, count)  x = Gather(table, ids)
    y, "present.k", "present.v" = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>
        (x, "", "", "past_key_values.k", "past_key_values.v", lasts, total)
    logits = MatMul(y, head)"""


def test_from_the_command_line_to_tokens_and_times(default_cache, tmp_path, monkeypatch):
    decoder = files.Decoder("tiny", "none", "fp32", contexts=(5,))
    (folder := files.cache_folder() / "decoders" / "tiny").mkdir(parents=True)
    onnx.save(
        model_of(HEADER, BODY, {"table": normal(50, 192), "head": normal(64, 50)}), folder / "model.onnx"
    )
    monkeypatch.setitem(files.DECODERS, "tiny", decoder)
    monkeypatch.setattr(measure, "PAUSE_SECONDS", 0)

    def cli(*words):
        result = CliRunner().invoke(application(), list(map(str, words)))
        assert result.exit_code == 0, result.exception
        return result.output

    cli("compile", decoder.file(), "-o", tmp_path / "saved", "--state", "past_key_values.* = present.*")
    assert "logits: float32 1x1x50" in cli(
        "run", tmp_path / "saved", "--shape", "input_ids=1x1", "--shape", "attention_mask=1x1"
    )
    assert "tiny, step after 5" in cli("bench", "tiny", "--rounds", "1")

    example = runpy.run_path(str(Path(__file__).parents[2] / "scripts/examples/stream_text.py"))
    tokens, peer = [3, 4, 5], measure.OnnxRuntime(decoder)
    for _ in range(6):
        tokens.append(peer.start()(np.array([tokens]), 0).argmax())
    assert list(example["generate"](apollo_tvm.load(tmp_path / "saved"), tokens[:3], 6, -1)) == tokens[3:]
