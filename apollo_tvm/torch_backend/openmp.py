"""Run CPU kernels on PyTorch's threads. Two pools would spin against each other between operators."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm
from tvm.support import cc

from apollo_tvm.build.link import KernelObject
from apollo_tvm.runtime.temporary import temporary_folder

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's have them too


def load_on_torchs_threads(kernels: Sequence[KernelObject]) -> dict[str, Callable[..., Any]]:
    """TVM's own pool remains where PyTorch has no OpenMP."""
    with temporary_folder() as folder:
        objects = {Path(folder, f"{kernel.symbol}.o"): kernel.code for kernel in kernels}
        for file, code in objects.items():
            file.write_bytes(code)
        path = str(Path(folder, "kernels.so"))
        cc.create_shared(path, [*map(str, objects), str(Path(__file__).with_name("openmp.c"))], ["-O2"])
        module, torchs = tvm.runtime.load_module(path), ctypes.CDLL(torch._C.__file__)
        if all(hasattr(torchs, name) for name in _OPENMP):
            ctypes.CDLL(path).apollo_use_openmp(*(getattr(torchs, name) for name in _OPENMP))
    return {kernel.name: module[kernel.symbol] for kernel in kernels}
