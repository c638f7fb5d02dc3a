"""Choose the CPU schedule for a stage, and write its tile loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.mdh.contraction import as_matrices, find_contraction, is_weight
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.packing import Packing, pack_weight
from apollo_tvm.schedule.tile_loop import enter_tile
from apollo_tvm.schedule.tiles import restrict, tile_count
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.contraction import Contractor
from apollo_tvm.targets.cpu.schedule.parameters import RegisterTile, along_left, register_tile_of
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise, window
from apollo_tvm.targets.cpu.schedule.reduce import reduce
from apollo_tvm.targets.cpu.schedule.streams import Stream, share_streams, with_fetches
from relay_passes.expr.index import product

BRIEF_ITERATIONS = 1 << 14


@dataclass(frozen=True)
class CpuSchedule:
    stage: TiledStage
    cpu: Cpu
    streams: Sequence[Stream]
    registers: RegisterTile | None = None
    packing: Packing | None = None

    def write(self, writer: Writer) -> None:
        mdh = self.stage.mdh
        with writer.loop(tile_count(self.stage.cuts), "tile", kind=tirx.ForKind.PARALLEL) as number:
            coordinates = enter_tile(writer, self.stage, number)
            tile = restrict(mdh, self.stage.cuts, coordinates)
            streams = [stream.after(coordinates) for stream in self.streams]
            if self.registers and (roles := find_contraction(mdh)):
                Contractor(writer, self.registers, self.cpu, streams).write(as_matrices(tile, roles))
            else:
                body = window if form_of(mdh) is Form.WINDOW else reduce if mdh.reduced else pointwise
                body(writer, with_fetches(tile, streams), self.cpu)


def schedule_for_cpu(stages: Sequence[TiledStage], cpu: Cpu) -> list[CpuSchedule]:
    schedules: list[CpuSchedule] = []
    for stage, streams in zip(stages, share_streams(stages, cpu), strict=True):
        registers = packing = None
        if roles := find_contraction(stage.mdh):
            registers, _ = register_tile_of(stage, roles, cpu)
            width, name = registers.vectors * cpu.lanes, f"packed{len(schedules)}"
            if is_weight(roles.right) and (packed := pack_weight(along_left(roles), width, name)):
                stage, packing = replace(stage, mdh=packed[0]), packed[1]
        brief = (product(axis.extent for axis in stage.mdh.axes).value or math.inf) <= BRIEF_ITERATIONS
        schedules.append(CpuSchedule(stage, replace(cpu, brief=brief), streams, registers, packing))
    return schedules
