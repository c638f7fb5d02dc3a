"""The sizes and tables by which kernels find the real rows of a padded batch."""

from __future__ import annotations

from dataclasses import dataclass

from relay_passes.expr.index import Index, Size, as_index
from relay_passes.expr.scalar import Buffer
from relay_passes.expr.term import substitute


@dataclass(frozen=True, eq=False)
class Counted(Size):
    """A size that comes from a mask. Each kernel reads it from a table, so no caller needs to know it."""


@dataclass(frozen=True, eq=False)
class RowPacking:
    """A step of its own, which lists the tokens that are `kept`. Their rows lie together, in order."""

    samples: Index
    length: Index
    kept: Buffer
    starts: Buffer
    """The first row of each sample, and then the number of rows."""
    owners: Buffer
    places: Buffer
    """For each row, its sample and its token."""
    slots: Buffer
    """For each sample and token, its row or -1."""
    rows: Counted
    count: Counted
    sample: Counted
    """All the rows; and where samples take turns, the rows of one and its number."""

    @property
    def tables(self) -> list[Buffer]:
        return [self.starts, self.owners, self.places, self.slots]

    def at_most(self, size: Index) -> Index:
        """What a size is without any padding."""
        most = {self.rows: self.samples * self.length, self.count: self.length, self.sample: as_index(0)}
        return substitute([size], most)[0]


@dataclass(frozen=True)
class Packed:
    """How the kernels of one sub-graph see a packed batch."""

    packing: RowPacking
    whole: frozenset[Buffer] | None = None
    """If the kernels run once for each sample, the tensors of which a sample has no part of its own."""

    def is_local(self, buffer: Buffer) -> bool:
        """Whether it stands for one sample's part of a tensor."""
        return self.whole is not None and type(buffer) is Buffer and buffer not in self.whole

    def room(self, buffer: Buffer) -> Index:
        """The elements to allocate for it. Those that padding leaves unused are never touched."""
        return self.packing.at_most(buffer.size) * (self.packing.samples if self.is_local(buffer) else 1)
