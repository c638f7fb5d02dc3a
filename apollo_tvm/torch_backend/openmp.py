"""Run CPU kernels on PyTorch's threads. Two pools would spin against each other between operators."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import torch

from apollo_tvm.runtime.library import load_library

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's have them too


class Linked(dict[str, Callable[..., Any]]):
    """Kernels by name. TVM's own pool remains where PyTorch has no OpenMP."""

    def __init__(self, library: bytes, symbols: Mapping[str, str]) -> None:
        self._parts = library, symbols
        module = load_library(library, _use_openmp)
        super().__init__((name, module[symbol]) for name, symbol in symbols.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return Linked, self._parts


def _use_openmp(path: str) -> None:
    torchs = ctypes.CDLL(torch._C.__file__)
    if all(hasattr(torchs, name) for name in _OPENMP):
        ctypes.CDLL(path).apollo_use_openmp(*(getattr(torchs, name) for name in _OPENMP))
