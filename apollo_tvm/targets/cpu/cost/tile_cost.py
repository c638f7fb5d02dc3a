"""What one tile costs a core, in seconds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.schedule.layout import Parameters, TileGroup
from apollo_tvm.targets.cpu.cost.instructions import Slots, slots_of
from apollo_tvm.targets.cpu.cost.transfers import Footprint, operand_transfers, tile_transfers
from apollo_tvm.targets.cpu.hardware import Cpu

OVERLAP = 2  # the norm that joins computing and waiting: 1 would hide nothing, and a large one all


@dataclass(frozen=True)
class TileCost:
    multiplying: float
    packing: float
    sweeping: float
    entering: float
    l2: float
    l3: float
    memory: float
    footprint: Footprint

    @property
    def seconds(self) -> float:
        computing = self.multiplying + self.packing + self.sweeping + self.entering
        return float((computing**OVERLAP + (self.l2 + self.l3 + self.memory) ** OVERLAP) ** (1 / OVERLAP))


@lru_cache(maxsize=4096)
def tile_cost(group: TileGroup, cpu: Cpu) -> TileCost:
    tuned, rates = with_blocking(group, cpu), cpu.rates
    slots = sum((slots_of(stage, tuned) for stage in group.stages), Slots())
    moved, footprint = tile_transfers(replace(group, parameters=Parameters()), cpu)
    moved = sum((operand_transfers(stage, tuned) for stage in group.stages), moved)
    slot = slot_seconds(cpu)
    return TileCost(
        slots.multiplying * slot,
        slots.packing * slot,
        slots.sweeping * slot,
        slots.entering * slot,
        moved.l2 / rates.l2_bytes,
        moved.l3 / rates.l3_bytes,
        moved.memory / rates.memory_bytes,
        footprint,
    )


def slot_seconds(cpu: Cpu) -> float:
    return 2 * cpu.lanes / cpu.rates.flops


def with_blocking(group: TileGroup, cpu: Cpu) -> Cpu:
    """With those of the group's parameters that the roofline can tell apart."""
    return _blocked(cpu, group.parameters.vectors, group.parameters.panels)


@lru_cache(maxsize=256)
def _blocked(cpu: Cpu, vectors: int, panels: int) -> Cpu:
    return replace(cpu, parameters=Parameters(vectors, panels=panels))
