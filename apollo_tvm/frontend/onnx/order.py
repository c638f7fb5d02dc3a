"""Put each node after those that it reads.

ONNX demands that order, but ONNX Runtime does not, and its own converter to float16 appends its casts.
"""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import onnx

from apollo_tvm.frontend.onnx.functions import all_nodes, subgraphs

Owner = onnx.GraphProto | onnx.FunctionProto


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if no node has to move, or else a copy."""
    if all((order := _order(each)) == sorted(order) for each in _owners(model)):
        return model
    model = copy.deepcopy(model)
    for owner in reversed(list(_owners(model))):  # a body is in order before it is copied with its node
        nodes = [copy.deepcopy(owner.node[n]) for n in _order(owner)]
        del owner.node[:]
        owner.node.extend(nodes)
    return model


def _owners(model: onnx.ModelProto) -> Iterator[Owner]:
    for owner in (model.graph, *model.functions):
        yield owner
        yield from (graph for node in all_nodes(owner.node) for graph in subgraphs(node))


def _order(owner: Owner) -> list[int]:
    """As near to the given one as it can be. A cycle stays, and the importer names a node of it."""
    makers = {name: n for n, node in reversed(list(enumerate(owner.node))) for name in node.output if name}
    sorter = TopologicalSorter(
        {n: [makers[name] for name in _reads(node) if name in makers] for n, node in enumerate(owner.node)}
    )
    try:
        sorter.prepare()
    except CycleError:
        return list(range(len(owner.node)))
    order, ready = list[int](), list[int]()
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _reads(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its bodies take from around it."""
    names = set(node.input)
    for body in subgraphs(node):
        own = {each.name for each in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        names |= {each.name for each in body.output}.union(*map(_reads, body.node)) - own
    return names
