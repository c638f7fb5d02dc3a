"""Scatter-add. Each element has one owner, which adds to it in the order of the indices.

So the result does not depend on how many tiles or threads there are.
"""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import Store, store
from apollo_tvm.mdh.scatter import Scatter, stored_index
from apollo_tvm.targets.cpu.codegen.vector_writer import CACHE_LINE, Prefetch
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import vectors, width_for
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index, least
from relay_passes.expr.scalar import TRUE, Buffer, apply, bytes_of, cast, constant, index_value, load

CHUNK = 1024  # indices that are sifted at a time
SERIAL_ELEMENTS = 1 << 15  # fewer are not worth waking a thread for
STRIP_BYTES = 1024  # the narrowest strip of columns that still streams from memory
RUN_BYTES = 256  # neighbouring rows have one owner up to here, so that owners seldom share a cache line
LOOK_AHEAD = 8  # updates between the prefetch of a row and its use
UNROLL = 4


@dataclass(frozen=True)
class CpuScatter:
    """A tile owns a strip of the columns of every `owners`-th run of rows.

    Frequent ids tend to be neighbours, so ranges of rows would leave most of the work to one tile.
    """

    scatter: Scatter
    cpu: Cpu
    atomic = False

    @property
    def strips(self) -> int:
        columns = self.scatter.columns.value or 0
        most = min(columns * self._element_bytes // STRIP_BYTES, self._tiles(self.scatter.updates))
        return max((n for n in range(1, most + 1) if self.cpu.cores % n == 0), default=1)

    @property
    def owners(self) -> int:
        return self._tiles(self.scatter.updates) // self.strips

    @property
    def bytes_per_second(self) -> float:
        return self.cpu.rates.l3_bytes * self.owners * self.strips

    @property
    def _element_bytes(self) -> int:
        return bytes_of(self.scatter.result.dtype)

    def _tiles(self, buffer: Buffer) -> int:
        return 1 if buffer.size.interval[1] < SERIAL_ELEMENTS else self.cpu.cores

    def write(self, writer: Writer) -> None:
        """parallel tile:  result[tile's range] = start
        parallel tile:  for chunk of the indices:  list the updates whose row is the tile's
                                                   for those:  result[row, strip] += updates[n, strip]
        """
        s = self.scatter
        if s.start is not None:
            self._initialise(writer)
        if s.count is ZERO:
            return
        with writer.loop(self.owners * self.strips, "tile", kind=tirx.ForKind.PARALLEL) as tile:
            first, length = self._share(writer, s.columns, self.strips, tile % self.strips)
            updates, rows = (writer.scratch(name, "int64", CHUNK) for name in ("updates", "rows"))
            with writer.loop(s.count.ceildiv(CHUNK), "chunk", kind=tirx.ForKind.SERIAL) as chunk:
                found = self._sift(writer, chunk * CHUNK, tile // self.strips, updates, rows)
                # With a `kind`, no load of the result is hoisted out of the loop that changes it.
                with writer.loop(found, "entry", kind=tirx.ForKind.SERIAL) as entry:
                    ahead = least(entry + LOOK_AHEAD, found - 1)
                    self._prefetch(writer, s.result, stored_index(rows, ahead, s.rows), first)
                    self._prefetch(writer, s.updates, stored_index(updates, ahead, s.count), first)
                    row = writer.let("row", stored_index(rows, entry, s.rows), s.rows)
                    update = writer.let("update", stored_index(updates, entry, s.count), s.count)
                    self._add(writer, row * s.columns + first, update * s.columns + first, length)

    def _share(self, writer: Writer, extent: Index, parts: int, part: Index) -> tuple[Index, Index]:
        """The start and length of one of `parts` ranges, which are whole cache lines."""
        if parts == 1:
            return ZERO, extent
        line = CACHE_LINE // self._element_bytes
        step = extent.ceildiv(parts * line) * line
        if step * parts is extent:
            return part * step, step
        start = writer.let("start", least(part * step, extent), extent + 1)
        return start, writer.let("length", least(start + step, extent) - start, step + 1)

    def _initialise(self, writer: Writer) -> None:
        result, tiles = self.scatter.result, self._tiles(self.scatter.result)
        with writer.loop(tiles, "tile", kind=tirx.ForKind.PARALLEL) as tile:
            start, length = self._share(writer, result.size, tiles, tile)
            at = Axis("at", length)
            self._along(writer, at, store(result, start + at.index, self.scatter.initial(start + at.index)))

    def _sift(self, writer: Writer, start: Index, owner: Index, updates: Buffer, rows: Buffer) -> Index:
        """List the owner's updates and their rows, and count them. A branch would be mispredicted."""
        s, found = self.scatter, writer.scratch("found", "int64", 1)
        run = max(RUN_BYTES // max(s.columns.hint * self._element_bytes, 1), 1)
        writer.assign([store(found, ZERO, constant(0, "int64"))])
        with writer.loop(least(s.count - start, CHUNK)) as n:
            row, slot = s.row(start + n), stored_index(found, ZERO, as_index(CHUNK))
            owned = apply("eq", index_value(row // run % self.owners), index_value(owner))
            owned &= s.is_inside(start + n) if s.start is None else s.has_rows  # row 0 is the caller's
            writer.assign(
                [
                    store(updates, slot, index_value(start + n)),
                    store(rows, slot, index_value(row)),
                    store(found, ZERO, load(found, ZERO) + cast(owned, "int64")),
                ]
            )
        return writer.let("found", stored_index(found, ZERO, as_index(CHUNK + 1)), as_index(CHUNK + 1))

    def _prefetch(self, writer: Writer, buffer: Buffer, row: Index, first: Index) -> None:
        """The hardware takes over on a long row, and overlaps the misses of very short ones by itself."""
        columns, line = self.scatter.columns, CACHE_LINE // bytes_of(buffer.dtype)
        if columns.hint * 4 > line and buffer.size is not ZERO:
            starts = range(0, min(columns.hint // self.strips + line - 1, 8 * line), line)
            nothing = constant(0, buffer.dtype)
            writer.assign([Prefetch(buffer, row * columns + first + at, nothing, TRUE) for at in starts])

    def _add(self, writer: Writer, to: Index, source: Index, length: Index) -> None:
        s, at = self.scatter, Axis("at", length)
        column = ZERO if length is ONE else at.index
        update = load(s.updates, source + column)
        total = load(s.result, to + column) + update if s.adds else update
        self._along(writer, at, store(s.result, to + column, total))

    def _along(self, writer: Writer, axis: Axis, each: Store) -> None:
        if axis not in each.offset.varies_with:
            writer.assign([each])
            return
        for group in vectors(writer, axis.extent, width_for(axis.extent, self.cpu), UNROLL):
            writer.assign([placed for vector in group for placed in vector.stores([each], axis, {})])
