"""How well the cost model chooses for kernels of models that it was not trained on."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.cost.records import Measured, Record
from apollo_tvm.plan.stitching import STITCH_MARGIN
from apollo_tvm.targets.cpu.cost.learned import Correction, first_choice
from apollo_tvm.targets.cpu.cost.training import Sample, fit, samples_by_kernel

LEAST_CANDIDATES = 64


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


def held_out_scores(records: Sequence[Record], least: int = LEAST_CANDIDATES) -> dict[str, Score]:
    """Each source in turn is left out of training, with every kernel that it has."""
    kernels = samples_by_kernel(records)
    sources: dict[str, set[str]] = {}
    for record in records:
        if isinstance(record, Measured):
            sources.setdefault(record.source, set()).add(record.kernel)
    scores = {"roofline": Score([], []), "learned": Score([], [])}
    scored: set[str] = set()
    for _, own in sorted(sources.items()):
        correction = fit(samples for (_, kernel), samples in kernels.items() if kernel not in own)
        for samples in (samples for (_, kernel), samples in kernels.items() if kernel in own - scored):
            for score, model in zip(scores.values(), (None, correction), strict=True):
                loops = [sample for sample in samples if len(sample.record.features) == 1]
                if len(loops) >= least:
                    best = min(sample.seconds for sample in loops)
                    score.choice_losses.append(_first_choice(loops, model).seconds / best - 1)
                score.stitching_losses.extend(_stitching_losses(samples, model))
        scored |= own
    return scores


def _estimates(sample: Sample, correction: Correction | None) -> list[float]:
    loops = zip(sample.record.prior_seconds, sample.record.features, strict=True)
    return [prior * (correction.factor(tuple(features)) if correction else 1) for prior, features in loops]


def _first_choice(samples: Sequence[Sample], correction: Correction | None) -> Sample:
    def tile(sample: Sample) -> list[str]:
        return [word for word in sample.record.choice.split() if "=" not in word]

    plain = sorted((s for s in samples if "=" not in s.record.choice), key=lambda s: _estimates(s, None))
    if correction is None:
        return plain[0]
    return first_choice(
        samples, plain, tile, lambda s: _estimates(s, None)[0], lambda s: _estimates(s, correction)[0]
    )


def _stitching_losses(samples: Sequence[Sample], correction: Correction | None) -> Iterator[float]:
    """One decision for each measured way to run the kernel's stages as two loops."""
    together = next((sample for sample in samples if sample.record.choice == sample.record.baseline), None)
    for apart in (sample for sample in samples if together and len(sample.record.features) == 2):
        assert together is not None
        parts = _estimates(apart, correction)
        stitches = sum(_estimates(together, correction)) < sum(parts) + STITCH_MARGIN * min(parts)
        yield (together if stitches else apart).seconds / min(together.seconds, apart.seconds) - 1
