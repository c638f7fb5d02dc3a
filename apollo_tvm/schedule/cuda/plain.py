"""One thread for each result, in every canonical form."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.hardware import Gpu
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tile_loop import enter_tile, nest
from apollo_tvm.schedule.tiles import Cut, tile_count
from relay_passes.expr.index import ZERO
from relay_passes.expr.scalar import apply, load, not_negative
from relay_passes.expr.term import substitute


def one_result_each(mdh: Mdh) -> TiledStage:
    """The contiguous axis comes last, so that neighbouring threads touch neighbouring memory."""
    blocks = [Cut(*mdh.block)] if mdh.block else []
    return TiledStage(mdh, (*blocks, *(Cut(axis, 1) for axis in mdh.kept)))


@dataclass(frozen=True)
class PlainSchedule:
    """blockIdx.x, threadIdx.x:  for reduced axes:  total += f(in[…])
    out[…] = g(total)
    """

    stage: TiledStage
    gpu: Gpu
    packing = None

    def write(self, writer: Writer) -> None:
        results, threads, bound = (
            tile_count(self.stage.cuts),
            self.gpu.block_threads,
            tirx.ForKind.THREAD_BINDING,
        )
        with (
            writer.loop(results.ceildiv(threads), "tile", kind=bound, thread="blockIdx.x") as block,
            writer.loop(threads, "thread", kind=bound, thread="threadIdx.x") as thread,
            writer.when(not_negative(results - 1 - block * threads - thread)),
        ):
            mdh, _ = enter_tile(writer, self.stage, writer.let("result", block * threads + thread, results))
            mdh = mdh.substituted(dict.fromkeys(mdh.kept, ZERO))
            totals = {fold: writer.scratch("total", fold.dtype, 1) for fold in mdh.folds}
            writer.assign([store(total, ZERO, fold.identity) for fold, total in totals.items()])
            with nest(writer, mdh.reduced) as point:
                steps = [
                    store(t, ZERO, apply(fold.op, load(t, ZERO), fold.operand)) for fold, t in totals.items()
                ]
                writer.assign(substitute([*steps, *mdh.swept_stores], point))
            writer.assign(substitute(mdh.final_stores, {fold: load(t, ZERO) for fold, t in totals.items()}))
