"""Build a fused module's kernels, and open them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.kernels import split_kernels
from apollo_tvm.build.link import KernelObject, link_kernels
from apollo_tvm.runtime.host import THIS_SYSTEM
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.runtime.toolchain import compile_c
from apollo_tvm.targets.target import Target
from apollo_tvm.torch_backend.openmp import Linked


def load_kernels(
    fused: tvm.IRModule, target: Target, cache: Cache | None
) -> Mapping[str, Callable[..., Any]]:
    if target.has_object_files:
        with ObjectFiles(target, cache) as objects:
            return _linked(objects.of(split_kernels(fused)[1]), target)
    target.store = cache
    kernels = {str(each.attrs["global_symbol"]): each for each in split_kernels(fused)[1]}
    with ThreadPoolExecutor(core_count()) as pool:
        built = pool.map(target.build_kernel, kernels.values())
        return {name: module[name] for name, module in zip(kernels, built, strict=True)}


def _linked(kernels: Sequence[KernelObject], target: Target) -> Linked:
    library = link_kernels(kernels, [_openmp_object()], target)
    return Linked(library, {kernel.name: kernel.symbol for kernel in kernels})


@functools.cache
def _openmp_object() -> bytes:
    return compile_c(Path(__file__).with_name("openmp.c").read_text(encoding="utf-8"), THIS_SYSTEM)
