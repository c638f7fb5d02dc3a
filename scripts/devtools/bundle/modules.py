"""Load a bundle's modules with tvm-ffi and TVM's runtime libraries alone."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from devtools.bundle.fatbins import fatbin
from devtools.bundle.manifest import RUNTIME_FOLDER, STOCK, Manifest

_POOLED_ALLOCATOR = 2


def load_main(folder: Path, row: str, engine: str, arch: str | None) -> Callable[..., Any]:
    """`arch` is the GPU's. TVM's CUDA library needs libcudart, which importing torch has loaded."""
    manifest = Manifest.read(folder)
    ctypes.CDLL(str(folder / RUNTIME_FOLDER / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)
    if arch:
        ctypes.CDLL(str(folder / RUNTIME_FOLDER / "libtvm_runtime_cuda.so"))
        tvm_ffi.register_global_func(
            "tvm_callback_cuda_compile",
            lambda source: bytearray(fatbin(folder, str(source), arch, engine == STOCK)),
            override=True,
        )
    machine = tvm_ffi.load_module(str(folder / str(manifest.rows[row][engine].file)))["vm_load_executable"]()
    kinds = [tvm_ffi.device(name).dlpack_device_type() for name in dict.fromkeys([manifest.device, "cpu"])]
    machine["vm_initialization"](*(value for kind in kinds for value in (kind, 0, _POOLED_ALLOCATOR)))
    main, release = machine["main"], machine[manifest.release]

    def call(*tensors: Any) -> Any:
        results = main(*tensors)
        release()  # or calls would alternate between two sets of results, and take twice the cache
        return results

    return call
