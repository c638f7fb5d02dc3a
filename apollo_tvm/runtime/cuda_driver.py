"""Ask CUDA's driver about this machine's GPUs, and open TVM's own support for them."""

from __future__ import annotations

import ctypes
import importlib
import re
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from apollo_tvm.errors import ModelError, NoGpuError
from apollo_tvm.runtime import native
from apollo_tvm.runtime.machine import Machine

MULTIPROCESSORS, RESIDENT_THREADS, SHARED_BYTES = 16, 39, 97
KILOHERTZ, MEMORY_KILOHERTZ, BUS_BITS = 13, 36, 37
_MAJOR, _MINOR = 75, 76
_LEAST_VERSION = 13000


@cache
def _library() -> ctypes.CDLL | None:
    """None unless there is a driver for CUDA 13, with a GPU."""
    with suppress(OSError):
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        driver.cuDriverGetVersion(ctypes.byref(version))
        if version.value >= _LEAST_VERSION and not driver.cuInit(0):
            _open_tvms_runtime()
            return driver
    return None


def _open_tvms_runtime() -> None:
    """A list of launches does without it. It needs libcudart, which may lie among pip's packages."""
    with suppress(OSError, RuntimeError):
        native.open_library("tvm_runtime_cuda")
        return
    with suppress(OSError, RuntimeError, ImportError):
        importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
        native.open_library("tvm_runtime_cuda")


def attribute(index: int, number: int) -> int:
    driver, device, value = _library(), ctypes.c_int(), ctypes.c_int()
    assert driver
    if driver.cuDeviceGet(ctypes.byref(device), index):
        raise NoGpuError(f"this machine has no CUDA GPU with the index {index}")
    driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
    return value.value


def torch_using_cuda() -> Any:
    torch = importlib.import_module("torch") if "torch" in sys.modules else None  # it waits for a whole one
    return torch if torch and torch.cuda.is_initialized() else None


def current_index() -> int | None:
    """The GPU that this thread has chosen through any library, or else the first. None without one."""
    if (driver := _library()) is None:
        return None
    if torch := torch_using_cuda():
        return int(torch.cuda.current_device())
    return 0 if driver.cuCtxGetDevice(ctypes.byref(device := ctypes.c_int())) else device.value


def present_architecture(index: int | None = None) -> str | None:
    """Such as `sm_90`. By default of the current GPU."""
    index = current_index() if index is None else index
    return (
        None
        if index is None or not _library()
        else f"sm_{attribute(index, _MAJOR)}{attribute(index, _MINOR)}"
    )


def require_gpu(machine: Machine, index: int | None = None) -> int:
    """The index of a GPU, by default the current one, if it can run what was compiled for `machine`."""
    index = current_index() if index is None else index
    if index is None or (present := present_architecture(index)) is None:
        raise NoGpuError("cannot run a CUDA model: this machine has no CUDA GPU with a driver for CUDA 13")
    have, needed = (int(re.sub(r"\D", "", str(each))) for each in (present, machine.gpu))
    last = {"a": needed, "f": needed // 10 * 10 + 9}.get(str(machine.gpu)[-1], have)
    if not needed <= have <= last:
        raise ModelError(f"this model was compiled for {machine.gpu}, but the GPU is {present}")
    if machine.shared_bytes > (allowed := attribute(index, SHARED_BYTES)):
        raise ModelError(
            f"this model needs {-(-machine.shared_bytes // 1024)} KiB of shared memory for a block, "
            f"but this GPU ({present}) allows {allowed // 1024} KiB; "
            "compile it here, or on a machine without a GPU"
        )
    return index
