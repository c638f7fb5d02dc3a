"""Cut a graph into runs of our nodes, between those that PyTorch runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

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


def donations(graph: Any, parts: Sequence[Segment | Any], roles: Roles) -> dict[Any, Any]:
    """For the result that the graph finally copies over an input, that input, if it may be written at once.

    Nothing later may read the input, and PyTorch may take a view of neither it nor the result.
    """
    readers: dict[Any, list[Any]] = defaultdict(list)
    for part in (*parts, graph.output_node()):
        for source in part.inputs if isinstance(part, Segment) else map(roles.base, part.all_input_nodes):
            readers[source].append(part)

    def may_alias(reader: Segment | Any) -> bool:
        schema = getattr(getattr(reader, "target", None), "_schema", None)
        is_plain = schema and not any(r.alias_info for r in schema.returns) and "unsafe" not in schema.name
        return not isinstance(reader, Segment) and not is_plain

    found = {}
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, source = copy.args[:2]
        others = [reader for reader in readers[target] if reader is not copy]
        is_last = others and isinstance(others[-1], Segment) and source in others[-1].outputs
        if (
            target.op == "placeholder"
            and is_last
            and not any(may_alias(r) for r in (*readers[source], *others) if r is not copy)
        ):
            found[source] = target
    return found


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
