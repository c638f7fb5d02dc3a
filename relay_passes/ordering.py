"""Keep a graph of groups in topological order while groups merge."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class Ranked(Protocol):
    rank: int


N = TypeVar("N", bound=Ranked)
Neighbours = Callable[[N], Iterable[N]]


def reorder_for_merge(first: N, second: N, before: Neighbours[N], after: Neighbours[N]) -> N | None:
    """Give `first` and the later `second` one rank; or return a node on a path between them.

    Only nodes ranked between the two are visited (Pearce and Kelly's method).
    """
    later = _reach(first, second, after)
    if not isinstance(later, list):
        return later
    earlier = _reach(second, first, before)
    assert isinstance(earlier, list)
    ranks = sorted(node.rank for node in (*earlier, first, second, *later))
    for node, rank in zip(earlier, ranks, strict=False):
        node.rank = rank
    for node, rank in zip(reversed(later), reversed(ranks), strict=False):
        node.rank = rank
    first.rank = second.rank = ranks[len(earlier)]
    return None


def _reach(start: N, end: N, step: Neighbours[N]) -> list[N] | N:
    low, high = sorted((start.rank, end.rank))
    found: dict[N, None] = {}
    stack = [start]
    while stack:
        node = stack.pop()
        for neighbour in step(node):
            if neighbour is end and node is not start:
                return node
            if low < neighbour.rank < high and neighbour not in found:
                found[neighbour] = None
                stack.append(neighbour)
    return sorted(found, key=lambda node: node.rank)
