"""How compile time and memory grow with the graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from apollo_tvm.bench.tracing import Graph, Value, trace
from apollo_tvm.compiler.entries import compile
from devtools.deployment import Step, in_new_process

INPUTS = {"x": np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)}
_FUNCTIONS = ("Tanh", "Abs", "Sigmoid", "Erf")


def _step(graph: Graph, x: Value, number: int) -> Value:
    """Two operators. Its constant keeps the kernels of one graph from being equal, and so compiled once."""
    return graph.apply(_FUNCTIONS[number % len(_FUNCTIONS)], x * (1 + 1 / (number + 2)))


def chain(operators: int, graph: Graph, x: Value) -> list[Value]:
    for number in range(operators // 2):
        x = _step(graph, x, number)
    return [x]


def diamonds(operators: int, graph: Graph, x: Value) -> list[Value]:
    for number in range(operators // 4):
        x = _step(graph, x, number) - graph.apply("Relu", x)
    return [x]


def branches(operators: int, graph: Graph, x: Value) -> list[Value]:
    return [graph.apply("ReduceSum", _step(graph, x, number), [1]) for number in range(operators // 3)]


def blocks(operators: int, graph: Graph, x: Value) -> list[Value]:
    """Residual feed-forward blocks with attention over the rows, each with weights of its own."""
    f, random, width = graph.functions(), np.random.default_rng(1), INPUTS["x"].shape[1]

    def weight(*shape: int) -> Value:
        return graph.constant(random.normal(0, width**-0.5, shape).astype(np.float32))

    for _ in range(operators // 10):
        mixed = f.softmax(x @ f.transpose(x, [1, 0])) @ x
        hidden = f.gelu(mixed @ weight(width, 2 * width) + weight(2 * width))
        x = f.layer_norm(hidden @ weight(2 * width, width) + x, weight(width), weight(width))
    return [x]


FAMILIES: dict[str, Callable[[int, Graph, Value], list[Value]]] = {
    family.__name__: family for family in (chain, diamonds, branches, blocks)
}


def graph_of(family: str, operators: int) -> onnx.ModelProto:
    return trace(partial(FAMILIES[family], operators), INPUTS)


def measure(family: str, operators: int) -> Step:
    """With no cache, in a process of its own."""
    return in_new_process(partial(compile, graph_of(family, operators), cache=False), INPUTS, None)
