"""Where one launch takes much of a model's time, let the cost model's choice race two unlike ones.

A race costs about two seconds. The layers of a deep model do not race: timed alone they find other caches
than among their neighbours, and the winners made published models no faster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from apollo_tvm.build.cache import Cache
from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.traffic import bytes_moved
from apollo_tvm.measure.measuring import remembered
from apollo_tvm.measure.stopwatch import Stopwatch, has_cold_weights
from apollo_tvm.plan.choices import Choice, Site, choice_text
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.targets.target import Target

LEAST_SHARE, LEAST_SECONDS = 0.3, 3e-4  # of one launch
LONGEST_SECONDS, MOST_BYTES = 0.1, 256 << 20
NEAR = 1.15
ROUNDS, CLEAR_GAIN = 9, 0.025


class Referee:
    def __init__(self, target: Target, cost: CostModel, cache: Cache | None) -> None:
        self._target, self._cost, self._cache = target, cost, cache
        self._winners: dict[str, str | None] = {}

    def __call__(
        self, sites: Sequence[Site], settled: Callable[[Site], bool], total: float
    ) -> dict[str, str | None]:
        """For each kernel that raced, its winner. `total` is the estimated time of the whole model."""
        stopwatch, least = (
            Stopwatch(self._target, has_cold_weights(sites)),
            max(LEAST_SHARE * total, LEAST_SECONDS),
        )
        for site in sites:
            is_worth_it = least <= self._seconds(site.default) <= LONGEST_SECONDS
            is_new = is_worth_it and site.key not in self._winners and not settled(site)
            if is_new and bytes_moved(site.default[0]) <= MOST_BYTES:
                self._winners[site.key] = self._winner(site, stopwatch)
        return self._winners

    def _winner(self, site: Site, stopwatch: Stopwatch) -> str | None:
        choices = [site.default, *sorted(self._challengers(site), key=self._seconds)[:2]]

        def prepare() -> Callable[[], str]:
            built = {
                text: each
                for text, each in zip(map(choice_text, choices), stopwatch.build(choices), strict=True)
                if each
            }

            def race() -> str:
                if choice_text(site.default) not in built:
                    return choice_text(site.default)
                try:
                    times = stopwatch.times(list(built.values()), ROUNDS, self._target.threads)
                except IndexError:  # an index that is computed from made-up tensors
                    return choice_text(site.default)
                # A challenger must be ahead in most rounds, and clearly so in half of them.
                usual, often = np.quantile(times / times[:, :1], [0.5, 0.75], axis=0)
                return list(built)[int(np.argmin(np.where((usual < 1 - CLEAR_GAIN) & (often < 1), usual, 1)))]

            return race

        what = repr((site.key, stopwatch.cold, list(map(choice_text, choices))))
        return remembered(what, self._target, self._cache, prepare) if len(choices) > 1 else None

    def _challengers(self, site: Site) -> Iterator[Choice]:
        """The best with a very different tile, the best with other parameters, and the best split."""
        (usual,), loops, cost = site.default, site.loops(site.stages), self._cost
        unlike = [loop for loop in loops if _differ(loop, usual)]
        varied = [
            loop
            for loop in loops
            if loop.stages == usual.stages and self._target.features(loop) != self._target.features(usual)
        ]
        kinds: list[list[Choice]] = [
            [(cost.best(unlike),)] if unlike else [],
            [(loop,) for loop in varied],
            list(site.splits(cost)),
        ]
        best = (min(kind, key=self._seconds) for kind in kinds if kind)
        return (choice for choice in best if self._seconds(choice) <= NEAR * self._seconds(site.default))

    def _seconds(self, choice: Choice) -> float:
        return sum(self._cost.seconds([loop]) for loop in choice)


def _differ(first: TileGroup, second: TileGroup) -> bool:
    """Whether they cut some axis into at least twice, or half, as many parts."""
    a, b = ({cut.axis: max(cut.count.hint, 1) for cut in each.stages[0].cuts} for each in (first, second))
    return any(not 0.5 < a.get(axis, 1) / b.get(axis, 1) < 2 for axis in a | b)
