"""Choose the CPU schedule for a stage, and write its tile loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.hardware import Cpu
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.mdh.contraction import find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.schedule.cpu.contraction import as_matrices, contraction
from apollo_tvm.schedule.cpu.packing import Packing, pack_weight
from apollo_tvm.schedule.cpu.parameters import register_tile_of
from apollo_tvm.schedule.cpu.pointwise import pointwise, window
from apollo_tvm.schedule.cpu.reduce import reduce
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tile_loop import enter_tile
from apollo_tvm.schedule.tiles import tile_count


@dataclass(frozen=True)
class CpuSchedule:
    stage: TiledStage
    body: Callable[[Writer, Mdh], None]
    packing: Packing | None = None

    def write(self, writer: Writer) -> None:
        with writer.loop(tile_count(self.stage.cuts), "tile", kind=tirx.ForKind.PARALLEL) as tile:
            self.body(writer, enter_tile(writer, self.stage, tile))


def schedule_for_cpu(stage: TiledStage, cpu: Cpu, name: str) -> CpuSchedule:
    form, roles = form_of(stage.mdh), find_contraction(stage.mdh)
    if roles is None:
        body = window if form is Form.WINDOW else reduce if stage.mdh.reduced else pointwise
        return CpuSchedule(stage, lambda writer, tile: body(writer, tile, cpu))
    registers, _ = register_tile_of(stage, roles, cpu)
    packing = None
    if is_weight(roles.right) and (packed := pack_weight(roles, registers.vectors * cpu.lanes, name)):
        stage, packing = replace(stage, mdh=packed[0]), packed[1]
        roles = find_contraction(stage.mdh) or roles
    return CpuSchedule(
        stage, lambda writer, tile: contraction(writer, as_matrices(tile, roles), registers, cpu), packing
    )
