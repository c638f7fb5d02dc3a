"""Matmul and its kin, through shared memory and registers.

    for panel of results:
        for block of the depth:
            shared = fetched;  fetched = prologue(the next block);  sums += shared left * shared right
        out[panel] = epilogue(sums)

The next block travels from global memory while this one is multiplied.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import Mdh, Store, store
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.targets.cuda.codegen.chunks import WIDEST_ACCESS
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.schedule.multiply import ByTensorCores, ByThreads, Staged
from apollo_tvm.targets.cuda.schedule.parameters import USUAL_THREADS, Panel
from apollo_tvm.targets.cuda.schedule.reduce import across_threads
from apollo_tvm.targets.cuda.schedule.runs import Run, as_runs, under
from apollo_tvm.targets.cuda.schedule.spread import Spread, unrolled_loop
from relay_passes.expr.index import ZERO, Axis, Index, as_index
from relay_passes.expr.scalar import (
    Buffer,
    Load,
    Scalar,
    bytes_of,
    constant,
    guarded,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import find, substitute


@dataclass(frozen=True)
class _Operand:
    """One factor on its way from global memory, through registers, to shared memory."""

    value: Scalar
    side: Run
    depth: Run
    start: Index
    """Of the panel, along the side."""
    along_depth: bool
    """The direction in which it is contiguous in global memory."""
    spread: Spread
    fetched: Buffer
    staged: Staged

    def _vectors(self, writer: CudaWriter, thread: Index) -> Iterator[tuple[Scalar, list[list[Index]]]]:
        """Whether a thread has a vector in this step, and the slot, side and depth of its elements."""
        spread, thread = self.spread, self.spread.thread(writer, thread)
        with unrolled_loop(writer, spread.row_steps) as r, unrolled_loop(writer, spread.column_steps) as c:
            row, column = spread.row(thread, r), spread.column(thread, c)
            slot = (r * spread.column_steps + c) * spread.vector
            order = 1 if self.along_depth else -1
            lanes = [[slot + n, *[row, column + n][::order]] for n in range(spread.vector)]
            yield not_negative(spread.rows - 1 - row), lanes

    def fetch(self, writer: CudaWriter, thread: Index, first: Index, wanted: Scalar) -> None:
        """Past the edges both operands are zero, since 0 times junk may be NaN."""
        for busy, lanes in self._vectors(writer, thread):
            _, side, k = lanes[0]
            inside = busy & wanted & self.side.holds(self.start + side) & self.depth.holds(first + k)
            stores = []
            for slot, side, k in lanes:
                value = substitute(
                    [self.value], {self.side.axis: self.start + side, self.depth.axis: first + k}
                )
                zero = constant(0, self.value.dtype)
                stores.append(store(self.fetched, slot, select(inside, guarded(value[0], inside), zero)))
            writer.assign(stores)

    def share(self, writer: CudaWriter, thread: Index) -> None:
        for busy, lanes in self._vectors(writer, thread):
            offsets = {slot: self.staged.offset(side, k) for slot, side, k in lanes}
            writer.assign(
                [
                    Store(self.staged.buffer, at, load(self.fetched, slot), busy)
                    for slot, at in offsets.items()
                ]
            )


def contract(
    writer: CudaWriter,
    stage: TiledStage,
    roles: Contraction,
    panel: Panel,
    tile: dict[Axis, Index],
    thread: Index,
) -> None:
    mdh, runs = as_runs(
        stage, batch=roles.batch, row=roles.rows, column=roles.columns, depth=stage.mdh.reduced
    )
    batch, row, column, depth = (replace(run, inside=substitute([run.inside], tile)[0]) for run in runs)
    multiplier = (ByTensorCores if panel.on_tensor_cores else ByThreads)(writer, panel)
    with (
        writer.loop(batch.axis.extent) as matrix,
        writer.when(batch.holds(matrix)),
        writer.loop(row.axis.extent.ceildiv(panel.rows)) as down,
        writer.loop(column.axis.extent.ceildiv(panel.columns)) as across,
    ):
        mdh = mdh.substituted(tile | {batch.axis: matrix})
        left, right = _factors(mdh, roles)
        top, first = down * panel.rows, across * panel.columns
        operands = [
            _operand(writer, left, row, depth, top, panel.rows, panel),
            _operand(writer, right, column, depth, first, panel.columns, panel),
        ]
        sums = writer.scratch("sums", left.dtype, multiplier.sum_count)
        with unrolled_loop(writer, sums.size) as slot:
            writer.assign([store(sums, slot, constant(0, sums.dtype))])
        passes = depth.axis.extent.ceildiv(panel.depth)
        for operand in operands:
            operand.fetch(writer, thread, ZERO, not_negative(passes - 1))
        with writer.loop(passes) as number:
            writer.barrier()
            for operand in operands:
                operand.share(writer, thread)
            writer.barrier()
            for operand in operands:
                operand.fetch(writer, thread, (number + 1) * panel.depth, not_negative(passes - 2 - number))
            multiplier.add(sums, operands[0].staged, operands[1].staged, thread)

        team = USUAL_THREADS // panel.slices
        totals = across_threads(writer, "add", sums, thread, team, panel.slices)
        with writer.when(not_negative(team - 1 - thread)):
            if panel.slices > 1:
                writer.assign([store(sums, as_index(n), total) for n, total in enumerate(totals)])
            for cells in multiplier.cells(thread):
                stores = []
                for n in range(cells.count):
                    at = first + cells.column
                    inside = row.holds(top + cells.row) & column.holds(at + n - n % column.vector)
                    finished = mdh.substituted({mdh.folds[0]: load(sums, cells.slot + n)})
                    stores += under(
                        inside, finished.substituted({row.axis: top + cells.row, column.axis: at + n}).stores
                    )
                writer.assign(stores)


def _factors(mdh: Mdh, roles: Contraction) -> tuple[Scalar, Scalar]:
    first, second = mdh.folds[0].operand.operands  # type: ignore[attr-defined]
    return (second, first) if roles.mdh.folds[0].operand.children[0] is roles.right else (first, second)


def _operand(
    writer: CudaWriter, value: Scalar, side: Run, depth: Run, start: Index, length: int, panel: Panel
) -> _Operand:
    both = [read for read in find([value], Load) if read.offset.varies_with >= {side.axis, depth.axis}]
    along_depth = not both or step(both[0].offset, depth.axis) <= step(both[0].offset, side.axis)
    rows, columns = (length, panel.depth) if along_depth else (panel.depth, length)
    widest = WIDEST_ACCESS // bytes_of(panel.dtype)
    vector = min(
        (depth if along_depth else side).vector, widest, max(rows * columns // USUAL_THREADS, 1), columns
    )
    spread = Spread(
        as_index(rows), as_index(columns), USUAL_THREADS, min(columns // vector, USUAL_THREADS), vector
    )
    # Tensor cores load either layout. Lines are padded by one access, so that they start in different banks.
    contiguous = along_depth and panel.on_tensor_cores
    lines, pitch = (length, panel.depth + widest) if contiguous else (panel.depth, length + widest)
    staged = Staged(writer.scratch("operand", panel.dtype, lines * pitch, SHARED), pitch, contiguous)
    fetched = writer.scratch("fetched", panel.dtype, spread.points)
    return _Operand(value, side, depth, start, along_depth, spread, fetched, staged)
