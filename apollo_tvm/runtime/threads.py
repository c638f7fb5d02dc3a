"""Size TVM's thread pool, which by itself takes half the cores."""

from __future__ import annotations

import itertools
import os
import threading
from numbers import Integral

import psutil

from apollo_tvm.runtime import native

_SHARE_LISTED_CPUS = -3


class _Pool(threading.local):
    """TVM has one for each calling thread."""

    threads = 0


_pool = _Pool()


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    """Physical cores that this process may use: hyper-threads share the vector units."""
    return min(len(usable_cpus()), psutil.cpu_count(logical=False) or 1)


def thread_count(threads: int | None) -> int:
    """By default TVM's own `TVM_NUM_THREADS`, or else the physical cores."""
    if threads is None:
        setting = os.environ.get("TVM_NUM_THREADS", "").strip()
        return max(int(setting), 1) if setting.isdecimal() else core_count()
    if not isinstance(threads, Integral) or threads < 1:
        raise ValueError(f"threads must be a whole number of at least 1, not {threads!r}")
    return int(threads)


def use_threads(threads: int) -> None:
    if _pool.threads != threads:
        cpus = usable_cpus()
        listed = itertools.islice(itertools.cycle(cpus), max(threads, len(cpus)))  # it sizes a new pool
        native.function("runtime.config_threadpool")(_SHARE_LISTED_CPUS, threads, list(map(str, listed)))
        _pool.threads = threads


def use_all_cores() -> None:
    use_threads(thread_count(None))
