"""How the points of a tile, seen as rows and columns, are shared out among a block's threads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter
from relay_passes.expr.index import ONE, ZERO, Index, as_index

UNROLLED_POINTS = 32  # for one thread; up to here its intermediates can be registers
POINTS_IN_FLIGHT = 16  # in each turn of a loop that is not unrolled


@dataclass(frozen=True)
class Spread:
    """`width` threads share a row, and each takes `vector` neighbouring columns at a time."""

    rows: Index
    columns: Index
    threads: int
    width: int
    vector: int

    @property
    def height(self) -> int:
        return self.threads // self.width

    @property
    def row_steps(self) -> Index:
        return self.rows.ceildiv(self.height)

    @property
    def column_steps(self) -> Index:
        return self.columns.ceildiv(self.width * self.vector)

    @property
    def points(self) -> Index:
        """Of one thread."""
        return self.row_steps * self.column_steps * self.vector

    @property
    def unrolled(self) -> bool:
        return self.points.interval[1] <= UNROLLED_POINTS

    def thread(self, writer: CudaWriter, number: Index) -> Index:
        """The same number, in a form in which `row` and `column` need no division."""
        down, across = writer.digits(number, [self.height, self.width])
        return down * self.width + across

    def row(self, thread: Index, step: Index) -> Index:
        return step * self.height + thread // self.width

    def column(self, thread: Index, step: Index) -> Index:
        return (step * self.width + thread % self.width) * self.vector

    @contextmanager
    def steps(self, writer: CudaWriter, count: Index, innermost: bool = True) -> Iterator[Index]:
        """A loop that may go past `count`, so that it can be unrolled by a few."""
        if self.unrolled:
            with unrolled_loop(writer, count) as step:
                yield step
            return
        group = int(min(POINTS_IN_FLIGHT // self.vector, max(count.interval[1], 1))) if innermost else 1
        with writer.loop(count.ceildiv(group)) as outer, unrolled_loop(writer, group) as inner:
            yield outer * group + inner


def spread_of(rows: Index, columns: Index, threads: int, vector: int) -> Spread:
    """As few threads to a row as keep the block busy and cover a cache line: they have less to exchange."""
    width = max(threads // power_above(rows.hint), WARP // vector)
    if columns.value is not None:  # an open row may be long enough for them all
        width = min(width, power_above(-(-columns.value // vector)))
    return Spread(rows, columns, threads, width, vector)


def power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@contextmanager
def unrolled_loop(writer: CudaWriter, count: Index | int) -> Iterator[Index]:
    if as_index(count) is ONE:
        yield ZERO
    else:
        with writer.loop(count, kind=tirx.ForKind.UNROLLED) as step:
            yield step
