"""A scatter-add. Its output view depends on data, so it is no MDH and has schedules of its own."""

from __future__ import annotations

from dataclasses import dataclass

from relay_passes.expr.index import Index, flatten, product
from relay_passes.expr.scalar import (
    FALSE,
    TRUE,
    Buffer,
    Scalar,
    cast,
    coordinate,
    index_value,
    load,
    not_negative,
    select,
)


@dataclass(frozen=True)
class Scatter:
    """`result = start`, and then `result[indices[n], :] += updates[n, :]` for each `n` in order."""

    start: Buffer | Scalar | None
    """None if the result holds it already."""
    indices: Buffer
    updates: Buffer
    result: Buffer
    count: Index
    """Of updates."""
    limits: tuple[Index, ...]
    """The lengths of the axes that one index tuple names."""
    columns: Index
    adds: bool = True
    """Otherwise an update overwrites its row, so the last one stays."""

    @property
    def rows(self) -> Index:
        return product(self.limits)

    @property
    def inputs(self) -> list[Buffer]:
        return [each for each in (self.start, self.indices, self.updates) if isinstance(each, Buffer)]

    @property
    def has_rows(self) -> Scalar:
        """A bad index is an error that also stands for row 0, so there must be such a row to write."""
        return not_negative(self.rows - 1)

    def initial(self, offset: Index) -> Scalar:
        assert self.start is not None
        return load(self.start, offset) if isinstance(self.start, Buffer) else self.start

    def is_inside(self, update: Index) -> Scalar:
        inside = TRUE
        for axis, limit in enumerate(self.limits):
            at = cast(load(self.indices, update * len(self.limits) + axis), "int64")
            low = limit * 0 if self.indices.dtype.startswith("u") else -limit
            inside &= (at >= index_value(low)) & (at < index_value(limit))
        return inside

    def row(self, update: Index, guard: Scalar = TRUE) -> Index:
        """Where an update goes. A negative index counts from the end."""
        coordinates = []
        for axis, limit in enumerate(self.limits):
            at = cast(load(self.indices, update * len(self.limits) + axis, guard), "int64")
            if not self.indices.dtype.startswith("u"):
                at = select(at < 0, at + index_value(limit), at)
            coordinates.append(coordinate(at, limit, guard))
        return flatten(coordinates, self.limits)


def stored_index(buffer: Buffer, offset: Index, limit: Index) -> Index:
    """An index below `limit` that the kernel itself has stored, and so need not check."""
    return coordinate(load(buffer, offset), limit, FALSE)
