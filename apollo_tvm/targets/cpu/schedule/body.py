"""Choose the CPU schedule for a stage, and write its tile loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import Form
from apollo_tvm.mdh.contraction import Contraction, as_matrices, find_contraction, is_weight
from apollo_tvm.schedule.layout import TiledStage, TileGroup, tile_layout
from apollo_tvm.schedule.packing import Packing, pack_weight
from apollo_tvm.schedule.tile_loop import enter_tile
from apollo_tvm.schedule.tiles import restrict, tile_count
from apollo_tvm.targets.cpu.codegen.vector_writer import VectorWriter
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import SHARED_WIDTH, Blocking, along_left, blocking_of
from apollo_tvm.targets.cpu.schedule.contraction import Contractor
from apollo_tvm.targets.cpu.schedule.decays import with_decays
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.reduce import reduce
from apollo_tvm.targets.cpu.schedule.scaled import ScaledContractor
from apollo_tvm.targets.cpu.schedule.streams import Stream, share_streams, with_fetches
from apollo_tvm.targets.cpu.schedule.window import scheduled_form, window
from relay_passes.expr.index import flatten, product
from relay_passes.expr.ranges import without_idle_casts

BRIEF_ITERATIONS = 1 << 14


@dataclass(frozen=True)
class CpuSchedule:
    stage: TiledStage
    form: Form
    cpu: Cpu
    streams: Sequence[Stream]
    roles: Contraction | None = None
    blocking: Blocking | None = None
    packings: Sequence[Packing] = ()

    def write(self, writer: Writer) -> None:
        mdh = self.stage.mdh
        with writer.loop(tile_count(self.stage.cuts), "tile", kind=tirx.ForKind.PARALLEL) as number:
            coordinates = enter_tile(writer, self.stage, number)
            tile = restrict(mdh, self.stage.cuts, coordinates)
            streams = [stream.after(coordinates) for stream in self.streams]
            if self.roles and self.blocking:
                assert isinstance(writer, VectorWriter)
                series = flatten(coordinates[:-1], [cut.count for cut in self.stage.cuts[:-1]])
                contractor = ScaledContractor if self.blocking.block else Contractor
                roles = self.roles.by_lines() if self.blocking.by_lines else self.roles
                contractor(writer, self.blocking, self.cpu, streams).write(as_matrices(tile, roles), series)
            else:
                body = window if self.form is Form.WINDOW else reduce if mdh.reduced else pointwise
                body(writer, with_fetches(tile, streams), self.cpu)


def schedule_for_cpu(group: TileGroup, cpu: Cpu) -> list[CpuSchedule]:
    """Forms and roles are those of the whole stage, since an intermediate's view loses cut axes."""
    schedules: list[CpuSchedule] = []
    stages, forms = (tile_layout(group), [scheduled_form(stage.mdh) for stage in group.stages])
    shares, marked = share_streams(stages, forms, cpu), with_decays([stage.mdh for stage in stages])
    for whole, form, mdh, streams in zip(group.stages, forms, marked, shares, strict=True):
        mdh = mdh.rewritten(without_idle_casts)
        stage, blocking, packings = replace(whole, mdh=mdh), None, []
        if roles := find_contraction(whole.mdh):
            roles, name = roles.of(mdh), f"packed{len(schedules)}"
            blocking = blocking_of(stage, roles, cpu)
            layout = (
                SHARED_WIDTH if cpu.shares_weights else blocking.width,
                name,
                stage.cuts,
                blocking.weight_type,
                blocking.dot.group,
                cpu.shares_weights,
            )
            if is_weight(roles.right) and (packed := pack_weight(along_left(roles), *layout)):
                stage, roles, packings = replace(stage, mdh=packed[0]), roles.of(packed[0]), packed[1]
            elif is_weight(roles.right):  # of an open size
                blocking = replace(blocking, packs_right=True, left_run=None, right_is_padded=False)
        brief = (product(axis.extent for axis in stage.mdh.axes).value or math.inf) <= BRIEF_ITERATIONS
        schedules.append(
            CpuSchedule(stage, form, replace(cpu, brief=brief), streams, roles, blocking, packings)
        )
    return schedules
