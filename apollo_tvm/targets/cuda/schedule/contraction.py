"""Matmul and its kin, through shared memory and registers.

    for panel of results:
        for block of the depth:
            start to fetch a later block;  sums += shared left * shared right
        out[panel] = epilogue(sums)

Later blocks travel from global memory while this one is multiplied.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import store
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.hardware import Gpu
from apollo_tvm.targets.cuda.schedule.multiply import ByTensorCores, ByThreads, ByWarpGroups
from apollo_tvm.targets.cuda.schedule.operands import Block, Operand
from apollo_tvm.targets.cuda.schedule.parameters import USUAL_THREADS, panel_of
from apollo_tvm.targets.cuda.schedule.reduce import across_threads
from apollo_tvm.targets.cuda.schedule.runs import as_runs, under
from apollo_tvm.targets.cuda.schedule.spread import unrolled_loop
from relay_passes.expr.index import Axis, Index, as_index
from relay_passes.expr.scalar import (
    Buffer,
    bytes_of,
    constant,
    load,
    not_negative,
)
from relay_passes.expr.term import substitute


def contract(
    writer: CudaWriter,
    stage: TiledStage,
    roles: Contraction,
    gpu: Gpu,
    tile: dict[Axis, Index],
    thread: Index,
) -> None:
    assert thread.interval[1] == USUAL_THREADS - 1, "panels are shared out among the usual number of threads"
    mdh, runs = as_runs(
        stage, batch=roles.batch, row=roles.rows, column=roles.columns, depth=stage.mdh.reduced
    )
    batch, row, column, depth = (replace(run, inside=substitute([run.inside], tile)[0]) for run in runs)
    panel = panel_of(stage, roles, gpu)
    multiplier = (ByWarpGroups if panel.by_groups else ByTensorCores if panel.mma else ByThreads)(
        writer, panel
    )
    with (
        writer.loop(batch.axis.extent) as matrix,
        writer.when(batch.holds(matrix)),
        writer.loop(row.axis.extent.ceildiv(panel.rows)) as down,
        writer.loop(column.axis.extent.ceildiv(panel.columns)) as across,
    ):
        mdh = mdh.substituted(tile | {batch.axis: matrix})
        placed, top, first = roles.of(mdh), down * panel.rows, across * panel.columns
        may_copy = gpu.copies_asynchronously and panel.stages > 1
        block = Block(
            panel.rows, panel.depth, panel.dtype, panel.mma, panel.stages, may_copy, panel.by_groups
        )
        other = replace(block, side=panel.columns, dtype=panel.mma.right if panel.mma else panel.dtype)
        sums = writer.scratch("sums", placed.left.dtype, multiplier.sum_count)
        with unrolled_loop(writer, sums.size) as slot:
            writer.assign([store(sums, slot, constant(0, sums.dtype))])
        with writer.loop(1, annotations={}):  # a scope, so that the slices later meet in the same memory
            operands = [
                (Operand(writer, thread, placed.left, row, depth, block), top),
                (Operand(writer, thread, placed.right, column, depth, other), first),
            ]
            _accumulate(multiplier, operands, depth.axis.extent.ceildiv(panel.depth), sums, thread)
        team = USUAL_THREADS // panel.slices
        totals = across_threads(writer, "add", sums, thread, team, panel.slices)
        with writer.when(not_negative(team - 1 - thread)):
            if panel.slices > 1:
                writer.assign([store(sums, as_index(n), total) for n, total in enumerate(totals)])
            for cells in multiplier.cells(sums, thread, max(bytes_of(s.buffer.dtype) for s in mdh.stores)):
                stores = []
                for n, slot in enumerate(cells.slots):
                    at = first + cells.column
                    inside = row.holds(top + cells.row) & column.holds(at + n - n % column.vector)
                    finished = mdh.substituted({mdh.folds[0]: load(sums, slot)})
                    stores += under(
                        inside, finished.substituted({row.axis: top + cells.row, column.axis: at + n}).stores
                    )
                writer.assign(stores)


def _accumulate(
    multiplier: ByThreads | ByTensorCores,
    operands: Sequence[tuple[Operand, Index]],
    passes: Index,
    sums: Buffer,
    thread: Index,
) -> None:
    """`operands` come with their places along the sides. With one stage, a block waits in registers."""
    writer, panel = multiplier.writer, multiplier.panel
    ahead, staged = panel.ahead, [operand.staged for operand, _ in operands]

    def fetch(number: Index, stage: Index) -> None:
        with writer.when(not_negative(passes - 1 - number)):
            first = writer.let("block", number, passes) * panel.depth
            for operand, start in operands:
                operand.fetch(stage, start, first)
        writer.call("close_copies")

    def share(stage: Index) -> None:
        for operand, _ in operands:
            operand.share(stage)

    writer.barrier()
    for early in map(as_index, range(ahead)):
        fetch(early, early)
        share(early)
    # Unrolled by the stages, each address for `ldmatrix` is a constant from one that is known beforehand.
    unrolled = panel.stages if panel.mma and not panel.by_groups else 1
    with (
        writer.loop(passes.ceildiv(unrolled)) as turn,
        unrolled_loop(writer, unrolled) as step,
        writer.when(not_negative(passes - 1 - (number := turn * unrolled + step))),
    ):
        stage, later = number % panel.stages, (number + ahead) % panel.stages
        multiplier.await_operands(ahead - 1)
        if panel.by_groups:  # the tensor cores work while the threads fetch
            multiplier.add(sums, thread, stage, *staged)
        fetch(number + ahead, later)
        if not panel.by_groups:
            multiplier.add(sums, thread, stage, *staged)
        if panel.stages == 1:
            writer.barrier()
        share(later)
        multiplier.await_sums(sums, panel.in_flight)
    if panel.in_flight:
        multiplier.await_sums(sums, 0)
