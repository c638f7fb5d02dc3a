"""A factor of a product on its way from global memory to shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.form import Store, store
from apollo_tvm.schedule.layout import TileBuffer
from apollo_tvm.targets.cuda.codegen.chunks import WIDEST_ACCESS, aligned_runs
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.schedule.parameters import BANKS_BYTES, USUAL_THREADS
from apollo_tvm.targets.cuda.schedule.runs import Run
from apollo_tvm.targets.cuda.schedule.spread import Spread, unrolled_loop
from apollo_tvm.targets.cuda.tensor_cores import NEAREST_TF32, Mma
from relay_passes.expr.index import Axis, Index, as_index, total
from relay_passes.expr.ranges import recast
from relay_passes.expr.scalar import (
    Apply,
    Buffer,
    Constant,
    Load,
    Scalar,
    apply,
    bytes_of,
    constant,
    guarded,
    load,
    not_negative,
    select,
    value_type,
)
from relay_passes.expr.term import find, substitute, walk

NARROWEST_COPY, SECTOR_BYTES = 4, 32
SWIZZLE_BYTES = 8 * BANKS_BYTES  # after which the pattern repeats
_CHUNKS_IN_BANKS = BANKS_BYTES // WIDEST_ACCESS


@dataclass(frozen=True)
class Staged:
    """An operand's blocks in shared memory. Its side is the rows of the left one, or the right's columns."""

    buffer: Buffer
    lines: int
    length: int
    """Of a line."""
    depth_is_contiguous: bool
    is_swizzled: bool
    """Then lines are cut into slabs of at most 128 bytes, in which each line's chunks are permuted, so that
    those of eight lines in a row lie in different banks. Warp groups expect just this layout."""

    @property
    def pitch(self) -> int:
        return (
            min(self.length, BANKS_BYTES // bytes_of(self.buffer.dtype)) if self.is_swizzled else self.length
        )

    def offset(self, stage: Index, side: Index, depth: Index) -> Index:
        line, place = (side, depth) if self.depth_is_contiguous else (depth, side)
        if self.is_swizzled:
            width = WIDEST_ACCESS // bytes_of(self.buffer.dtype)
            ring = self.pitch // width
            chunk = _exclusive_or(place // width, line // (_CHUNKS_IN_BANKS // ring), ring)
            line, place = place // self.pitch * self.lines + line, chunk * width + place % width
        return stage * self.lines * self.length + line * self.pitch + place


def _exclusive_or(a: Index, b: Index, below: int) -> Index:
    """Of the lowest bits. Spelt as remainders, it lets whole multiples of `below` cancel."""
    bits = (1 << n for n in range(below.bit_length() - 1))
    return total((a // bit + b // bit) % 2 * bit for bit in bits)


@dataclass(frozen=True)
class Block:
    """What is staged at one time."""

    side: int
    depth: int
    dtype: str
    mma: Mma | None
    stages: int
    may_copy: bool
    by_groups: bool


class Operand:
    """A plain read is copied asynchronously. Any other factor goes to registers, and is then shared.

    A function of one read, such as a scaled key, is applied only then, so that nothing waits for the read.
    """

    def __init__(
        self, writer: CudaWriter, thread: Index, value: Scalar, side: Run, depth: Run, block: Block
    ) -> None:
        self._writer, self._thread, self._side, self._depth = writer, thread, side, depth
        self._value = recast(value, value_type(block.dtype))
        both = [read for read in find([value], Load) if read.offset.varies_with >= {side.axis, depth.axis}]
        self._along_depth = not both or step(both[0].offset, depth.axis) <= step(both[0].offset, side.axis)
        is_gathered = False
        if block.by_groups and block.dtype == "float32":
            # A warp group would truncate a factor, and takes it only along the depth. If it lies the other
            # way, a warp reads along the side, and each thread gathers one chunk of the depth.
            self._value = apply(NEAREST_TF32, self._value)
            is_gathered, self._along_depth = not self._along_depth, True
        rows, columns = (block.side, block.depth) if self._along_depth else (block.depth, block.side)
        run, widest = depth if self._along_depth else side, WIDEST_ACCESS // bytes_of(block.dtype)
        vector = min(run.vector, widest, max(rows * columns // USUAL_THREADS, 1), columns)
        width = min(columns // vector, max(USUAL_THREADS // rows, 1) if is_gathered else USUAL_THREADS)
        contiguous = block.mma is not None and (self._along_depth or not block.mma.loads_transposed)
        lines, length = (block.side, block.depth) if contiguous else (block.depth, block.side)
        is_turned = contiguous is not self._along_depth
        # Without a swizzle, lines that are written across are padded, so that they start in different banks.
        length += widest * (is_turned and not block.mma)
        alignment = SWIZZLE_BYTES if block.by_groups else WIDEST_ACCESS
        shared = writer.aligned_shared("operand", block.dtype, block.stages * lines * length, alignment)
        self.staged = Staged(shared, lines, length, contiguous, block.mma is not None)
        is_copied = block.may_copy and self._is_plain(run.axis, block.dtype, 1 if is_turned else vector)
        if is_copied and is_turned:  # a warp copies single elements, from whole sectors to different banks
            vector, width = 1, min(columns, SECTOR_BYTES // bytes_of(block.dtype))
        self._spread = Spread(as_index(rows), as_index(columns), USUAL_THREADS, width, vector)
        read, points = _only_read(self._value), self._spread.points
        self._finished = None
        """The factor in terms of `_value`, if that is now only its read; and which vectors were inside."""
        if read is not None:
            self._finished, self._value = (self._value, writer.scratch("inside", "bool", points)), read
        dtype = block.dtype if read is None else read.buffer.dtype
        self._fetched = None if is_copied else writer.scratch("fetched", dtype, points)

    def _is_plain(self, along: Axis, dtype: str, count: int) -> bool:
        read = self._value
        if (
            not isinstance(read, Load)
            or read.buffer.dtype != dtype
            or count * bytes_of(dtype) < NARROWEST_COPY
        ):
            return False
        if isinstance(read.buffer, TileBuffer) or not self._writer.is_global(read.buffer):
            return False
        first = Axis("vector", along.extent.ceildiv(count)).index * count
        reads = [substitute([read], {along: first + n})[0] for n in range(count)]
        return all(isinstance(each, Load) for each in reads) and (
            count == 1 or aligned_runs(reads) == [reads]
        )

    def _vectors(self) -> Iterator[tuple[Scalar, list[list[Index]]]]:
        """Whether a thread has a vector in this step, and the slot, side and depth of its elements."""
        writer, spread = self._writer, self._spread
        thread = spread.thread(writer, self._thread)
        with unrolled_loop(writer, spread.row_steps) as r, unrolled_loop(writer, spread.column_steps) as c:
            row, column = spread.row(thread, r), spread.column(thread, c)
            slot = (r * spread.column_steps + c) * spread.vector
            order = 1 if self._along_depth else -1
            lanes = [[slot + n, *[row, column + n][::order]] for n in range(spread.vector)]
            yield not_negative(spread.rows - 1 - row), lanes

    def fetch(self, stage: Index, start: Index, first: Index) -> None:
        """From `start` on the side and `first` in the depth. Past the edges it is 0: junk may be NaN."""
        for busy, lanes in self._vectors():
            _, side, k = lanes[0]
            inside = busy & self._side.holds(start + side) & self._depth.holds(first + k)
            values = [
                guarded(
                    substitute([self._value], {self._side.axis: start + s, self._depth.axis: first + d})[0],
                    inside,
                )
                for _, s, d in lanes
            ]
            if self._fetched is None:
                place = self.staged.buffer, self.staged.offset(stage, side, k)
                self._writer.copy_later(place, values[0], len(lanes), inside, busy)
                continue
            if self._finished:
                self._writer.assign([store(self._finished[1], lanes[0][0], inside)])
            zero = constant(0, self._value.dtype)
            masked = (
                v if isinstance(v, Load) and v.guard & inside is v.guard else select(inside, v, zero)
                for v in values
            )
            self._writer.assign(
                [store(self._fetched, lane[0], v) for lane, v in zip(lanes, masked, strict=True)]
            )

    def share(self, stage: Index) -> None:
        if (fetched := self._fetched) is None:
            return
        for busy, lanes in self._vectors():
            stores = []
            for slot, side, k in lanes:
                value = load(fetched, slot)
                if self._finished:
                    factor, inside = self._finished
                    (value,) = substitute([factor], {self._value: value})
                    value = select(load(inside, lanes[0][0]), value, constant(0, value.dtype))
                stores.append(Store(self.staged.buffer, self.staged.offset(stage, side, k), value, busy))
            self._writer.assign(stores)


def _only_read(value: Scalar) -> Load | None:
    """The one read from which a factor is computed with constants alone, if there is such."""
    terms = walk([value], lambda term: isinstance(term, Apply))
    leaves = [child for term in terms for child in term.children if not isinstance(child, Apply | Constant)]
    read = leaves[0] if len(set(leaves)) == 1 else None
    return read if isinstance(read, Load) else None
