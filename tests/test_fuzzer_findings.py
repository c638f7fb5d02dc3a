"""Graphs that the fuzzer once found fault with."""

import numpy as np

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text

OPEN_END = -(2**63) + 1


def test_tile_may_give_an_empty_tensor():
    graph = onnx_text(
        "(float[0,2] x, float[3,2] z) => (float[] a, float[] b) <int64[2] twice = {2,3}, int64[2] none = {2,0}>",
        "a = Tile(x, twice) b = Tile(z, none)",
    )
    assert [y.shape for y in apollo_tvm.compile(graph)(normal(0, 2), normal(3, 2))] == [(0, 6), (6, 0)]


def test_a_flipped_open_axis_keeps_its_length():
    graph = onnx_text(
        f"""(float[2,n] x) => (float[] y, float[] z)
        <int64[1] last = {{-1}}, int64[1] end = {{{OPEN_END}}}, int64[1] two = {{-2}}, int64[2] times = {{3,1}}>""",
        "a = Slice(x, last, end, last, last) b = Sub(x, a) y = Tile(b, times) z = Slice(x, last, end, last, two)",
    )
    model = apollo_tvm.compile(graph)
    assert not model.plan.fallbacks
    for x in (normal(2, 0), normal(2, 1), normal(2, 6), normal(2, 37)):
        assert_close(model(x), (np.tile(x - x[:, ::-1], (3, 1)), x[:, ::-2]))
