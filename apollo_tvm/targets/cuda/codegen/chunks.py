"""Find the neighbouring elements that one thread can load or store in a single access."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from apollo_tvm.mdh.form import Store
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.scalar import Buffer, Load, Scalar, bytes_of, value_type
from relay_passes.expr.term import Term

WIDEST_ACCESS = 16  # bytes; every buffer starts at a multiple of it
Access = TypeVar("Access", Load, Store)


@dataclass(frozen=True, eq=False)
class Chunk(Term):
    """`count` elements, loaded at once."""

    buffer: Buffer
    offset: Index
    guard: Scalar
    count: int

    @property
    def children(self) -> Sequence[Term]:
        return self.buffer, self.offset, self.guard

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Chunk(children[0], children[1], children[2], self.count)


@dataclass(frozen=True, eq=False)
class Element(Scalar):
    chunk: Chunk
    position: int

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return value_type(self.chunk.buffer.dtype)

    @property
    def children(self) -> Sequence[Term]:
        return (self.chunk,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Element(children[0], self.position)


def aligned_runs(accesses: Iterable[Access]) -> list[list[Access]]:
    """Runs of two or more consecutive elements under one guard, each starting at a multiple of its length."""
    neighbours: dict[tuple[Buffer, Index, Scalar], dict[int, Access]] = defaultdict(dict)
    for access in accesses:
        constant = dict(access.offset.terms).get((), 0)
        neighbours[access.buffer, access.offset - constant, access.guard][constant] = access
    runs = []
    for (buffer, base, _), free in neighbours.items():
        count = WIDEST_ACCESS // bytes_of(buffer.dtype)
        while count > 1:
            aligned = base.exact_quotient(as_index(count)) is not None
            for start in [at for at in free if aligned and at % count == 0]:
                if all(start + n in free for n in range(count)):
                    runs.append([free.pop(start + n) for n in range(count)])
            count //= 2
    return runs
