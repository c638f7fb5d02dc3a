"""TVM's runtime libraries, without its compiler and without its Python package."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import importlib.util
import math
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from apollo_tvm.errors import InputError, ModelError


class _HideSlowImports:
    """tvm-ffi imports these only to know their dtypes, which takes about a second each."""

    _thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name in ("torch", "ml_dtypes") and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name=name)


def _import_ffi() -> Any:
    if "tvm_ffi" in sys.modules:
        return importlib.import_module("tvm_ffi")
    sys.meta_path.insert(0, finder := _HideSlowImports())
    try:
        module: Any = importlib.import_module("tvm_ffi")
    finally:
        sys.meta_path.remove(finder)
    if "torch" not in sys.modules:
        with_torch = cache(lambda: importlib.reload(module.stream))  # for a program that imports it later
        module.use_torch_stream = lambda context=None: with_torch().use_torch_stream(context)
    return module


def open_library(name: str, mode: str = "RTLD_LOCAL") -> None:
    """One of TVM's. `import tvm` later finds it open."""
    package: Any = importlib.util.find_spec("tvm")
    ffi.libinfo.load_lib_ctypes("tvm", name, mode, [Path(package.origin).with_name("lib")])


ffi = _import_ffi()
if "tvm" in sys.modules:
    importlib.import_module("tvm")  # another thread may be halfway through it
else:
    open_library("tvm_runtime", "RTLD_GLOBAL")
    with suppress(OSError, RuntimeError):  # it has the sorts, and TVM may be built without it
        open_library("tvm_runtime_extra")
# These would otherwise leave a TVM pass, or the virtual machine, as RuntimeErrors.
for passing_through in (KeyboardInterrupt, SystemExit, ModelError, InputError):
    ffi.register_error(passing_through)

TVM_VERSION = importlib.metadata.version("apache-tvm")
CPU = ffi.device("cpu")
Tensor = Any
Module = Any
function = cache(ffi.get_global_func)


def numpy_type(name: str) -> np.dtype:
    return np.dtype(name if hasattr(np, name) else getattr(importlib.import_module("ml_dtypes"), name))


def empty(shape: Sequence[int], dtype: str) -> Tensor:
    return function("runtime.TVMTensorAllocWithScope")(ffi.Shape(tuple(shape)), ffi.dtype(dtype), CPU, None)


def view(tensor: Tensor, shape: Sequence[int], dtype: str) -> Tensor:
    """Of its first bytes."""
    return function("runtime.TVMTensorCreateView")(tensor, ffi.Shape(tuple(shape)), ffi.dtype(dtype), 0)


def copy_from_numpy(array: np.ndarray) -> Tensor:
    tensor, array = empty(array.shape, array.dtype.name), np.ascontiguousarray(array)
    function("runtime.TVMTensorCopyFromBytes")(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return tensor


def copy_to_numpy(tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape, numpy_type(str(tensor.dtype)))
    function("runtime.TVMTensorCopyToBytes")(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
    return array


def memory_of(weight: Tensor) -> memoryview:
    """Valid while `weight` lives."""
    size = math.prod(weight.shape) * weight.dtype.itemsize
    return memoryview((ctypes.c_ubyte * size).from_address(weight.data_ptr())).cast("B")
