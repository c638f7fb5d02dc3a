"""Matmul and its kin, on a tile of registers.

    for panel of columns:  for pass over the depth:  for a few rows:
        for k:  registers += left[rows, k] * right[k, panel]
        out[rows, panel] = epilogue(registers)

An operand is read in place if it can be, and otherwise packed, with its prologue applied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import transposed_loads
from apollo_tvm.mdh.contraction import Matrices
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.layout import TileBuffer
from apollo_tvm.schedule.tile_loop import nest
from apollo_tvm.targets.cpu.codegen.lanes import lane_axis
from apollo_tvm.targets.cpu.codegen.vector_writer import CACHE_LINE
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import Point, blocks, emit, vector_at
from apollo_tvm.targets.cpu.schedule.parameters import DEPTH_UNROLL, RegisterTile, is_wide, reads_in_place
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.streams import Stream
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index, flatten, greatest, least, product
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Load,
    Scalar,
    Weight,
    bytes_of,
    constant,
    fma,
    load,
    not_negative,
    work,
)
from relay_passes.expr.term import find, substitute

WIDEST_PITCH = 256  # elements between rows of a right operand that is read in place
NEAR_BYTES = 1 << 18  # an operand of this size stays cached
LIGHT_EPILOGUE = 4  # instructions, up to which it is applied to the registers, unrolled


@dataclass(frozen=True)
class _Clock:
    """How many steps of the depth loop have passed, out of how many."""

    now: Index
    end: int

    def within(self, step: Index, steps: Index) -> _Clock:
        count = max(steps.hint, 1)
        return _Clock(self.now * count + step, self.end * count)


@dataclass(frozen=True)
class Contractor:
    writer: Writer
    tile: RegisterTile
    cpu: Cpu
    streams: Sequence[Stream]

    def write(self, m: Matrices) -> None:
        width = self.tile.vectors * self.cpu.lanes
        with nest(self.writer, m.batch) as point:
            left, right = substitute([m.left, m.right], point)
            if not reads_in_place(left, m.depth, is_wide(m.column.extent.hint, self.cpu)):
                left = self._pack(left, m.row, m.depth, m.depth.extent)
            extents = [axis.extent for axis in m.batch]
            clock = _Clock(ZERO, 1).within(flatten(list(point.values()), extents), product(extents))
            for start, count in blocks(self.writer, m.column.extent, width):
                column = Axis("j", count)
                here = {**point, m.column: start + column.index}
                panel = replace(
                    m,
                    mdh=m.mdh.substituted(here),
                    column=column,
                    left=left,
                    right=substitute([right], here)[0],
                )
                self._panel(panel, clock.within(start // width, m.column.extent.ceildiv(width)))

    def _pack(self, operand: Scalar, outer: Axis, inner: Axis, pitch: Index) -> Scalar:
        packed = self.writer.scratch("packed", operand.dtype, outer.extent * pitch)
        offset = outer.index * pitch + inner.index
        parts, stores = split_axes([outer, inner], [store(packed, offset, operand)])
        pointwise(self.writer, Mdh((*parts[outer], *parts[inner]), (), tuple(stores)), self.cpu)
        return load(packed, offset)

    def _panel(self, m: Matrices, clock: _Clock) -> None:
        """Each pass is summed on its own, which keeps rounding errors from growing with the depth."""
        writer, rows, length, pitch = self.writer, self.tile.rows, self.tile.depth, self._pitch(m)
        passes = greatest(m.depth.extent.ceildiv(length), 1)
        even = passes * length is m.depth.extent
        sums = writer.scratch(
            "sums", m.left.dtype, (ZERO if passes is ONE else m.row.extent) * pitch + rows * pitch
        )
        with writer.loop(passes) as number:
            depth = Axis("d", as_index(length) if even else least(length, m.depth.extent - number * length))
            left, right = substitute([m.left, m.right], {m.depth: number * length + depth.index})
            ahead = _next_weights(right, depth, m.column, pitch)
            if not _is_panel(right, depth, m.column):
                onward = {m.depth: (number + 1) % passes * length, m.column: (number + 1) // passes * pitch}
                ahead = _next_block(m, onward, depth) if self.cpu.parameters.prefetch else []
                right = self._pack(right, depth, m.column, as_index(pitch))
            for top, height in self._row_blocks(m.row.extent):
                row = Axis("i", height)
                block = Matrices(
                    m.mdh.substituted({m.row: top + row.index}),
                    (),
                    row,
                    m.column,
                    depth,
                    substitute([left], {m.row: top + row.index})[0],
                    right,
                )
                step, steps = top // rows, m.row.extent.ceildiv(rows)
                fetches = [
                    (stream, clock.within(number, passes).within(step, steps)) for stream in self.streams
                ]
                fetches += [(stream, _Clock(ZERO, 1).within(step, steps)) for stream in ahead]
                registers = self._multiply(block, fetches)
                self._finish(block, registers, sums, ZERO if passes is ONE else top * pitch, number, passes)

    def _pitch(self, m: Matrices) -> int:
        return -(-int(m.column.extent.interval[1]) // self.cpu.lanes) * self.cpu.lanes

    def _row_blocks(self, extent: Index) -> Iterator[tuple[Index, Index]]:
        """Every block has a fixed height: LLVM would work out clamped rows anew in each step of the depth."""
        if extent.value is not None:
            yield from blocks(self.writer, extent, self.tile.rows)
            return
        done = ZERO
        for height in dict.fromkeys([self.tile.rows, min(self.tile.rows, 3), 1]):
            count = (extent - done) // height
            with self.writer.loop(count) as block:
                yield done + block * height, as_index(height)
            done += count * height

    def _cells(self, m: Matrices) -> dict[tuple[int, int], Index]:
        """Where each register's row and first column lie in a block of sums."""
        pitch, lane = self._pitch(m), lane_axis(self.cpu.lanes).index
        rows, columns = range(m.row.extent.hint), range(0, pitch, self.cpu.lanes)
        return {(r, c): r * pitch + c + lane for r in rows for c in columns}

    def _multiply(self, m: Matrices, fetches: Sequence[tuple[Stream, _Clock]]) -> Buffer:
        writer, cells, lanes = self.writer, self._cells(m), self.cpu.lanes
        registers = writer.scratch("registers", m.left.dtype, len(cells) * lanes)
        writer.assign([store(registers, at, constant(0, registers.dtype)) for at in cells.values()])
        updates = []
        for (r, c), at in cells.items():
            left = substitute([m.left], {m.row: as_index(r)})[0]
            right = vector_at(as_index(c), m.column.extent - c, lanes).of(m.right, m.column, {})
            updates.append(store(registers, at, fma(left, right, load(registers, at))))
        per_row = self._pitch(m) // lanes
        for start, count in blocks(writer, m.depth.extent, DEPTH_UNROLL):
            for stream, clock in fetches:
                self._fetch(stream, clock.within(start // DEPTH_UNROLL, m.depth.extent.ceildiv(DEPTH_UNROLL)))
            with writer.loop(ONE if count.value else count) as step:
                for k in range(count.value or 1):
                    placed = substitute(updates, {m.depth: start + step + k})
                    for first in range(0, len(placed), per_row):
                        writer.assign(placed[first : first + per_row])
        return registers

    def _fetch(self, stream: Stream, clock: _Clock) -> None:
        """This step's share of a stream, unless so many requests would stall the FMAs."""
        share, line = -(-stream.count // clock.end), CACHE_LINE // bytes_of(stream.buffer.dtype)
        if share <= 4 * line:
            self.writer.assign([stream.fetch(clock.now * share + ahead) for ahead in range(0, share, line)])

    def _finish(
        self, m: Matrices, registers: Buffer, sums: Buffer, slot: Index, number: Index, passes: Index
    ) -> None:
        writer, cells = self.writer, self._cells(m)
        cell = m.row.index * self._pitch(m) + m.column.index

        def epilogue(result: Scalar) -> Mdh:
            return Mdh((m.row, m.column), (), m.mdh.substituted({m.mdh.folds[0]: result}).stores)

        direct = epilogue(load(registers, cell))
        light = work([each.value for each in direct.stores]) <= LIGHT_EPILOGUE and not transposed_loads(
            direct
        )
        if passes is ONE and light:
            for r, c in cells:
                vector = vector_at(as_index(c), m.column.extent - c, self.cpu.lanes)
                stores = vector.stores(direct.stores, m.column, {m.row: as_index(r)})
                # A mask on the registers themselves would force them into memory.
                unmasked = {load(registers, cells[r, c], vector.mask): load(registers, cells[r, c])}
                emit(writer, substitute(stores, unmasked), self.cpu)
            return
        later = not_negative(number - 1)
        with writer.when(~later):
            writer.assign([store(sums, slot + at, load(registers, at)) for at in cells.values()])
        with writer.when(later):
            writer.assign(
                [store(sums, slot + at, load(registers, at) + load(sums, slot + at)) for at in cells.values()]
            )
        with writer.when(not_negative(number + 1 - passes)):
            pointwise(writer, epilogue(load(sums, slot + cell)), self.cpu)


def _is_strided(operand: Scalar, depth: Axis) -> bool:
    return isinstance(operand, Load) and operand.guard is TRUE and operand.offset.stride(depth) is not None


def _is_panel(right: Scalar, depth: Axis, column: Axis) -> bool:
    if not isinstance(right, Load) or not _is_strided(right, depth):
        return False
    return right.offset.stride(column) is ONE and abs(right.offset.coefficient(depth).hint) <= WIDEST_PITCH


def _next_weights(right: Scalar, depth: Axis, column: Axis, pitch: int) -> list[Stream]:
    """Packed weights come from far memory in the order of their use, so fetch what follows."""
    if not isinstance(right, Load) or not isinstance(right.buffer, Weight):
        return []
    end = substitute([right.offset], {column: ZERO, depth: depth.extent})[0]
    return [Stream(right.buffer, end, (), ((max(depth.extent.hint, 1) * pitch, 1),))]


def _next_block(m: Matrices, corner: Point, depth: Axis) -> list[Stream]:
    """What will be packed next. Its short runs lie too far apart for the hardware to follow them."""
    streams = []
    for read in find([m.right], Load):
        strides = [read.offset.coefficient(axis).value or 0 for axis in (m.depth, m.column)]
        runs = sorted(
            zip((max(depth.extent.hint, 1), m.column.extent.hint), strides, strict=True),
            key=lambda run: -run[1],
        )
        far = read.buffer.byte_count > NEAR_BYTES and not isinstance(read.buffer, TileBuffer)
        if far and runs[-1][1] == 1 and read.guard is TRUE and not find([read.offset], Load):
            streams.append(Stream(read.buffer, substitute([read.offset], corner)[0], (), tuple(runs)))
    return streams
