"""Matmul and its kin, on a tile of registers.

    for block of columns:  for pass over the depth:  for a few rows:
        for panel of the block:  for k:  registers += left[rows, k] * right[k, panel]
        out[rows, block] = epilogue(sums)

The few rows stay in the first cache, and the block's pass in the second. An operand is read in
place if it can be, and otherwise packed, with its prologue applied. Where one instruction takes a group of
the depth, the left operand is padded with zeros to whole groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from apollo_tvm.mdh.canonical import transposed_loads
from apollo_tvm.mdh.contraction import Matrices
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.tile_loop import nest
from apollo_tvm.targets.cpu.codegen.lanes import Dotted, Permute, lane_axis, width_of
from apollo_tvm.targets.cpu.codegen.vector_writer import VectorWriter
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import WAITING_ROWS, Block, Blocking, even_parts
from apollo_tvm.targets.cpu.schedule.fetches import Fetch, next_block, next_weights, within
from apollo_tvm.targets.cpu.schedule.loops import blocks, emit, vector_at
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.streams import Stream
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index, flatten, greatest, least, product
from relay_passes.expr.ranges import recast
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Scalar,
    apply,
    constant,
    fma,
    guarded,
    index_value,
    load,
    not_negative,
    work,
)
from relay_passes.expr.term import substitute

LIGHT_EPILOGUE, REQUANTIZING = 4, 20  # instructions, up to which it is applied to the registers, unrolled
FEW_WORDS = 40
LINES_AT_ONCE, LINES_IN_A_STEP = 12, 4  # more requests would stall the FMAs


@dataclass(frozen=True)
class _Kept:
    """A tile's whole right operand, which is packed anew if `stale`."""

    packed: Buffer
    stale: Scalar


@dataclass(frozen=True)
class Contractor:
    writer: VectorWriter
    blocking: Blocking
    cpu: Cpu
    streams: Sequence[Stream]
    kept: _Kept | None = None

    def _unroll(self, m: Matrices) -> int:
        """How many groups of the depth one step takes. With two, thin products took a tenth longer.

        The few rows that are left over are not worth the code. Where products need a register of their own,
        LLVM would spill. So it would along an image's line, to keep the points that windows share. But if
        the very next step reads such a point, LLVM keeps it anyway, and spills most in a loop.
        """
        blocking = self.blocking
        if not blocking.dot.accumulates or 2 * m.row.extent.hint <= blocking.rows:
            return 1
        if not (blocking.by_lines and blocking.left_run):
            return 4
        next_row, next_step = (
            substitute([m.left], {m.row: as_index(row), m.depth: as_index(depth)})[0]
            for row, depth in ((1, 0), (0, blocking.dot.group))
        )
        return 4 if next_row is next_step else 1

    def _unrolled_work(self, depth: Axis) -> int:
        """After a few words of integers, a trip through the cache would take as long as the products."""
        dot = self.blocking.dot
        is_shallow = dot.total == "int32" and depth.extent.hint <= FEW_WORDS * dot.group
        return REQUANTIZING if is_shallow else LIGHT_EPILOGUE

    def write(self, m: Matrices, series: Index) -> None:
        """Consecutive tiles of one `series` have the same right operand."""
        if not self.blocking.keeps_right:
            self._batches(m)
            return
        writer, width = self.writer, self.blocking.width
        columns = (m.column.extent.extreme(True) or as_index(int(m.column.extent.interval[1]))).ceildiv(
            width
        ) * width
        packed = writer.lasting(
            "packed", self.blocking.dot.right, columns * self._whole_groups(m.depth.extent)
        )
        tag = writer.lasting("series", "int64", ONE, initial=-1)
        stale = ~apply("eq", load(tag, ZERO), index_value(series))
        replace(self, kept=_Kept(packed, stale))._batches(m)
        writer.assign([store(tag, ZERO, index_value(series))])

    def _batches(self, m: Matrices) -> None:
        with nest(self.writer, m.batch) as point:
            left, right = self._operands(m, *substitute([m.left, m.right], point))
            extents = [axis.extent for axis in m.batch]
            fetches = within(
                list(map(Fetch, self.streams)), flatten(list(point.values()), extents), product(extents)
            )
            here = replace(m, mdh=m.mdh.substituted(point), left=left, right=right)
            for block, number, count in self._column_blocks(m.column.extent):
                self._block(here, block, [] if count is ZERO else within(fetches, number, count))

    def _operands(self, m: Matrices, left: Scalar, right: Scalar) -> tuple[Scalar, Scalar]:
        """In the instruction's types, the left one packed if need be."""
        left, right = recast(left, self.blocking.dot.left), recast(right, self.blocking.dot.right)
        return self._packed_left(left, m.row, m.depth) if self.blocking.left_run is None else left, right

    def _column_blocks(self, extent: Index) -> Iterator[tuple[Block, Index, Index]]:
        """Each with its number, and their count. A last, narrower panel is a block of its own."""
        writer, width, most, lanes = (
            self.writer,
            self.blocking.width,
            self.blocking.panels,
            self.blocking.lanes,
        )
        if (full := extent // width) is not ZERO:
            even = full % most is ZERO
            with writer.loop(count := full.ceildiv(most)) as number:
                panels = as_index(most) if even else least(most, full - number * most)
                yield (
                    Block(number * most * width, Axis("p", panels), Axis("j", as_index(width)), width),
                    number,
                    count,
                )
        if (rest := extent - full * width) is not ZERO:
            with writer.when(not_negative(rest - 1)):
                column = Axis("j", least(rest, width - 1))
                pitch = max(-(-int(column.extent.interval[1]) // lanes), 1) * lanes
                yield Block(full * width, Axis("p", ONE), column, pitch), ZERO, as_index(full is ZERO)

    def _pack(self, operand: Scalar, axes: Sequence[Axis], packed: Buffer, offset: Index) -> Scalar:
        parts, stores = split_axes(axes, [store(packed, offset, operand)])
        pointwise(
            self.writer,
            Mdh(tuple(part for axis in axes for part in parts[axis]), (), tuple(stores)),
            self.cpu,
        )
        return load(packed, offset)

    def _whole_groups(self, depth: Index) -> Index:
        return depth.ceildiv(self.blocking.dot.group) * self.blocking.dot.group

    def _packed_left(self, left: Scalar, row: Axis, depth: Axis) -> Scalar:
        pitch, last = self._whole_groups(depth.extent), Axis("last", as_index(self.blocking.dot.group))
        packed = self.writer.scratch("packed", self.blocking.dot.left, row.extent * pitch)
        if pitch is not depth.extent:
            with self.writer.when(not_negative(pitch - 1)):
                at = (row.index + 1) * pitch - last.extent + last.index
                self._pack(constant(0, left.dtype), [row, last], packed, at)
        return self._pack(left, [row, depth], packed, row.index * pitch + depth.index)

    def _packed_right(self, right: Scalar, block: Block, depth: Axis, done: Index, whole: Index) -> Scalar:
        """Panel by panel. This pass starts at `done`, of the `whole` depth."""
        group, padded = self.blocking.dot.group, self.blocking.right_is_padded
        step = Axis("step", depth.extent.ceildiv(group))
        along = Axis("along", (as_index(block.pitch) if padded else block.column.extent) * group)
        k = step.index * group + along.index % group
        value = _interleaved(right, depth, step.index * group, block.column, ZERO, along.index, group)
        if not padded and whole % group is not ZERO:
            value = guarded(value, not_negative(depth.extent - 1 - k))
        if self.kept is None:
            size = (
                self._whole_groups(depth.extent.extreme(True) or as_index(self.blocking.depth)) * block.pitch
            )
            packed = self.writer.scratch("packed", self.blocking.dot.right, block.panel.extent * size)
            start, stale = block.panel.index * size, TRUE
        else:
            packed, stale = self.kept.packed, self.kept.stale
            start = (block.start + block.panel.index * block.pitch) * self._whole_groups(
                whole
            ) + done * block.pitch
        axes = [block.panel, step, along] if padded else [step, block.panel, along]  # as the source lies
        with self.writer.when(stale) if self.kept else nullcontext():
            self._pack(value, axes, packed, start + step.index * block.pitch * group + along.index)
        cell = (depth.index // group * block.pitch + block.column.index) * group + depth.index % group
        return load(packed, start + cell)

    def _block(self, m: Matrices, block: Block, streams: Sequence[Fetch]) -> None:
        """Each pass is summed on its own, which keeps rounding errors from growing with the depth."""
        writer, length = self.writer, self.blocking.depth
        passes = greatest(m.depth.extent.ceildiv(length), 1)
        even = passes * length is m.depth.extent
        held = as_index(self.blocking.rows) if passes is ONE else m.row.extent
        sums = writer.scratch("sums", m.mdh.folds[0].dtype, held * block.width)
        with writer.loop(passes) as number:
            depth = Axis("d", as_index(length) if even else least(length, m.depth.extent - number * length))
            left, right = substitute(
                [m.left, m.right], {m.depth: number * length + depth.index, m.column: block.position}
            )
            onward = {
                m.depth: (number + 1) % passes * length,
                m.column: block.start + (number + 1) // passes * block.width,
            }
            fetches = within(streams, number, passes)
            if self.blocking.packs_right:
                if self.cpu.parameters.prefetch and self.kept is None and not self.blocking.right_is_padded:
                    fetches += map(Fetch, next_block(m, onward, depth, block))
                right = self._packed_right(right, block, depth, number * length, m.depth.extent)
            for top, height, step, steps in self._row_blocks(m.row.extent):
                row, slot = Axis("i", height), ZERO if passes is ONE else top * block.width
                few, across = (
                    substitute([left], {m.row: top + row.index})[0],
                    Axis("across", block.panel.extent * block.column.extent),
                )
                placed = m.mdh.substituted({m.row: top + row.index, m.column: block.start + across.index})
                epilogue = _Epilogue(placed, row, across)
                with nest(writer, [block.panel]) as at:
                    first = at[block.panel] * block.pitch
                    corner = onward | {m.column: onward[m.column] + first}
                    ahead = [] if self.kept else next_weights(m, corner, depth, block, self.blocking.width)
                    here = within(within(fetches, step, steps), at[block.panel], block.panel.extent)
                    here += within(list(map(Fetch, ahead)), step, steps)
                    tile = Matrices(placed, (), row, block.column, depth, few, substitute([right], at)[0])
                    registers = self._multiply(tile, block.pitch, here)
                    if direct := passes is ONE and epilogue.is_within(self._unrolled_work(depth)):
                        self._finish(epilogue, registers, first, block)
                    else:
                        self._keep(registers, sums, slot + first, row, block, number)
                if not direct:
                    with writer.when(not_negative(number + 1 - passes)):
                        result = load(sums, slot + row.index * block.width + across.index)
                        pointwise(writer, epilogue.of(result), self.cpu)

    def _row_blocks(self, extent: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
        """The top, height and number of each, and their count.

        Every block has a fixed height: LLVM would work out clamped rows anew in each step of the depth.
        """
        rows, top, number = self.blocking.rows, ZERO, ZERO
        if extent.value is None:
            parts, rest = [], extent
            for height in dict.fromkeys([rows, min(rows, 3), 1]):
                parts.append((height, rest // height))
                rest %= height
        else:
            parts = [(height, as_index(count)) for height, count in even_parts(extent.value, rows)]
        for height, count in parts:
            with self.writer.loop(count) as block:
                yield top + block * height, as_index(height), number + block, extent.ceildiv(rows)
            top, number = top + count * height, number + count

    def _cells(self, row: Axis, pitch: int) -> dict[tuple[int, int], Index]:
        """Where the register of each row and first column lies."""
        lanes = self.blocking.lanes
        places = ((r, c) for r in range(row.extent.hint) for c in range(0, pitch, lanes))
        return {(r, c): r * pitch + c + lane_axis(lanes).index for r, c in places}

    def _multiply(self, m: Matrices, pitch: int, fetches: Sequence[Fetch]) -> Buffer:
        writer, dot, cells = self.writer, self.blocking.dot, self._cells(m.row, pitch)
        if not dot.in_lanes:
            return self._accumulate(m, cells, fetches)
        lanes = self.blocking.lanes
        wide = {
            place: (at - lane_axis(lanes).index) * dot.group + lane_axis(lanes * dot.group).index
            for place, at in cells.items()
        }
        parts, sums = (
            self._accumulate(m, wide, fetches),
            writer.scratch("registers", dot.total, len(cells) * lanes),
        )
        for place, at in cells.items():
            total = load(parts, wide[place])
            for apart in (1, 2)[: dot.group // 2]:
                total += Permute(total, total, tuple(n ^ apart for n in range(lanes * dot.group)))
            # LLVM would use a horizontal addition, which keeps the sums out of AVX-512's upper registers.
            writer.assign([store(parts, wide[place], apply("fence", total))])
            writer.assign([store(sums, at, load(parts, at * dot.group))])
        return sums

    def _accumulate(
        self, m: Matrices, cells: dict[tuple[int, int], Index], fetches: Sequence[Fetch]
    ) -> Buffer:
        writer, lanes = self.writer, width_of(cells[0, 0])
        for fetch in fetches:
            if len(fetch.lines) <= LINES_AT_ONCE:
                fetch.write(writer)
        fetches = [fetch for fetch in fetches if len(fetch.lines) > LINES_AT_ONCE]
        registers = writer.scratch("registers", self.blocking.dot.total, len(cells) * lanes)
        writer.assign([store(registers, at, constant(0, registers.dtype)) for at in cells.values()])
        group = self.blocking.dot.group
        word = Axis("word", m.depth.extent.ceildiv(group))
        updates = [
            store(registers, at, self._update(m, r, c, word, load(registers, at)))
            for (r, c), at in cells.items()
        ]
        run = as_index(self.blocking.left_run // group) if self.blocking.left_run else word.extent
        turns, unroll = word.extent // run if self.blocking.left_run else ONE, self._unroll(m)
        waits = self.blocking.rows <= WAITING_ROWS or (self.blocking.for_batches and m.row.extent is ONE)
        with writer.loop(turns) as turn:
            for start, count in blocks(writer, run, unroll):
                due = within(within(fetches, turn, turns), start // unroll, run.ceildiv(unroll))
                for fetch in (each for each in due if len(each.lines) <= LINES_IN_A_STEP):
                    fetch.write(writer)
                rest = [each for each in due if len(each.lines) > LINES_IN_A_STEP and waits]
                with writer.loop(ONE if count.value else count) as step:
                    for k in range(count.value or 1):
                        for fetch in within(rest, step + k, as_index(unroll)):
                            if len(fetch.lines) <= LINES_AT_ONCE:
                                fetch.write(writer)
                        for update in substitute(updates, {word: turn * run + start + step + k}):
                            writer.assign([update])
        return registers

    def _update(self, m: Matrices, row: int, column: int, word: Axis, total: Scalar) -> Scalar:
        """One register's step over one group of the depth."""
        dot, lanes = self.blocking.dot, self.blocking.lanes
        if dot.group == 1:
            left = substitute([m.left], {m.row: as_index(row), m.depth: word.index})[0]
            rest = as_index(lanes) if self.blocking.right_is_padded else m.column.extent - column
            right = vector_at(as_index(column), rest, lanes).of(m.right, m.column, {m.depth: word.index})
            return fma(left, right, total)
        first, lane = word.index * dot.group, lane_axis(lanes * dot.group).index
        left = substitute([m.left], {m.row: as_index(row), m.depth: first + lane_axis(dot.group).index})[0]
        right = _interleaved(m.right, m.depth, first, m.column, as_index(column), lane, dot.group)
        return Dotted(dot, total, left, right)

    def _finish(self, epilogue: _Epilogue, registers: Buffer, first: Index, block: Block) -> None:
        for (r, c), at in self._cells(epilogue.row, block.pitch).items():
            vector = vector_at(first + c, block.column.extent - c, self.blocking.lanes)
            stores = vector.stores(
                epilogue.of(load(registers, at)).stores, epilogue.column, {epilogue.row: as_index(r)}
            )
            # A mask on the registers themselves would force them into memory.
            emit(
                self.writer,
                substitute(stores, {load(registers, at, vector.mask): load(registers, at)}),
                self.cpu,
            )

    def _keep(
        self, registers: Buffer, sums: Buffer, slot: Index, row: Axis, block: Block, number: Index
    ) -> None:
        writer, later = self.writer, not_negative(number - 1)
        cells = self._cells(row, block.pitch).items()
        values = {slot + at + r * (block.width - block.pitch): load(registers, at) for (r, _), at in cells}
        with writer.when(~later):
            writer.assign([store(sums, at, value) for at, value in values.items()])
        with writer.when(later):
            writer.assign([store(sums, at, value + load(sums, at)) for at, value in values.items()])


@dataclass(frozen=True)
class _Epilogue:
    """Of a few rows, across a block."""

    mdh: Mdh
    row: Axis
    column: Axis

    def of(self, result: Scalar) -> Mdh:
        return Mdh((self.row, self.column), (), self.mdh.substituted({self.mdh.folds[0]: result}).stores)

    def is_within(self, most: int) -> bool:
        fold = self.mdh.folds[0]
        alone = self.of(load(Buffer("sum", fold.dtype, ONE), ZERO))
        return work([each.value for each in alone.stores]) <= most and not transposed_loads(alone)


def _interleaved(
    right: Scalar, depth: Axis, first: Index, column: Axis, start: Index, place: Index, group: int
) -> Scalar:
    """At a place in a row of columns that each hold a group of the depth.

    In two steps, since divisions vanish only while the range of the remainder is known.
    """
    member = Axis("member", as_index(group))
    (value,) = substitute([right], {depth: first + member.index})
    return substitute([value], {member: place % group, column: start + place // group})[0]
