"""Cut a graph into runs of our nodes, between those that PyTorch runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.torch_backend.roles import Role, Roles, picks


@dataclass(frozen=True, eq=False)
class Segment:
    inputs: Sequence[Any]
    nodes: Sequence[Any]
    """In order, with the views and fills that it repeats."""
    outputs: Sequence[Any]


def cut(graph: Any, roles: Roles) -> list[Segment | Any]:
    """Segments and PyTorch's nodes, in the order in which they run."""
    runs = list(_runs(graph, roles))
    rank = {node: n for n, node in enumerate(graph.nodes)}
    needed = {roles.base(source) for source in graph.output_node().all_input_nodes}
    parts: list[Segment | Any] = []
    for run in reversed(runs):
        if not isinstance(run, list):
            needed.update(map(roles.base, run.all_input_nodes))
            parts.append(run)
        elif outputs := [node for node in run if node in needed]:
            inputs, nodes = (sorted(each, key=rank.__getitem__) for each in _reach(outputs, set(run), roles))
            needed.update(inputs)
            parts.append(Segment(inputs, nodes, outputs))
    return parts[::-1]


def _runs(graph: Any, roles: Roles) -> Iterator[list[Any] | Any]:
    """The graph's own order keeps few tensors alive, so a run ends only where PyTorch needs its results."""
    pending: dict[Any, None] = {}
    placed: set[Any] = set()
    for node in graph.nodes:
        if node.op != "call_function" or node in placed:
            continue
        together = [node, *(pick for pick in picks(node) if roles[pick] is roles[node])]
        placed.update(together)
        if roles[node] is Role.OURS:
            pending |= dict.fromkeys(together)
        elif roles[node] is Role.TORCH:
            waits = any(roles.base(source) in pending for source in node.all_input_nodes)
            if pending and (waits or node.is_impure(impure_random=False)):
                yield list(pending)
                pending = {}
            yield from together
    yield list(pending)


def _reach(outputs: Sequence[Any], owned: set[Any], roles: Roles) -> tuple[set[Any], set[Any]]:
    inputs, nodes, stack = set(), set(), list(outputs)
    while stack:
        node = stack.pop()
        if node in nodes or roles[node] is Role.SIZE:
            continue
        is_fill = roles[node] is Role.OURS and all(roles[each] is Role.SIZE for each in node.all_input_nodes)
        if node in owned or is_fill or roles[node] is Role.VIEW:
            nodes.add(node)
            stack += node.all_input_nodes
        else:
            inputs.add(node)
    return inputs, nodes
