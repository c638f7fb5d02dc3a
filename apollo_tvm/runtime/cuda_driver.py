"""The few calls of the CUDA driver that TVM does not offer."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

MULTIPROCESSORS, RESIDENT_THREADS, SHARED_BYTES = 16, 39, 97
KILOHERTZ, MEMORY_KILOHERTZ, BUS_BITS = 13, 36, 37


@cache
def library() -> ctypes.CDLL:
    """An `OSError` means that there is no driver."""
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{function} failed: {(text.value or b'unknown error').decode()}")


def attribute(index: int, number: int) -> int:
    device, value = ctypes.c_int(), ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDeviceGetAttribute", ctypes.byref(value), number, device)
    return value.value


def current_index() -> int:
    """The GPU that this thread has chosen, through whichever library; or else the first."""
    device = ctypes.c_int()
    return 0 if library().cuCtxGetDevice(ctypes.byref(device)) else device.value
