"""Build graphs safely beside other threads.

For the whole process, TVM keeps one stack of open Relax functions and one tag of the operator under way.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import relax
from tvm.te.tag import TagScope

# It guards the warning filters too: two locks could be taken in either order, and deadlock.
_lock = threading.RLock()
_RARELY = 100_000  # objects between two collections of the youngest, and those between two of the next
_c_math = ctypes.CDLL(None)
_FE_DFL_ENV, _FENV_BYTES = ctypes.c_void_p(-1), 64  # C's default floating-point environment, and room for one


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Around what makes a Relax function or a TE computation. A thread that it waits for must make none."""
    with _lock, _standard_floats(), _rare_collections():
        yield


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Slow Python's collector down. It would walk a compile's millions of objects again and again.

    They also stay in its young generations, so that they can be collected without a walk through all others.
    """
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _RARELY), max(usual[1], _RARELY), usual[2])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def _standard_floats() -> Iterator[None]:
    """Keep subnormal constants, even if this thread flushes them: the code may serve another process."""
    if sys.platform != "linux":
        yield
        return
    _c_math.fegetenv(own := ctypes.create_string_buffer(_FENV_BYTES))
    _c_math.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        _c_math.fesetenv(own)


@contextmanager
def function_scope(builder: relax.BlockBuilder, *arguments: Any) -> Iterator[None]:
    with one_at_a_time(), builder.function(*arguments):
        yield


def _in_child() -> None:
    """The thread that was compiling is not there."""
    global _lock
    _lock, TagScope._current = threading.RLock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
