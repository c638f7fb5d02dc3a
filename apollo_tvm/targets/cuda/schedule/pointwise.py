"""Element-wise, broadcast, window and transpose tiles: every output from a few inputs."""

from __future__ import annotations

from dataclasses import replace

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.schedule.parameters import Roles, staged_loads
from apollo_tvm.targets.cuda.schedule.runs import tile_lengths, under
from apollo_tvm.targets.cuda.schedule.sweep import Sweep
from relay_passes.expr.index import ONE, Index, as_index, flatten, product
from relay_passes.expr.scalar import Load, Scalar, load
from relay_passes.expr.term import substitute


def pointwise(writer: CudaWriter, sweep: Sweep, thread: Index) -> None:
    """for a thread's rows:  for its vectors:  out[…] = f(in[…])"""
    spread, thread = sweep.spread, sweep.spread.thread(writer, thread)
    with (
        spread.steps(writer, spread.row_steps, spread.column_steps is ONE) as row,
        spread.steps(writer, spread.column_steps) as column,
    ):
        stores = [s for point in sweep.vector(thread, row, column) for s in substitute(sweep.points, point)]
        writer.assign(under(sweep.row_holds(thread, row) & sweep.column_holds(thread, column), stores))


def through_shared_memory(
    writer: CudaWriter, stage: TiledStage
) -> tuple[list[tuple[TiledStage, Roles]], TiledStage]:
    """A transpose as copies that walk its inputs contiguously, and a stage that reads the copies.

    Rows of odd length put the elements of a column in different banks.
    """
    mdh, lengths = stage.mdh, tile_lengths(stage)
    cuts = {cut.axis: cut.length for cut in stage.cuts}
    copies = []
    staged: dict[Load, Scalar] = {}
    for down, reads in staged_loads(stage).items():
        order = [*(axis for axis in mdh.kept if axis is not down), down]
        shape = [*(lengths[axis] for axis in order[:-1]), as_index(lengths[down].hint | 1)]
        offset = flatten([axis.index % cuts[axis] if axis in cuts else axis.index for axis in order], shape)
        buffers = {read: writer.scratch("staged", read.dtype, product(shape), SHARED) for read in reads}
        stores = tuple(store(buffer, offset, read) for read, buffer in buffers.items())
        copies.append((replace(stage, mdh=Mdh(tuple(order), (), stores)), Roles(order[:-1], [down])))
        staged |= {read: load(buffer, offset) for read, buffer in buffers.items()}
    return copies, replace(stage, mdh=mdh.substituted(staged))
