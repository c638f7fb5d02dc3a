"""A list to which each step of a loop appends a tensor, as exporters write `EmbeddingBag`, is a stack."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator

import onnx

from apollo_tvm.frontend.onnx.functions import all_nodes, subgraphs


def with_stacked_sequences(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The graph's nodes. Such a list, if it is only joined, has become one of its loop's scan outputs."""
    nodes = list(graph.node)
    joins = [node for node in nodes if node.op_type == "ConcatFromSequence"]
    if not joins:
        return nodes
    empty = {node.output[0] for node in nodes if node.op_type == "SequenceEmpty"}
    uses = Counter(_reads(graph))
    for name in (join.input[0] for join in joins if uses[join.input[0]] == 1):
        for at, loop in enumerate(nodes):
            if loop.op_type == "Loop" and name in loop.output[: len(loop.input) - 2]:
                number = list(loop.output).index(name)
                if loop.input[2 + number] in empty:
                    nodes[at] = _stacking(loop, number)
    return nodes


def _stacking(loop: onnx.NodeProto, number: int) -> onnx.NodeProto:
    changed = copy.deepcopy(loop)
    (body,) = subgraphs(changed)
    before, after, uses = body.input[2 + number].name, body.output[1 + number].name, Counter(_reads(body))
    last = next((node for node in body.node if after in node.output), onnx.NodeProto())
    appends = last.op_type == "SequenceInsert" and last.input[0] == before and not any(last.input[2:])
    if not appends or uses[before] + uses[after] > 2:
        return loop
    del changed.input[2 + number], body.input[2 + number], body.output[1 + number]
    changed.output.append(changed.output.pop(number))
    body.output.add(name=last.input[1])
    body.node.remove(last)
    return changed


def _reads(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in all_nodes(graph.node):
        yield from node.input
        yield from (value.name for inner in subgraphs(node) for value in inner.output)
