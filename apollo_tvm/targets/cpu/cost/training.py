"""Fit the cost model's correction to measurements."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import xgboost

from apollo_tvm.cost.records import FEATURE_SET, Measured, Record
from apollo_tvm.targets.cpu.cost.features import OF_THE_TILE, shares_of
from apollo_tvm.targets.cpu.cost.learned import Correction

ROUNDS = 60
LEAST_RATE = 0.1
SETTINGS = {
    "objective": "reg:pseudohubererror",  # a disturbed measurement must not pull the fit
    "huber_slope": 0.1,
    "base_score": 0,
    "max_depth": 4,
    "eta": 0.08,
    "max_delta_step": 0.5,
    "min_child_weight": 10,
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


def fit(
    kernels: Iterable[Sequence[Sample]], start: Correction | None = None, *, for_these: bool = False
) -> Correction | None:
    """With `start`, keep its rates and add trees to it. None if there is nothing to learn from.

    The trees learn only how one kernel's candidates differ. Given the levels too, they spend
    themselves on telling kernels apart, and then choose worse than the prior for a new one. What they
    learn about tiles does not carry over either, so they see those features only if `for_these`
    says that the model will be asked about these same kernels.
    """
    groups = [loops for samples in kernels if (loops := list(filter(_is_one_cpu_loop, samples)))]
    rows = [sample for group in groups for sample in group]
    if not rows:
        return start
    features = np.array([sample.record.features[0] for sample in rows], np.float32)
    shares = np.array([shares_of(sample.record.features[0]) for sample in rows])
    labels = np.log([sample.seconds / sample.record.prior_seconds[0] for sample in rows])
    sizes = [len(group) for group in groups]
    weights = np.repeat(np.power(sizes, -0.5), sizes)  # or the kernels tuned longest would decide alone
    weights /= weights.mean()
    rates = start.rates if start else _rates(shares / np.exp(labels)[:, None], weights)
    labels -= np.log(shares @ rates)
    known = start.booster.inplace_predict(features, validate_features=False) if start else 0
    labels -= np.repeat([np.median(each) for each in np.split(labels - known, np.cumsum(sizes)[:-1])], sizes)
    features[:, OF_THE_TILE] *= for_these
    data = xgboost.DMatrix(features, labels, weight=weights, nthread=1)
    booster = xgboost.train(SETTINGS, data, ROUNDS, xgb_model=start and start.booster)
    hardware = sorted({sample.record.hardware for sample in rows})
    booster.set_attr(hardware=json.dumps(hardware), rates=json.dumps(rates.tolist()))
    return Correction(booster)


def _rates(relative_terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Least squares on the relative error, drawn towards 1 where the data say little."""
    weighted = relative_terms.T * weights
    rates = np.linalg.solve(weighted @ relative_terms + np.eye(len(weighted)), weighted.sum(1) + 1)
    return rates.clip(LEAST_RATE).round(3)


def _is_one_cpu_loop(sample: Sample) -> bool:
    record = sample.record
    return len(record.features) == 1 and bool(record.features[0]) and record.prior_seconds[0] > 0
