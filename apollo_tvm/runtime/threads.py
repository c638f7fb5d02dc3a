"""How many threads to use. And TVM's own pool, for code that TVM runs itself, which by default takes half."""

from __future__ import annotations

import concurrent.futures
import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from numbers import Integral
from typing import TypeVar

from apollo_tvm.runtime import native
from apollo_tvm.runtime.host import runtime

T = TypeVar("T")
_MOST_CPUS = 1024
_ONE_LISTED_CPU_EACH, _SHARE_LISTED_CPUS = -2, -3


class _Pool(threading.local):
    """TVM has one for each calling thread."""

    threads = 0


_pool = _Pool()


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def core_count() -> int:
    """The physical cores that this process may use, within its container's quota."""
    return int(runtime().apollo_cores())


def thread_count(threads: int | None) -> int:
    """By default TVM's own `TVM_NUM_THREADS`, or else the physical cores."""
    if threads is None:
        return int(runtime().apollo_default_threads())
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


def give_tvm_all_cores() -> None:
    """For pools that are yet to start, on any thread. TVM assumes that each core shows as two CPUs."""
    if "OMP_NUM_THREADS" not in os.environ and core_count() > (os.cpu_count() or 0) // 2:
        os.environ.setdefault("TVM_NUM_THREADS", str(core_count()))


def on_own_pool(work: Callable[[], T], threads: int) -> T:
    """For measuring. The pool ends with the work, since one that stayed would hang a forked child.

    Its threads are pinned: Linux may leave new ones on a single core for a second.
    """

    def run() -> T:
        cpus = _one_cpu_of_each_core()
        listed = list(map(str, itertools.islice(itertools.cycle(cpus), threads)))
        native.function("runtime.config_threadpool")(_ONE_LISTED_CPU_EACH, threads, listed)
        os.sched_setaffinity(0, cpus[:1])
        return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _one_cpu_of_each_core() -> list[int]:
    cpus = (ctypes.c_int * _MOST_CPUS)()
    return cpus[: runtime().apollo_list_cores(cpus)]
