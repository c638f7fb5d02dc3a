"""A roofline for GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.cost.roofline import bytes_moved
from apollo_tvm.hardware import Gpu
from apollo_tvm.schedule.layout import TileGroup
from relay_passes.expr.scalar import work


@dataclass(frozen=True)
class GpuRoofline:
    gpu: Gpu

    def seconds(self, branches: Sequence[TileGroup]) -> float:
        stages = [stage.mdh for branch in branches for stage in branch.stages]
        instructions = sum(mdh.iterations * work([store.value for store in mdh.stores]) for mdh in stages)
        memory = sum(map(bytes_moved, branches)) / self.gpu.memory_bytes_per_second
        return self.gpu.launch_seconds + max(instructions / self.gpu.instructions_per_second, memory)

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        saved = bytes_saved / self.gpu.memory_bytes_per_second + self.gpu.launch_seconds
        return instructions / self.gpu.instructions_per_second <= saved
