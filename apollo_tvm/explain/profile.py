"""Time each launch of a model, in place, with the caches as the launches before it leave them."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from apollo_tvm.runtime.model import Model

SECONDS = 1.0
LEAST_RUNS = 5


def profile(model: Model, inputs: Mapping[str, Any]) -> list[float | None]:
    """The median time of each kernel of the plan; None for one that did not run."""
    runs: list[dict[str, list[float]]] = []
    started = 0.0

    def watch(_function: Any, name: str, before: bool, *_: Any) -> int:
        nonlocal started
        if not before:
            runs[-1][name].append(time.perf_counter() - started)
        started = time.perf_counter()
        return 0

    watched = model._watched(watch)
    deadline = time.perf_counter() + SECONDS
    while len(runs) < LEAST_RUNS or time.perf_counter() < deadline:
        runs.append(defaultdict(list))
        watched(**inputs)
    seen: dict[str, int] = defaultdict(int)
    medians: list[float | None] = []
    for kernel in model.plan.kernels:
        times = [
            run[kernel.name][seen[kernel.name]] for run in runs if len(run[kernel.name]) > seen[kernel.name]
        ]
        medians.append(statistics.median(times) if times else None)
        seen[kernel.name] += 1
    return medians
