"""The best tile loop for some stages, worked out once for each structure."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

from apollo_tvm.cost.model import CostModel
from apollo_tvm.mdh.anonymous import Anonymous, anonymous
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.plan.common_tile import common_tilings
from apollo_tvm.plan.halos import halo_tilings
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.schedule.stream import tiled_stream
from relay_passes.expr.scalar import Buffer
from relay_passes.refusal import Refusal

MAX_STAGES = 12  # in one kernel: larger ones repeat less often in a model, so they compile slower
NEIGHBOUR = Refusal("neighbour", "however they are cut, a tile needs the results of other tiles")


@dataclass(frozen=True)
class Loop:
    """Most are only compared, so a loop gets its own buffers and numbers back when it is used."""

    shared: TileGroup
    own: Mapping[Any, Any]
    seconds: float

    @cached_property
    def tiling(self) -> TileGroup:
        stages = tuple(replace(stage, mdh=stage.mdh.substituted(self.own)) for stage in self.shared.stages)
        return replace(self.shared, stages=stages, outputs=tuple(self.own[b] for b in self.shared.outputs))


class Tiler:
    def __init__(self, hardware: Hardware, cost: CostModel) -> None:
        self._hardware, self.cost = hardware, cost
        self._known = cache(self._search)

    def best(self, stages: Sequence[Mdh], outputs: Sequence[Buffer], every: bool = False) -> Loop | Refusal:
        if len(stages) > MAX_STAGES:
            return Refusal("size", f"a kernel holds at most {MAX_STAGES} stages")
        if len(stages) > 1 and any(mdh.iterations == 0 for mdh in stages):
            return Refusal("empty", "there is nothing to compute")
        if any(b in writer.outputs for reader in stages for b in reader.consulted for writer in stages):
            return NEIGHBOUR
        if streams := [mdh for mdh in stages if isinstance(mdh, Streamed)]:
            if len(stages) > 1:
                return Refusal("stream", "a stream sweeps its keys in a loop of its own")
            group = TileGroup((tiled_stream(streams[0]),), tuple(outputs))
            return Loop(group, {buffer: buffer for buffer in outputs}, self.cost.seconds([group]))
        structure, own = anonymous(stages, outputs, numbers_too=True)
        found = self._known(structure, every)
        return found if isinstance(found, Refusal) else Loop(found[0], own, found[1])

    def loops(self, stages: Sequence[Mdh], outputs: Sequence[Buffer], every: bool = False) -> list[TileGroup]:
        """Those that fit. `every` adds larger tiles, and each choice of parameters."""
        hardware = self._hardware
        fitting = [
            group
            for group in self._tilings(stages, outputs, every)
            if len(stages) == 1 or self.cost.footprint(group) <= hardware.tile_bytes
        ]
        if not (every and fitting):
            return fitting
        choices = list(hardware.parameter_choices(fitting[0]))
        return [replace(group, parameters=parameters) for group in fitting for parameters in choices]

    def _tilings(self, stages: Sequence[Mdh], outputs: Sequence[Buffer], every: bool) -> list[TileGroup]:
        if len(stages) > 1:
            halos = halo_tilings(stages, outputs) if self._hardware.repeats_halos else ()
            allowed = (
                tiled
                for tiled in chain(common_tilings(stages), halos)
                if all(map(self._hardware.allows, tiled))
            )
            return [TileGroup(tiled, tuple(outputs)) for tiled in allowed]
        return [
            TileGroup((tiled,), tuple(outputs)) for tiled in self._hardware.tilings_alone(stages[0], every)
        ]

    def _search(self, structure: Anonymous, every: bool) -> tuple[TileGroup, float] | Refusal:
        if fitting := self.loops(structure.stages, structure.outputs, every):
            best = self.cost.best(fitting)
            return best, self.cost.seconds([best])
        groups = self._tilings(structure.stages, structure.outputs, every)
        if not any(group.stages[0].cuts for group in groups):
            return NEIGHBOUR
        needed, held = min(map(self.cost.footprint, groups)) / 1024, self._hardware.tile_bytes // 1024
        amount = f"{int(needed)} KiB" if math.isfinite(needed) else "a size known only at run time"
        return Refusal("footprint", f"a tile needs {amount}; fast memory holds {held} KiB")
