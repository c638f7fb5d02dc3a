"""The roofline, corrected by what xgboost has learned from measurements on several CPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from apollo_tvm.cost.model import SHORTLIST, Times, is_worth_stitching
from apollo_tvm.schedule.layout import Parameters, TileGroup
from apollo_tvm.schedule.tiles import tile_count
from apollo_tvm.targets.cpu.cost.features import NAMES, features_of
from apollo_tvm.targets.cpu.cost.instructions import stage_profile
from apollo_tvm.targets.cpu.cost.roofline import Roofline
from apollo_tvm.targets.cpu.cost.tile_cost import tile_cost
from apollo_tvm.targets.cpu.cost.trees import Correction, shipped_correction
from apollo_tvm.targets.cpu.hardware import Cpu

NEAR = 1.3  # the trees are not trusted to overturn more of the roofline than this
TIE = 1.01  # nor to order what lies closer than this
CLOSE = 1.1  # for two loops and their union
SHORT_LOOP = 1 << 14  # iterations, which take about as long as a launch
MORE_WAITING = 0.1  # of a tile's time: the most that the trees may add in traffic with far memory
LONG_LOOP = 10  # launches
_DOUBTED = [NAMES.index(name) for name in ("packing", "sweeping", "entering", "l2", "l3", "memory")]


def deciding_times(prior: Times, corrected: Times) -> Times:
    """Loops are stitched if the roofline or the trees are for it, and neither is clearly against it."""
    for (together, parts), most in ((prior, NEAR), (corrected, CLOSE)):
        if together > most * sum(parts):
            return together, parts
    return prior if is_worth_stitching(*prior) else corrected


def safest(seconds: Sequence[float], features: Sequence[Sequence[float]]) -> int:
    """Among the near ties for the first place, the one that loses least if any one rate is half as high."""
    times = np.array(seconds)
    (ties,) = np.nonzero(times <= TIE * times.min())
    shares = np.array([features[n] for n in ties.tolist()])[:, _DOUBTED]
    cases = times[ties, None] * (1 + np.pad(shares, ((0, 0), (1, 0))))
    return int(ties[np.argmin((cases / cases.min(0)).max(1))])


@dataclass(frozen=True)
class Learned(Roofline):
    correction: Correction | None = None
    """By default the shipped one, which corrects only loops that take longer than a launch."""
    name: str = "learned"
    ranks_parameters = True

    def for_stitching(self, together: TileGroup, parts: Sequence[TileGroup]) -> Times:
        """The trees take any loop of many stages to be fast, even one that repeats its work in halos."""
        prior, own = Roofline(self.cpu).for_stitching(together, parts), super().for_stitching(together, parts)
        return prior if together.has_halos else deciding_times(prior, own)

    def best(self, groups: Sequence[TileGroup]) -> TileGroup:
        roofline = Roofline(self.cpu)
        prior = {
            group.stages: roofline.seconds([group]) for group in groups if group.parameters == Parameters()
        }
        tiles = sorted(prior, key=prior.__getitem__)[:SHORTLIST]
        if not self._corrects(groups[0]):
            return TileGroup(tiles[0], groups[0].outputs)
        near = {tile for tile in tiles if prior[tile] <= NEAR * prior[tiles[0]]}
        if prior[tiles[0]] * self.cpu.rates.launches > LONG_LOOP:  # then no core is better left idle
            busy = min(tile_count(tiles[0][0].cuts).hint, self.cpu.cores)
            near = {tile for tile in near if tile_count(tile[0].cuts).hint >= busy}
        far = {tile: _far_share(TileGroup(tile, groups[0].outputs), self.cpu) for tile in near}
        near = {tile for tile in near if far[tile] <= far[tiles[0]] + MORE_WAITING}
        shortlist = [group for group in groups if group.stages in near]
        if _multiplies_one_row(groups[0]):
            shortlist = [
                each for each in shortlist if not (each.parameters.vectors or each.parameters.panels)
            ]
        features = [features_of(group, self.cpu) for group in shortlist]
        self._trees.factors(features)
        return shortlist[safest([self.seconds([group]) for group in shortlist], features)]

    def tile_seconds(self, group: TileGroup) -> float:
        (factor,) = self._trees.factors([features_of(group, self.cpu)]) if self._corrects(group) else (1,)
        return super().tile_seconds(group) * factor

    def _corrects(self, group: TileGroup) -> bool:
        return bool(self.correction) or sum(stage.mdh.iterations for stage in group.stages) >= SHORT_LOOP

    @property
    def _trees(self) -> Correction:
        return self.correction or shipped_correction()


def _multiplies_one_row(group: TileGroup) -> bool:
    """Such a product streams its weight. The trees prefer a narrow register tile, which takes 15% longer."""
    products = [roles for stage in group.stages if (roles := stage_profile(stage.mdh)[0])]
    return bool(products) and not any(roles.rows for roles in products)


def _far_share(group: TileGroup, cpu: Cpu) -> float:
    cost = tile_cost(group, cpu)
    return (cost.l3 + cost.memory) / cost.seconds
