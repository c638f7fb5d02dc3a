"""How many threads to use. And TVM's own pool, for code that was not linked, which by itself takes half."""

from __future__ import annotations

import concurrent.futures
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import TypeVar

import psutil

from apollo_tvm.runtime import native

T = TypeVar("T")
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_ONE_LISTED_CPU_EACH, _SHARE_LISTED_CPUS = -2, -3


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
    return min(len(usable_cpus()), psutil.cpu_count(logical=False) or 1, *_quotas())


def _quotas() -> Iterator[int]:
    """In whole CPUs, of this process's control group and those above it. More threads would be throttled."""
    groups = re.findall(
        r"^\d+:(?:|.*\bcpu\b.*?):/(.*)", _OWN_GROUPS.read_text() if _OWN_GROUPS.exists() else "", re.M
    )
    for group in (each for name in groups for each in (Path(name), *Path(name).parents)):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            folder = _GROUPS / ("cpu" if files[1:] else "") / group
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield max(quota // period, 1)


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


def on_own_pool(work: Callable[[], T], threads: int) -> T:
    """For measuring. The pool ends with the work, since one that stayed would hang a forked child.

    Its threads are pinned: Linux may leave new ones on a single core for a second.
    """

    def run() -> T:
        cpus = _one_cpu_of_each_core()
        listed = list(map(str, itertools.islice(itertools.cycle(cpus), threads)))
        native.function("runtime.config_threadpool")(_ONE_LISTED_CPU_EACH, threads, listed)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus[:1])
        return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _one_cpu_of_each_core() -> list[int]:
    cores: dict[object, int] = {}
    for cpu in usable_cpus():
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_bytes() if siblings.exists() else cpu, cpu)
    return list(cores.values())
