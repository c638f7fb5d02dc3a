"""A roofline for CPUs: instructions, bytes, launches, and how evenly tiles fall on cores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.cost.traffic import live_bytes
from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.targets.cpu.cost.instructions import stage_profile
from apollo_tvm.targets.cpu.cost.tile_cost import tile_cost
from apollo_tvm.targets.cpu.hardware import Cpu

# On every CPU alike, so that all get the same stages, and the same results.
INSTRUCTIONS_PER_BYTE, INSTRUCTIONS_PER_LAUNCH = 1.6, 80_000


@dataclass(frozen=True)
class Roofline:
    cpu: Cpu
    name = "roofline"
    ranks_parameters = False

    def stitching_pays(self, together: TileGroup, first: TileGroup, second: TileGroup) -> bool:
        return False

    def best(self, groups: Sequence[TileGroup]) -> TileGroup:
        return min(groups, key=lambda group: self.seconds([group]))

    def tile_seconds(self, group: TileGroup) -> float:
        return tile_cost(group, self.cpu).seconds

    def seconds(self, branches: Sequence[TileGroup]) -> float:
        if isinstance(stream := branches[0].stages[0].mdh, Streamed):
            busy = min(max(branches[0].tiles.hint, 1), self.cpu.cores)
            return 2 * stream.iterations / (busy * self.cpu.rates.flops) + 1 / self.cpu.rates.launches
        return self._at_typical_sizes(branches) + self._idling_at_small_sizes(branches)

    def _idling_at_small_sizes(self, branches: Sequence[TileGroup]) -> float:
        """Weights take as long to read for one token as for many, so their tiles must not all be symbolic."""
        least = sum(_fewest_tiles(branch) for branch in branches)
        if least >= self.cpu.cores or all(branch.tiles.value is not None for branch in branches):
            return 0
        stages = (stage.mdh for branch in branches for stage in branch.stages)
        products = sum(
            mdh.iterations for mdh in stages if (r := stage_profile(mdh)[0]) and is_weight(r.right)
        )
        per_core = 2 * products / self.cpu.rates.flops
        return per_core * (1 / max(least, 1) - 1 / self.cpu.cores)

    def _at_typical_sizes(self, branches: Sequence[TileGroup]) -> float:
        """TVM gives each core one contiguous range of tiles; the slowest core sets the time."""
        counts = [max(branch.tiles.hint, 1) for branch in branches]
        share = -(-sum(counts) // self.cpu.cores)
        cores = [0.0] * self.cpu.cores
        start = 0
        for branch, count in zip(branches, counts, strict=True):
            seconds = self.tile_seconds(branch)
            for core in range(start // share, (start + count - 1) // share + 1):
                cores[core] += seconds * (min(start + count, (core + 1) * share) - max(start, core * share))
            start += count
        return max(cores) + (1 if start > 1 else 0.1) / self.cpu.rates.launches + self.cpu.call_seconds

    def footprint(self, group: TileGroup) -> float:
        return live_bytes(group)

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        return instructions <= bytes_saved * INSTRUCTIONS_PER_BYTE + INSTRUCTIONS_PER_LAUNCH


def _fewest_tiles(group: TileGroup) -> int:
    return math.prod(cut.count.value or 1 for cut in group.stages[0].cuts)
