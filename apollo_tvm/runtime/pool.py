"""The process's one pool of threads (build/pool.c), which comes with the first library that has it."""

from __future__ import annotations

import _ctypes
import ctypes
import threading
from collections.abc import Callable
from pathlib import Path

from apollo_tvm.runtime.threads import use_threads

_HOOK = "__TVMBackendParallelLaunch"
_owners: list[ctypes.CDLL] = []


class _Wanted(threading.local):
    threads = 0


_wanted = _Wanted()


def join_pool(path: Path) -> Callable[[int], None]:
    """For a library that TVM has just loaded. Returns what sets the threads of this thread's launches.

    One from an earlier release has no pool, and keeps TVM's unless another has brought one.
    """
    library = ctypes.CDLL(str(path))
    if not _owners and hasattr(library, "apollo_pool1_launch"):
        _owners.append(library)
    joined = bool(_owners)
    if joined and hasattr(library, _HOOK):
        launch = ctypes.cast(_owners[0].apollo_pool1_launch, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, _HOOK).value = launch.value
    if library not in _owners:
        _ctypes.dlclose(library._handle)
    return _use_pool if joined else use_threads


def _use_pool(threads: int) -> None:
    if _wanted.threads != threads:
        _owners[0].apollo_pool1_use(threads)
        _wanted.threads = threads
