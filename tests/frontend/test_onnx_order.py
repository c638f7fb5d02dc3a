"""Graphs whose nodes are out of order, which ONNX Runtime runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.onnx.functions import subgraphs
from apollo_tvm.frontend.onnx.order import in_order
from tests.helpers import assert_close, normal, onnx_text

BRANCHING = """
    a = Neg(x)
    b = Exp(a)
    total = ReduceSum<keepdims = 0>(x)
    least = ReduceMin<keepdims = 0>(b)
    c = Greater(total, least)
    y = If(c) <
        then_branch = g1 () => (float[3] t) { u = Add(a, b) v = Abs(u) t = Mul(v, u) },
        else_branch = g2 () => (float[3] e) { u = Neg(b) e = Sub(u, a) }>"""


def shuffle(graph, random):
    nodes = [type(node).FromString(node.SerializeToString()) for node in graph.node]
    for body in (body for node in nodes for body in subgraphs(node)):
        shuffle(body, random)
    del graph.node[:]
    graph.node.extend(random.sample(nodes, len(nodes)))


@settings(max_examples=4)
@given(st.randoms(use_true_random=True))
def test_nodes_may_come_in_any_order(random):
    model = onnx_text("(float[3] x) => (float[3] y)", BRANCHING)
    assert in_order(model) is model
    shuffle(model.graph, random)
    before, compiled = model.SerializeToString(), apollo_tvm.compile(model)
    assert model.SerializeToString() == before
    x = np.abs(normal(3)) + 1
    assert_close(compiled(x), (np.exp(-x) - x) * np.abs(np.exp(-x) - x))
    assert_close(compiled(-x), -np.exp(x) - x)


def test_a_cycle_is_refused():
    model = onnx_text("(float[3] x) => (float[3] y)", "a = Add(x, y) y = Neg(a)")
    with pytest.raises(ModelError, match="Add 'a'.* reads 'y', which nothing before it defines"):
        apollo_tvm.compile(model)
