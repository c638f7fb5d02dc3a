"""Time each launch of a model, in place, with the caches as the launches before it leave them."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import tvm

from apollo_tvm.compiler.subjects import Subject
from apollo_tvm.cost.limits import Limits
from apollo_tvm.explaining.bounds import Demand, bound_of, demand_of
from apollo_tvm.explaining.timings import Profile, Timing
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.runtime.plan import Kernel, Plan
from apollo_tvm.targets.target import Target
from relay_passes.expr.index import Size

SECONDS = 1.0
LEAST_RUNS = 5
Launch = tuple[Computation | None, Sequence[Size]]
_Place = tuple[str, str, int]
"""A function, a kernel's name, and how often the function has launched it before."""


class _Watch:
    def __init__(self) -> None:
        self.times: dict[_Place, list[float]] = defaultdict(list)
        self.sizes: dict[_Place, list[int]] = {}
        self.enter("")

    def enter(self, function: str) -> None:
        self._function, self._seen, self._started = function, Counter[str](), 0.0

    def __call__(self, _callee: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
        if not before:
            seconds, place = time.perf_counter() - self._started, (self._function, name, self._seen[name])
            self.times[place].append(seconds)
            self.sizes[place] = [each for each in arguments if type(each) is int]
            self._seen[name] += 1
        self._started = time.perf_counter()
        return 0


def profile(subject: Subject, fused: tvm.IRModule, target: Target, launches: Sequence[Launch]) -> Profile:
    watch, limits = _Watch(), target.limits()
    calls, runs = subject.start(fused, target, watch), 0
    deadline = time.perf_counter() + SECONDS
    while calls and (runs < LEAST_RUNS or time.perf_counter() < deadline):
        runs += 1
        for function, call in calls.items():
            watch.enter(function)
            call()
    kernels, seen, places = Plan.of(fused).kernels, Counter[tuple[str, str]](), []
    for kernel in kernels:
        places.append((kernel.function, kernel.name, seen[kernel.function, kernel.name]))
        seen[kernel.function, kernel.name] += 1
    demands = [
        _demand(kernel, launch, watch.sizes.get(place, ()), limits)
        for kernel, launch, place in zip(kernels, launches, places, strict=True)
    ]
    weights = Counter[str]()
    for kernel, demand in zip(kernels, demands, strict=True):
        weights[kernel.function] += int(demand.weight_bytes) if demand else 0
    timings = [
        Timing(
            statistics.median(watch.times[place]),
            bound_of(demand, limits, weights[place[0]]) if demand else None,
        )
        if place in watch.times
        else None
        for place, demand in zip(places, demands, strict=True)
    ]
    return Profile(timings, limits, list(subject.not_run.values()))


def _demand(kernel: Kernel, launch: Launch, lengths: Sequence[int], limits: Limits) -> Demand | None:
    computation, sizes = launch
    if computation is None:
        return None if kernel.fallback else Demand(other_bytes=kernel.bytes_moved)
    return demand_of(computation, dict(zip(sizes, lengths, strict=False)), limits)
