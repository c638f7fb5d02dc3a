"""Run a job: on this machine, or on one that TVM's RPC tracker hands out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from apollo_tvm.cost.timer import call_each, turn
from apollo_tvm.runtime.host import runtime
from apollo_tvm.runtime.library import Library
from apollo_tvm.tuning.jobs import Job, Runnable, Tensor
from relay_passes.expr.scalar import bytes_of, is_float

TURN_SECONDS = 0.004
COLD_BYTES = 96 << 20  # of copies of the weights, more than a last-level cache holds
MOST_COPIES = 16
TOLERANCE = 1e-3  # of the largest result; candidates differ in which products become FMAs
Outcome = float | str
"""Seconds, or why there are none."""


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str


@dataclass(frozen=True)
class Place:
    """Where jobs run."""

    threads: int
    device: str = "cpu"
    is_synchronous: bool = True
    tracker: Tracker | None = None


class Bench:
    """Keeps the tensors of one site, since the next job is likely to need them again."""

    def __init__(self, place: Place, lease_seconds: float) -> None:
        self._place, self._session = place, None
        if place.tracker:
            tracker = rpc.connect_tracker(place.tracker.host, place.tracker.port)
            self._session = tracker.request(
                place.tracker.key, session_timeout=int(lease_seconds), max_retry=1
            )
            self._session.get_function("runtime.config_threadpool")(1, place.threads)
        self._threads = place.threads
        self._device = (self._session or tvm).device(place.device)
        self._tensors: dict[tuple[Tensor, int], Any] = {}

    def run(self, job: Job, starting: Callable[[int], None]) -> list[Outcome]:
        """`starting` hears of each candidate before it runs, so that a crash has a culprit."""
        used = {a for each in job.candidates for call in each.calls for a in call.arguments}
        self._tensors = {key: tensor for key, tensor in self._tensors.items() if key[0] in used}
        outcomes: list[Outcome] = []
        turns, expected = {}, None
        for number, candidate in enumerate(job.candidates):
            starting(number)
            for result in job.results:  # so that what is never written cannot pass for right
                self._tensor(result, 0).copyfrom(np.full(result.size, 99).astype(result.dtype))
            prepared = self._prepare(candidate, job.cold_weights)
            prepared()
            results = [self._tensor(result, 0).numpy() for result in job.results]
            expected = expected or results
            outcomes.append("its result differs from the default's")
            if all(map(_agrees, results, expected)):
                turns[number] = prepared
        times: dict[int, list[float]] = {number: [] for number in turns}
        for _ in range(job.rounds):
            for number, prepared in turns.items():
                starting(number)
                times[number].append(prepared())
        # Other programs only ever add time.
        return [float(np.quantile(times[n], 0.3)) if n in times else why for n, why in enumerate(outcomes)]

    def _prepare(self, candidate: Runnable, cold: bool) -> Callable[[], float]:
        """A function that runs the candidate for a moment, and returns its time."""
        module = self._load(candidate)
        tensors = {a for call in candidate.calls for a in call.arguments if isinstance(a, Tensor)}
        weights = sum(tensor.size * bytes_of(tensor.dtype) for tensor in tensors if tensor.is_weight)
        by_evaluator = self._session is not None or not self._place.is_synchronous
        copies = (
            min(math.ceil(COLD_BYTES / weights), MOST_COPIES) if cold and weights and not by_evaluator else 1
        )
        versions = [
            [
                [a if isinstance(a, int) else self._tensor(a, copy) for a in call.arguments]
                for call in candidate.calls
            ]
            for copy in range(copies)
        ]
        if by_evaluator:
            milliseconds = int(TURN_SECONDS * 1e3)
            timers = [
                module.time_evaluator(c.function, self._device, 1, 1, milliseconds) for c in candidate.calls
            ]
            return lambda: sum(timer(*args).mean for timer, args in zip(timers, versions[0], strict=True))
        functions = [module[call.function] for call in candidate.calls]
        calls = itertools.cycle(
            [partial(call_each, list(zip(functions, each, strict=True))) for each in versions]
        )

        def after_waking_the_threads() -> float:
            next(calls)()
            return turn(calls, TURN_SECONDS)

        return after_waking_the_threads

    def _load(self, candidate: Runnable) -> Any:
        if self._session is not None:
            self._session.upload(str(candidate.library))
            return self._session.load_module(candidate.library.name)
        runtime().apollo_use_threads(self._threads)
        return Library(candidate.library.read_bytes(), candidate.fatbins).open()[0]

    def _tensor(self, tensor: Tensor, copy: int) -> Any:
        key = tensor, copy * tensor.is_weight
        if key not in self._tensors:
            array = (
                np.fromfile(tensor.file, tensor.dtype) if tensor.file else np.zeros(tensor.size, tensor.dtype)
            )
            self._tensors[key] = tvm.runtime.tensor(array, self._device)
        return self._tensors[key]


def _agrees(got: np.ndarray, want: np.ndarray) -> bool:
    if not is_float(want.dtype.name):
        return np.array_equal(got, want)
    allowed = TOLERANCE * (16 if want.itemsize == 2 else 1)
    got, want = got.astype(np.float32), want.astype(np.float32)
    return np.allclose(got, want, 0, allowed * np.abs(want[np.isfinite(want)]).max(initial=0), equal_nan=True)
