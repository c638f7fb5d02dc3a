"""Measure while compiling: once, with the result kept in the cache, and never on a busy machine."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import psutil

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.release import COMPILER
from apollo_tvm.frontend.digest import digest
from apollo_tvm.runtime.threads import usable_cpus
from apollo_tvm.targets.target import Target

BUSY = 0.25  # the share of our CPUs' time that other programs may take
GLANCE_SECONDS = 0.05
_of_this_process: dict[str, Any] = {}


def remembered(
    what: str, target: Target, cache: Cache | None, prepare: Callable[[], Callable[[], Any]]
) -> Any:
    """`prepare` gives a function that measures, whose result is JSON. None if the machine was busy."""
    key = digest([COMPILER, what, str(target.spec), target.key, repr(target.rates)])
    if kept := cache and cache.kernel(key):
        return json.loads(kept)
    if key not in _of_this_process:
        if _undisturbed(lambda: time.sleep(GLANCE_SECONDS) or True) is None:  # type: ignore[func-returns-value]
            return None
        if (result := _undisturbed(prepare())) is None:
            return None
        _of_this_process[key] = result
    if cache:
        cache.add_kernel(key, json.dumps(_of_this_process[key]).encode())
    return _of_this_process[key]


def calibrated(target: Target, cache: Cache | None) -> Target:
    return target.with_rates(
        remembered("rates", target, cache, lambda: target.measured_rates) or target.rates
    )


def _undisturbed(measure: Callable[[], Any]) -> Any:
    before, start = _others_seconds(), time.perf_counter()
    result = measure()
    offered = max(time.perf_counter() - start, GLANCE_SECONDS) * len(usable_cpus())
    return result if _others_seconds() - before <= BUSY * offered else None


def _others_seconds() -> float:
    """That other programs, and other virtual machines, have had of our CPUs."""
    ours = set(usable_cpus())
    times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in ours)
    busy = sum(each.user + each.nice + each.system + getattr(each, "steal", 0) for each in times)
    return float(busy - time.process_time())
