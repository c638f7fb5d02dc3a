"""Choose the CUDA schedule for a stage, and write its tile loop: a block for each tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.mdh.window import unrolled
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tile_loop import enter_tile
from apollo_tvm.schedule.tiles import tile_count
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.hardware import Gpu
from apollo_tvm.targets.cuda.schedule.contraction import contract
from apollo_tvm.targets.cuda.schedule.parameters import (
    matrix_roles,
    staged_loads,
    sweep_roles,
    widest_vector,
)
from apollo_tvm.targets.cuda.schedule.pointwise import pointwise, through_shared_memory
from apollo_tvm.targets.cuda.schedule.reduce import x_reduce, y_reduce
from apollo_tvm.targets.cuda.schedule.registers import with_thread_buffers
from apollo_tvm.targets.cuda.schedule.runs import tile_coordinates
from apollo_tvm.targets.cuda.schedule.sweep import Sweep, sweep_of
from relay_passes.expr.index import Axis, Index
from relay_passes.expr.scalar import combine


@dataclass(frozen=True)
class CudaSchedule:
    stage: TiledStage
    gpu: Gpu
    threads: int
    sweep: Sweep | None
    """None for a contraction or a transpose, which stage their operands in shared memory."""
    packings = ()

    def write(self, writer: Writer) -> None:
        assert isinstance(writer, CudaWriter)
        with writer.launch(tile_count(self.stage.cuts), self.threads) as (block, thread):
            self.write_tile(writer, enter_tile(writer, self.stage, block), thread)

    def write_tile(self, writer: CudaWriter, coordinates: Sequence[Index], thread: Index) -> None:
        tile = dict(zip(tile_coordinates(self.stage), coordinates, strict=True))
        if self.sweep:
            body = pointwise if not self.sweep.results else y_reduce if self.sweep.folds_rows else x_reduce
            body(writer, self.sweep.placed(tile), thread)
        elif roles := matrix_roles(self.stage.mdh):
            contract(writer, self.stage, roles, self.gpu, tile, thread)
        else:
            self._transpose(writer, tile, thread)

    def _transpose(self, writer: CudaWriter, tile: dict[Axis, Index], thread: Index) -> None:
        widest = widest_vector([self.stage])
        copies, rest = through_shared_memory(writer, self.stage)
        for phase in (copies, [(rest, sweep_roles(rest, []))]):
            writer.barrier()
            for stage, roles in phase:
                pointwise(writer, sweep_of(stage, roles, self.threads, widest).placed(tile), thread)


def schedule_for_cuda(
    stages: Sequence[TiledStage], threads: int, gpu: Gpu, suffix: str = ""
) -> list[CudaSchedule]:
    """`suffix` keeps the threads' own buffers apart from those of another schedule of these stages."""
    stages = [
        replace(s, mdh=unrolled(s.mdh, combine)) if form_of(s.mdh) is Form.WINDOW else s for s in stages
    ]
    widest = widest_vector(stages)
    staging = [stage for stage in stages if matrix_roles(stage.mdh) or staged_loads(stage)]
    plain = [stage for stage in stages if stage not in staging]
    sweeps = with_thread_buffers(
        [sweep_of(stage, sweep_roles(stage, plain), threads, widest) for stage in plain],
        {buffer.name for stage in staging for buffer in stage.mdh.inputs},
        suffix,
    )
    schedules = {stage: CudaSchedule(stage, gpu, threads, None) for stage in staging}
    for stage, sweep in zip(plain, sweeps, strict=True):
        rewritten = replace(stage.mdh, stores=(*sweep.points, *sweep.results))
        schedules[stage] = CudaSchedule(replace(stage, mdh=rewritten), gpu, threads, sweep)
    return [schedules[stage] for stage in stages]
