"""Vectors in expressions: whatever varies with a lane axis is a vector of that many lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.targets.cpu.dots import Dot
from relay_passes.expr.index import Axis, as_index
from relay_passes.expr.scalar import Scalar
from relay_passes.expr.term import Term


@dataclass(frozen=True, eq=False)
class Lane(Axis):
    pass


def lane_axis(width: int) -> Lane:
    return Lane("lane", as_index(width))


def lane_of(term: Term) -> Lane | None:
    return next((axis for axis in term.varies_with if isinstance(axis, Lane)), None)


def width_of(term: Term) -> int:
    lane = lane_of(term)
    return lane.extent.hint if lane else 1


@dataclass(frozen=True, eq=False)
class AcrossLanes(Scalar):
    """The lanes of a vector combined by `op`."""

    op: str
    vector: Scalar

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.vector.dtype

    @property
    def children(self) -> Sequence[Term]:
        return (self.vector,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return AcrossLanes(self.op, children[0])

    def dependencies(self) -> frozenset[Term]:
        return frozenset(term for term in self.vector.varies_with if not isinstance(term, Lane))


@dataclass(frozen=True, eq=False)
class Permute(Scalar):
    """Lanes picked from two vectors laid end to end."""

    first: Scalar
    second: Scalar
    picks: tuple[int, ...]

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.first.dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.first, self.second

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Permute(children[0], children[1], self.picks)

    def dependencies(self) -> frozenset[Term]:
        return super().dependencies() | {lane_axis(len(self.picks))}


@dataclass(frozen=True, eq=False)
class Table(Scalar):
    """`entries[number % 16]` in each lane, from a table that fits one AVX-512 register."""

    entries: tuple[float, ...]
    number: Scalar
    dtype = "float32"

    @property
    def children(self) -> Sequence[Term]:
        return (self.number,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Table(self.entries, children[0])


@dataclass(frozen=True, eq=False)
class Woven(Scalar):
    """The first lane of each part, then the second of each, and so on."""

    parts: tuple[Scalar, ...]
    width: int
    """Of one part."""

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.parts[0].dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.parts

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Woven(tuple(children), self.width)

    def dependencies(self) -> frozenset[Term]:
        return super().dependencies() - {lane_axis(self.width)} | {lane_axis(self.width * len(self.parts))}


@dataclass(frozen=True, eq=False)
class Patched(Scalar):
    """`usual`, except in the few lanes where `rare` holds. For those the C library's `op` is called."""

    rare: Scalar
    usual: Scalar
    op: str
    operands: tuple[Scalar, ...]

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.usual.dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.rare, self.usual, *self.operands

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Patched(children[0], children[1], self.op, tuple(children[2:]))


@dataclass(frozen=True, eq=False)
class Dotted(Scalar):
    """`total`, plus in each lane the products of its group of `right` with the one group that `left` is."""

    dot: Dot
    total: Scalar
    left: Scalar
    right: Scalar

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.total.dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.total, self.left, self.right

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Dotted(self.dot, *children)

    def dependencies(self) -> frozenset[Term]:
        operands = self.left.varies_with | self.right.varies_with
        return self.total.varies_with | {term for term in operands if not isinstance(term, Lane)}


@dataclass(frozen=True, eq=False)
class HalvesAdded(Scalar):
    """The sums of a `Dot` that keeps them in halves."""

    dot: Dot
    halves: Scalar
    dtype = "int32"

    @property
    def children(self) -> Sequence[Term]:
        return (self.halves,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return HalvesAdded(self.dot, children[0])
