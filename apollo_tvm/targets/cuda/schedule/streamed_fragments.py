"""A stream of halves on tensor cores. A warp owns 16 rows, whose scores and sums never leave its registers.

The sums of the first product lie as the left fragments of the second need them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from apollo_tvm.mdh.form import Store, store
from apollo_tvm.mdh.streaming.form import DECAY, Streamed, finite, sides_of
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter, Exchange
from apollo_tvm.targets.cuda.hardware import Gpu
from apollo_tvm.targets.cuda.schedule.multiply import Part, Warp, WarpGroup
from apollo_tvm.targets.cuda.schedule.operands import Block, Operand
from apollo_tvm.targets.cuda.schedule.parameters import USUAL_THREADS
from apollo_tvm.targets.cuda.schedule.runs import LONGEST_VECTOR, Run, under
from apollo_tvm.targets.cuda.schedule.spread import power_above, unrolled_loop
from apollo_tvm.targets.cuda.tensor_cores import FRAGMENT, GROUP_ROWS, Mma, instruction_for
from relay_passes.expr.index import ZERO, Axis, Index, as_index
from relay_passes.expr.scalar import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Load,
    Scalar,
    apply,
    guarded,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import substitute

ROWS = USUAL_THREADS // WARP * FRAGMENT
WIDEST = 128  # of the depth and the columns, by the registers that they take


def instruction_of(stream: Streamed, gpu: Gpu) -> Mma | None:
    mma, value = instruction_for(*sides_of(stream.inner), gpu), sides_of(stream.mixture)[1]
    fits = all(axis.extent.interval[1] <= WIDEST for axis in (stream.depth, stream.column))
    is_half = mma is not None and mma.loads_transposed and mma is instruction_for(value, value, gpu)
    return mma if is_half and fits and gpu.copies_asynchronously else None


@dataclass(frozen=True)
class _Cell:
    slot: Index
    half: Index
    """Which of the lane's two rows."""
    row: Index
    place: Index


class Fragments:
    """One tile of rows, from `top` on."""

    def __init__(
        self, writer: CudaWriter, stream: Streamed, mma: Mma, gpu: Gpu, thread: Index, top: Index
    ) -> None:
        self._writer, self._stream, self._mma, self._thread, self._top = writer, stream, mma, thread, top
        self._warp_row, self._group, self._lane = writer.digits(thread, [ROWS // FRAGMENT, 8, 4])
        self._warp, self._keys = Warp(writer, thread, mma), stream.sides[1]
        self._warps = WarpGroup(writer, mma) if gpu.has_warp_groups else None
        self._depth, self._columns = (
            power_above(max(int(axis.extent.interval[1]), FRAGMENT)) for axis in (stream.depth, stream.column)
        )
        self._peak = self._filled("peak", 2, stream.peak.identity)
        self._totals = {fold: self._filled("total", 2, fold.identity) for fold in stream.totals}
        self._mixed = self._filled("mixed", self._columns // 2, stream.mixture.identity)
        (query, keyed), value = sides_of(stream.inner), sides_of(stream.mixture)[1]
        self._query = self._operand(query, stream.row, stream.depth, ROWS, self._depth, 1)
        self._keyed = self._operand(keyed, stream.key, stream.depth, self._keys, self._depth, 2)
        self._value = self._operand(value, stream.column, stream.key, self._columns, self._keys, 2)
        self._query.fetch(ZERO, top, ZERO)
        self._query.share(ZERO)
        writer.call("close_copies")

    def await_block(self) -> None:
        """Wait until the block that travels has arrived, and nobody still reads the one before it."""
        if self._warps:
            self._warps.await_operands(0)
        else:
            self._writer.call("await_copies<0>")
            self._writer.barrier()

    def fetch_block(self, stage: Index, first: Index) -> None:
        for operand, start, depth in ((self._keyed, first, ZERO), (self._value, ZERO, first)):
            operand.fetch(stage, start, depth)
        self._writer.call("close_copies")

    def share_block(self, stage: Index) -> None:
        for operand in (self._keyed, self._value):
            operand.share(stage)

    def add_block(self, stage: Index, first: Index, is_even: Scalar) -> None:
        writer, s = self._writer, self._stream
        scores = self._scores(stage)
        for condition, score in ((is_even, s.decay.even_score), (~is_even, s.decay.score)):
            if condition is not FALSE:
                with writer.when(condition):
                    for cell in self._cells(self._keys):
                        (own,) = substitute([score], {s.inner: load(scores, cell.slot)})
                        writer.assign([store(scores, cell.slot, self._at(cell, first, own, s.peak.identity))])
        self._weigh(scores, first)
        weights = writer.scratch("weights", "uint32", self._keys // 4)
        with unrolled_loop(writer, weights.size) as n:
            writer.call(f"pair_{self._mma.left}", (weights, n), (scores, n * 2))
        self._mix(stage, weights)

    def _scores(self, stage: Index) -> Buffer:
        query, keyed = self._query.staged, self._keyed.staged
        if self._warps:
            scores = self._writer.scratch("scores", "float32", self._keys // 2)
            left = Part(query, ZERO, self._warp_row // 4 * GROUP_ROWS)
            self._warps.multiply(scores, left, Part(keyed, stage, ZERO), self._depth, adds=False)
            self._warps.await_sums(scores)
            return scores
        scores = self._filled("scores", self._keys // 2, self._stream.inner.identity)
        with unrolled_loop(self._writer, self._depth // FRAGMENT) as k:
            rows = self._warp.left(query, ZERO, self._warp_row * FRAGMENT, k * FRAGMENT, FRAGMENT)
            right = self._warp.right(keyed, stage, ZERO, k * FRAGMENT, self._keys)
            self._warp.multiply((scores, ZERO), (rows, ZERO), right, self._keys)
        return scores

    def _mix(self, stage: Index, weights: Buffer) -> None:
        if self._warps:
            for registers in (weights, self._mixed):
                self._warps.pin(registers)
            self._warps.multiply(self._mixed, weights, Part(self._value.staged, stage, ZERO), self._keys)
            self._warps.await_sums(self._mixed)
            return
        with unrolled_loop(self._writer, self._keys // FRAGMENT) as k:
            right = self._warp.right(self._value.staged, stage, ZERO, k * FRAGMENT, self._columns)
            self._warp.multiply((self._mixed, ZERO), (weights, k * 4), right, self._columns)

    def _weigh(self, scores: Buffer, first: Index) -> None:
        """Move the peaks, repair the sums, and turn the scores into weights."""
        writer, s, decay = self._writer, self._stream, self._stream.decay
        before, repair = (writer.scratch(name, "float32", 2) for name in ("before", "repair"))
        halves = [as_index(n) for n in range(2)]
        writer.assign([store(before, half, load(self._peak, half)) for half in halves])
        for cell in self._cells(self._keys):
            writer.assign(
                [
                    store(
                        self._peak,
                        cell.half,
                        apply("max", load(self._peak, cell.half), load(scores, cell.slot)),
                    )
                ]
            )
        self._across_lanes("max", self._peak)
        writer.assign([store(repair, h, self._decayed(load(before, h), h)) for h in halves])
        writer.assign(
            [store(t, h, load(t, h) * load(repair, h)) for t in self._totals.values() for h in halves]
        )
        for cell in self._cells(self._columns):
            writer.assign(
                [store(self._mixed, cell.slot, load(self._mixed, cell.slot) * load(repair, cell.half))]
            )
        zero = s.mixture.identity
        for cell in self._cells(self._keys):
            decayed = {decay: self._decayed(load(scores, cell.slot), cell.half)}
            weight, *terms = (
                self._at(cell, first, each, zero)
                for each in substitute(
                    [sides_of(s.mixture)[0], *(fold.operand for fold in self._totals)], decayed
                )
            )
            totals = zip(self._totals.values(), terms, strict=True)
            writer.assign(
                [
                    store(scores, cell.slot, weight),
                    *(store(t, cell.half, load(t, cell.half) + v) for t, v in totals),
                ]
            )

    def _decayed(self, score: Scalar, half: Index) -> Scalar:
        """The slope is an operand of its own, so that it is multiplied by log2(e) only once."""
        return Apply("float32", DECAY, (score - finite(load(self._peak, half)), self._stream.decay.slope))

    def publish_peaks(self, shared: Load) -> None:
        for cell in self._cells(8):
            is_first = not_negative(-cell.place)
            self._writer.assign(
                [Store(shared.buffer, cell.row - self._top, load(self._peak, cell.half), is_first)]
            )

    def finish(self, first_key: Index) -> None:
        writer, s = self._writer, self._stream
        writer.call("await_copies<0>")  # the queries, if there was no block
        for total in self._totals.values():
            self._across_lanes("add", total)
        with unrolled_loop(writer, 2) as half, unrolled_loop(writer, self._columns // 8) as c:
            row, stores = self._row(half), []
            sums = {s.peak: load(self._peak, half), **{f: load(t, half) for f, t in self._totals.items()}}
            for n in range(2):
                column, mixed = c * 8 + self._lane * 2 + n, load(self._mixed, c * 4 + half * 2 + n)
                finished = s.substituted({s.mixture: mixed, **sums}).substituted({s.key: first_key})
                in_rows = _whole(s.row).holds(row)
                inside = in_rows & _whole(s.column).holds(column - n % _whole(s.column).vector)
                for each in finished.stores:
                    guard = inside if s.column in each.offset.varies_with else in_rows & not_negative(-column)
                    stores += under(guard, substitute([each], {s.row: row, s.column: column}))
            writer.assign(stores)

    def _row(self, half: Index) -> Index:
        return self._top + self._warp_row * FRAGMENT + half * 8 + self._group

    def _cells(self, columns: int) -> Iterator[_Cell]:
        writer = self._writer
        with (
            unrolled_loop(writer, columns // 8) as c,
            unrolled_loop(writer, 2) as h,
            unrolled_loop(writer, 2) as n,
        ):
            yield _Cell(c * 4 + h * 2 + n, h, self._row(h), c * 8 + self._lane * 2 + n)

    def _at(self, cell: _Cell, first: Index, value: Scalar, outside: Scalar) -> Scalar:
        """A row past the end may be junk, since it is never stored, but must read nothing."""
        s, key = self._stream, first + cell.place
        (placed,) = substitute([value], {s.row: cell.row, s.key: key})
        is_key = _whole(s.key).holds(key)
        return select(is_key, guarded(placed, is_key & _whole(s.row).holds(cell.row)), outside)

    def _across_lanes(self, op: str, pair: Buffer) -> None:
        for mask in (1, 2):
            own = [load(pair, as_index(half)) for half in range(2)]
            self._writer.assign(
                [store(pair, as_index(n), apply(op, v, Exchange(v, mask))) for n, v in enumerate(own)]
            )

    def _filled(self, name: str, count: int, value: Scalar) -> Buffer:
        buffer = self._writer.scratch(name, "float32", count)
        with unrolled_loop(self._writer, count) as slot:
            self._writer.assign([store(buffer, slot, value)])
        return buffer

    def _operand(
        self, value: Scalar, side: Axis, depth: Axis, length: int, deep: int, stages: int
    ) -> Operand:
        block = Block(length, deep, self._mma.left, self._mma, stages, True, self._warps is not None)
        return Operand(self._writer, self._thread, value, _whole(side), _whole(depth), block)


def _whole(axis: Axis) -> Run:
    vector = LONGEST_VECTOR
    while axis.extent.exact_quotient(as_index(vector)) is None:
        vector //= 2
    return Run(axis, TRUE, vector)
