"""Time each launch of a model, in place, with the caches as the launches before it leave them."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm

from apollo_tvm.compiler.subjects import Calls, Subject
from apollo_tvm.cost.limits import Limits
from apollo_tvm.errors import InputError
from apollo_tvm.explaining.bounds import Demand, bound_of, demand_of
from apollo_tvm.explaining.timings import Profile, Timing
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.native import function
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
    watch, limits, kernels = _Watch(), target.limits(), Plan.of(fused).kernels
    _repeat(subject.start(fused, target, watch), watch)
    places = _places(kernels)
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


def profile_compiled(model: Model, arrays: Sequence[Any]) -> Profile:
    """Of its plan for any call. A compiled model no longer has the stages that would give its bounds."""
    program, watch, places = model._program, _Watch(), _places(model.plan.kernels)
    if program.variants:
        model = Model(replace(program, variants=(), description=b""), model._threads)
    if program.bytecode:
        model = model._watched(watch)
    elif program.machine.gpu:
        raise InputError(
            "a compiled CUDA model cannot be profiled; explain its source, with --open or keep_open"
        )

    def call() -> None:
        (model.new_state() if program.signature.state else model)(*arrays)

    def call_with_laps() -> None:
        laps, time_launches = np.zeros(len(places), np.int64), function("apollo_tvm.time_launches")
        try:
            time_launches(laps.ctypes.data, len(laps))
            call()
        finally:
            time_launches(0, 0)
        for place, nanoseconds in zip(places, laps, strict=True):
            watch.times[place].append(nanoseconds / 1e9)

    call()
    _repeat({"main": call if program.bytecode else call_with_laps}, watch)
    times = (watch.times.get(place) for place in places)
    return Profile([Timing(statistics.median(each), None) if each else None for each in times], None, [])


def _repeat(calls: Calls, watch: _Watch) -> None:
    deadline, runs = time.perf_counter() + SECONDS, 0
    while calls and (runs < LEAST_RUNS or time.perf_counter() < deadline):
        runs += 1
        for name, call in calls.items():
            watch.enter(name)
            call()


def _places(kernels: Sequence[Kernel]) -> list[_Place]:
    seen, places = Counter[tuple[str, str]](), []
    for kernel in kernels:
        places.append((kernel.function, kernel.name, seen[kernel.function, kernel.name]))
        seen[kernel.function, kernel.name] += 1
    return places


def _demand(kernel: Kernel, launch: Launch, lengths: Sequence[int], limits: Limits) -> Demand | None:
    computation, sizes = launch
    if computation is None:
        return None if kernel.fallback else Demand(other_bytes=kernel.bytes_moved)
    return demand_of(computation, dict(zip(sizes, lengths, strict=False)), limits)
