"""Time each launch of the compiled graphs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from apollo_tvm.runtime.plan import Kernel

Watcher = Callable[[Kernel, Callable[[], None], Callable[[Any], None], Any], None]
_watchers: list[Watcher] = []  # of the process: autograd runs CUDA's backward graphs on threads of its own


def watcher() -> Watcher | None:
    return _watchers[-1] if _watchers else None


@contextmanager
def timed() -> Iterator[list[tuple[Kernel, float]]]:
    """Collects every launch inside, with its seconds."""
    launches: list[tuple[Kernel, float]] = []

    def watch(kernel: Kernel, wait: Callable[[], None], action: Callable[[Any], None], slots: Any) -> None:
        wait()
        start = time.perf_counter()
        action(slots)
        wait()
        launches.append((kernel, time.perf_counter() - start))

    _watchers.append(watch)
    try:
        yield launches
    finally:
        _watchers.remove(watch)
