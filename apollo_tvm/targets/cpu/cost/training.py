"""Fit the cost model's correction to measurements."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from apollo_tvm.cost.records import FEATURE_SET, Measured, Record
from apollo_tvm.targets.cpu.cost.features import NAMES
from apollo_tvm.targets.cpu.cost.trees import ATTRIBUTES, Correction

ROUNDS, FURTHER_ROUNDS = 300, 40
OUTLIER = 0.05  # an error counts as its square up to here; a disturbed measurement must not pull the fit
LEVEL = 0.05  # the weight of a kernel's mean error, beside that of the differences between its candidates
SETTINGS = {
    "base_score": 0,
    "max_depth": 6,
    "eta": 0.1,
    "min_child_weight": 4,
    "colsample_bynode": 0.5,
    "tree_method": "hist",
    "nthread": 1,
}


@dataclass(frozen=True)
class Sample:
    record: Measured
    seconds: float
    """With the machine's drift taken out."""


def samples_by_kernel(records: Iterable[Record]) -> dict[tuple[str, str], list[Sample]]:
    """One sample for each choice. Its time is scaled by how the baseline beside it differs from its usual."""
    usable = [
        r
        for r in records
        if isinstance(r, Measured) and r.feature_set == FEATURE_SET and r.seconds and r.baseline_seconds
        if all(r.features)  # a GPU's records have none
    ]
    usable.sort(key=lambda r: (r.hardware, r.kernel, r.choice, r.time))
    baselines, choices = defaultdict(list), defaultdict(list)
    for r in usable:
        baselines[r.hardware, r.kernel, r.baseline].append(r.baseline_seconds or 0)
    usual = {key: float(np.quantile(times, 0.3)) for key, times in baselines.items()}
    for r in usable:
        drift = (r.baseline_seconds or 0) / usual[r.hardware, r.kernel, r.baseline]
        choices[r.hardware, r.kernel, r.choice].append(Sample(r, (r.seconds or 0) / drift))
    kernels = defaultdict(list)
    for (hardware, kernel, _), repeats in choices.items():
        kernels[hardware, kernel].append(
            Sample(repeats[0].record, statistics.median(s.seconds for s in repeats))
        )
    return dict(kernels)


def fit(kernels: Iterable[Sequence[Sample]], start: Correction | None = None) -> Correction | None:
    """With `start`, add trees to it. None if there is nothing to learn from.

    A candidate of two tile loops takes the sum of their times, so tiles and stitching are learned at once.
    What counts most is how one kernel's candidates differ, since only those are ever compared.
    """
    groups = [usable for samples in kernels if (usable := list(filter(_is_of_a_cpu, samples)))]
    samples = [sample for group in groups for sample in group]
    if not samples:
        return start
    kernel_of = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    sample_of = np.repeat(np.arange(len(samples)), [len(each.record.features) for each in samples])
    priors = np.concatenate([each.record.prior_seconds for each in samples])
    measured, counts = np.log([each.seconds for each in samples]), np.bincount(kernel_of)
    weights = counts[kernel_of] ** -0.5  # or the kernels tuned longest would decide alone
    weights /= weights.mean()

    def gradients(trees: np.ndarray, _: xgboost.DMatrix) -> tuple[np.ndarray, np.ndarray]:
        loops = priors * np.exp(trees)
        totals = np.bincount(sample_of, loops)
        errors = np.log(totals) - measured
        errors -= (1 - LEVEL) * np.repeat(
            [np.median(each) for each in np.split(errors, np.cumsum(counts)[:-1])], counts
        )
        shares = loops / totals[sample_of] * (weights / np.hypot(1, errors / OUTLIER))[sample_of]
        return errors[sample_of] * shares, shares

    features = np.array([row for each in samples for row in each.record.features], np.float32)
    data, rounds = xgboost.DMatrix(features, nthread=1), FURTHER_ROUNDS if start else ROUNDS
    earlier = bytearray(start.content) if start else None
    booster = xgboost.train(SETTINGS, data, rounds, obj=gradients, xgb_model=earlier)
    booster.set_attr(**ATTRIBUTES)
    return Correction(bytes(booster.save_raw("json")))


def _is_of_a_cpu(sample: Sample) -> bool:
    features, priors = sample.record.features, sample.record.prior_seconds
    return (
        0 < len(features) == len(priors)
        and min(priors) > 0
        and all(len(row) == len(NAMES) for row in features)
    )
