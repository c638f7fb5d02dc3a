"""What decides for one block of a graph: typical rates or this machine's, and with or without races."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from apollo_tvm.build.cache import open_cache
from apollo_tvm.compiler.measuring import calibrated
from apollo_tvm.compiler.races import Referee
from apollo_tvm.cost.model import CostModel
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import Chooser, Site
from apollo_tvm.plan.stages import Stage
from apollo_tvm.plan.tiler import Tiler
from apollo_tvm.targets.target import Target

WORTH_MEASURING = 1 << 20  # iterations; a smaller block takes too little time to be worth a second


@dataclass(frozen=True)
class Planner:
    cost: CostModel
    tiler: Tiler
    chooser: Chooser


class Planners:
    def __init__(self, target: Target, options: Options, observe: Callable[[Site], None] | None) -> None:
        self._target, self._options, self._observe = target, options, observe

    def of(self, stages: Sequence[Stage]) -> Planner:
        return (
            self._large if sum(stage.mdh.iterations for stage in stages) >= WORTH_MEASURING else self._small
        )

    @cached_property
    def _small(self) -> Planner:
        return self._planner(self._target, races=False)

    @cached_property
    def _large(self) -> Planner:
        """A tuning log's rates come first: others might group the stages differently, and miss."""
        target, options = self._target, self._options
        measures = options.measure and target.can_be_timed
        if options.tuning and target.key in options.tuning.rates:
            target = target.with_rates(options.tuning.rates[target.key])
        elif measures:
            target = calibrated(target, open_cache(options.cache))
        return self._planner(target, measures)

    def _planner(self, target: Target, races: bool) -> Planner:
        cost = target.cost_model()
        referee = Referee(target, cost, open_cache(self._options.cache)) if races else None
        return Planner(
            cost, Tiler(target, cost), Chooser(target, cost, self._options.tuning, self._observe, referee)
        )
