"""A roofline for CPUs: instructions, bytes, launches, and how evenly tiles fall on cores."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from apollo_tvm.cost.model import Times
from apollo_tvm.cost.traffic import live_bytes
from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.plan.sizes import BATCH_HINT
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.schedule.tiles import Cut
from apollo_tvm.targets.cpu.cost.instructions import stage_profile
from apollo_tvm.targets.cpu.cost.tile_cost import tile_cost
from apollo_tvm.targets.cpu.hardware import Cpu
from relay_passes.expr.index import ONE, Index, Quotient, Size, as_index
from relay_passes.expr.term import find, substitute

# On every CPU alike, so that all get the same stages, and the same results.
INSTRUCTIONS_PER_BYTE, INSTRUCTIONS_PER_LAUNCH = 1.6, 80_000
LONGER = 4  # than the typical length, where a longer one would leave cores idle and not take more tiles


@dataclass(frozen=True)
class Roofline:
    cpu: Cpu
    name = "roofline"
    ranks_parameters = False

    def for_stitching(self, together: TileGroup, parts: Sequence[TileGroup]) -> Times:
        return self.seconds([together]), [self.seconds([each]) for each in parts]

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
        """A batch of one is as likely as a larger one, so its tiles must fall evenly on the cores too.

        An open length is seldom a multiple of the tile, so on average the last core ends half a tile late.
        """
        counts = [max(branch.tiles.hint, 1) for branch in branches]
        of_one = [max(_at_batch_of_one(branch.tiles), 1) for branch in branches]
        seconds = [self.tile_seconds(branch) for branch in branches]
        slowest = max(
            self._slowest_core(each, seconds) * sum(counts) / sum(each) for each in (counts, of_one)
        )
        if sum(of_one) < self.cpu.cores and any(map(_leaves_a_length_whole, branches)):
            slowest *= LONGER
        if any(_ends_unevenly(branch, self.cpu.cores) for branch in branches):
            even = sum(map(operator.mul, counts, seconds)) / self.cpu.cores
            slowest = max(slowest, even + max(seconds) * (1 - 1 / self.cpu.cores) / 2)
        return slowest + (1 if sum(counts) > 1 else 0.1) / self.cpu.rates.launches + self.cpu.call_seconds

    def _slowest_core(self, counts: Sequence[int], tile_seconds: Sequence[float]) -> float:
        """Each core starts with one contiguous range of tiles."""
        share = -(-sum(counts) // self.cpu.cores)
        cores = [0.0] * self.cpu.cores
        start = 0
        for seconds, count in zip(tile_seconds, counts, strict=True):
            for core in range(start // share, (start + count - 1) // share + 1):
                cores[core] += seconds * (min(start + count, (core + 1) * share) - max(start, core * share))
            start += count
        return max(cores)

    def footprint(self, group: TileGroup) -> float:
        return live_bytes(group)

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        return instructions <= bytes_saved * INSTRUCTIONS_PER_BYTE + INSTRUCTIONS_PER_LAUNCH


def _is_open_length(extent: Index) -> bool:
    return any(size.hint > BATCH_HINT for size in find([extent], Size))


def _ends_unevenly(group: TileGroup, cores: int) -> bool:
    """Where the leading cuts of fixed axes divide among the cores, each core gets all of an open length."""
    counts = [cut.count for cut in group.stages[0].cuts]
    leading = math.prod(count.hint for count in itertools.takewhile(lambda n: n.value is not None, counts))
    return leading % cores != 0 and any(map(_is_open_length, counts))


def _leaves_a_length_whole(group: TileGroup) -> bool:
    whole = (set(stage.mdh.kept).difference(cut.axis for cut in stage.cuts) for stage in group.stages)
    return all(any(_is_open_length(axis.extent) for axis in axes) for axes in whole)


def _fewest_tiles(group: TileGroup) -> int:
    return math.prod(_fewest(cut) for cut in group.stages[0].cuts)


@lru_cache(maxsize=4096)
def _fewest(cut: Cut) -> int:
    """A text may be one token long. An image, or a signal that is read in strides, is never that short."""
    lengths = [size for size in find([cut.axis.extent], Size) if size.hint > BATCH_HINT]
    if len(lengths) < 2 and not find([cut.axis.extent], Quotient):
        return cut.count.value or 1
    (count,) = substitute([cut.count], {size: as_index(size.hint // 2) for size in lengths})
    return max(_at_batch_of_one(count), 1)


@lru_cache(maxsize=4096)
def _at_batch_of_one(count: Index) -> int:
    batches = (size for size in find([count], Size) if size.hint <= BATCH_HINT)
    return substitute([count], dict.fromkeys(batches, ONE))[0].hint
