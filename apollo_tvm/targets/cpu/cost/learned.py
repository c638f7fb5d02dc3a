"""The roofline, corrected by what xgboost has learned from measurements."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from apollo_tvm.cost.model import SHORTLIST
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.schedule.layout import Parameters, TileGroup
from apollo_tvm.targets.cpu.cost.features import features_of, shares_of
from apollo_tvm.targets.cpu.cost.roofline import Roofline
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.parameters import tilings_alone
from relay_passes.expr.index import Axis, as_index
from relay_passes.expr.scalar import Buffer, load

if TYPE_CHECKING:
    import xgboost

T = TypeVar("T")
SHIPPED = Path(__file__).with_name("model.json")
NEAR = 1.15  # the correction is not trusted to overturn more of the prior than this
SHORT_LOOP = 1 << 14  # iterations, which take about as long as a launch
CLEAR_GAIN = 0.01  # below this the prior's order stands, so that noise in the data moves nothing


class Correction:
    """A positive rate for each of the prior's terms, so that more work never looks faster; then the trees."""

    def __init__(self, booster: xgboost.Booster) -> None:
        self.booster = booster
        self.rates = np.array(json.loads(str(booster.attr("rates"))))
        booster.set_param({"nthread": 1})  # its threads would spin beside the kernels' own
        self.factor = lru_cache(1 << 14)(self._factor)

    def _factor(self, features: tuple[float, ...]) -> float:
        (trees,) = self.booster.inplace_predict(np.array([features], np.float32), validate_features=False)
        return float(self.rates @ shares_of(features)) * math.exp(trees)


def first_choice(
    loops: Sequence[T],
    plain: Sequence[T],
    tile: Callable[[T], object],
    prior: Callable[[T], float],
    corrected: Callable[[T], float],
) -> T:
    """Among the prior's best tiles, and only for a clear gain. `plain` have no parameters, best first."""
    limit = NEAR * prior(plain[0])
    tiles = [tile(loop) for loop in plain[:SHORTLIST] if prior(loop) <= limit]
    best = min((loop for loop in loops if tile(loop) in tiles), key=corrected)
    return best if corrected(best) <= corrected(plain[0]) * (1 - CLEAR_GAIN) else plain[0]


@dataclass(frozen=True)
class Learned(Roofline):
    correction: Correction | None = None
    """By default the shipped one. That is loaded only for a loop long enough to be worth the import."""
    name = "learned"
    ranks_parameters = True

    def best(self, groups: Sequence[TileGroup]) -> TileGroup:
        roofline = Roofline(self.cpu)
        prior = {group: roofline.seconds([group]) for group in groups if group.parameters == Parameters()}
        plain = sorted(prior, key=prior.__getitem__)
        return first_choice(
            groups, plain, lambda g: g.stages, prior.__getitem__, cache(lambda g: self.seconds([g]))
        )

    def tile_cycles(self, group: TileGroup) -> float:
        return super().tile_cycles(group) * self._factor(group)

    def _factor(self, group: TileGroup) -> float:
        if self.correction is None and sum(stage.mdh.iterations for stage in group.stages) < SHORT_LOOP:
            return 1
        return (self.correction or shipped_correction()).factor(features_of(group, self.cpu))

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        copy = _copy_of(1 << (bytes_saved // 8).bit_length(), self.cpu)
        return super().recompute_pays(instructions, int(bytes_saved * self._factor(copy)))


@cache
def shipped_hardware() -> tuple[str, ...]:
    """Read without xgboost, which is slow to import."""
    return tuple(json.loads(json.loads(SHIPPED.read_bytes())["learner"]["attributes"]["hardware"]))


@cache
def shipped_correction() -> Correction:
    import xgboost

    return Correction(xgboost.Booster(model_file=SHIPPED))


@lru_cache(maxsize=64)
def _copy_of(elements: int, cpu: Cpu) -> TileGroup:
    """Storing a tensor and loading it again moves what a copy does."""
    axis = Axis("i1", as_index(elements))
    source, sink = (Buffer(name, "float32", axis.extent) for name in ("source", "sink"))
    mdh = Mdh((axis,), (), (store(sink, axis.index, load(source, axis.index)),))
    return TileGroup((next(tilings_alone(mdh, cpu)),), (sink,))
