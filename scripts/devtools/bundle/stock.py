"""Load what stock TVM built, with tvm-ffi and TVM's runtime libraries alone."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from apollo_tvm.runtime.cuda_driver import current_index
from apollo_tvm.runtime.library import compiling_with, source_hash
from apollo_tvm.runtime.native import ffi
from apollo_tvm.runtime.virtual_machine import RELEASE

_POOLED_ALLOCATOR = 2


def fatbin_path(library: Path, source: str) -> Path:
    """Built without a GPU, a library holds only CUDA source, whose machine code lies beside it."""
    return library.with_name(f"{source_hash(source)[:32]}.fatbin")


def load_main(library: Path, device: str) -> Callable[..., Any]:
    current_index()  # opens TVM's support for CUDA
    with compiling_with(lambda source: fatbin_path(library, source).read_bytes()):
        machine = ffi.load_module(str(library))["vm_load_executable"]()
    kinds = [ffi.device(name).dlpack_device_type() for name in dict.fromkeys([device, "cpu"])]
    machine["vm_initialization"](*(value for kind in kinds for value in (kind, 0, _POOLED_ALLOCATOR)))
    main, release = machine["main"], machine[RELEASE]

    def call(*tensors: Any) -> Any:
        results = main(*tensors)
        release()  # or calls would alternate between two sets of results, and take twice the cache
        return results

    return call
