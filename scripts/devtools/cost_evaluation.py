"""How well the cost model chooses on hardware that it was not trained on."""

from __future__ import annotations

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.cost.model import is_worth_stitching
from apollo_tvm.cost.records import Record
from apollo_tvm.targets.cpu.cost.learned import NEAR, deciding_times, safest
from apollo_tvm.targets.cpu.cost.training import Sample, fit, samples_by_kernel
from apollo_tvm.targets.cpu.cost.trees import Correction

LEAST_CANDIDATES = 4


@dataclass(frozen=True)
class Score:
    """Of one cost model. A loss is the chosen time over the best measured, less 1."""

    choice_losses: list[float]
    stitching_losses: list[float]

    @property
    def choice_loss(self) -> float:
        return statistics.fmean(self.choice_losses or [float("nan")])

    @property
    def stitching_loss(self) -> float:
        return statistics.fmean(self.stitching_losses or [float("nan")])

    @property
    def stitching_right(self) -> float:
        return statistics.fmean([loss == 0 for loss in self.stitching_losses] or [float("nan")])


def held_out_scores(records: Sequence[Record], judged: Sequence[Record]) -> dict[str, dict[str, Score]]:
    """On each hardware of `judged`. Training sees neither that hardware, nor its kernels on any other."""
    kernels, tests, found = samples_by_kernel(records), samples_by_kernel(judged), {}
    for hardware in sorted({hardware for hardware, _ in tests}):
        own = {kernel: samples for (where, kernel), samples in tests.items() if where == hardware}
        others = (
            samples for (where, kernel), samples in kernels.items() if where != hardware and kernel not in own
        )
        if correction := fit(others):
            found[hardware] = scores(list(own.values()), correction)
    return found


def scores(kernels: Sequence[Sequence[Sample]], correction: Correction) -> dict[str, Score]:
    found = {"roofline": Score([], []), "learned": Score([], [])}
    for samples in kernels:
        loops = [sample for sample in samples if len(sample.record.features) == 1]
        plain = [sample for sample in loops if "=" not in sample.record.choice]
        if not plain:
            continue
        usual = min(plain, key=lambda sample: sample.record.prior_seconds)
        for score, model in zip(found.values(), (None, correction), strict=True):
            if len(loops) >= LEAST_CANDIDATES:
                chosen = _first_choice(loops, usual, model) if model else usual
                score.choice_losses.append(chosen.seconds / min(sample.seconds for sample in loops) - 1)
            score.stitching_losses.extend(
                _stitching_loss(usual, each, model) for each in samples if len(each.record.features) == 2
            )
    return found


def _estimates(sample: Sample, correction: Correction | None) -> list[float]:
    priors, rows = sample.record.prior_seconds, list(map(tuple, sample.record.features))
    return list(map(operator.mul, priors, correction.factors(rows))) if correction else priors


def _first_choice(samples: Sequence[Sample], usual: Sample, correction: Correction) -> Sample:
    near = [each for each in samples if each.record.prior_seconds[0] <= NEAR * usual.record.prior_seconds[0]]
    return near[
        safest([_estimates(each, correction)[0] for each in near], [each.record.features[0] for each in near])
    ]


def _stitching_loss(together: Sample, apart: Sample, correction: Correction | None) -> float:
    (whole,), parts = _estimates(together, correction), _estimates(apart, correction)
    prior = together.record.prior_seconds[0], apart.record.prior_seconds
    stitches = is_worth_stitching(*deciding_times(prior, (whole, parts)))
    return (together if stitches else apart).seconds / min(together.seconds, apart.seconds) - 1
