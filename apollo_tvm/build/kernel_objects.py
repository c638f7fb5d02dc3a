"""Compile a module's CPU kernels to object files, in parallel, unless the cache has them."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import tirx

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.kernels import split_kernels
from apollo_tvm.build.keys import kernel_key
from apollo_tvm.build.link import KernelObject
from apollo_tvm.build.scratch import bytes_written_by
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets.target import Target


def build_objects(
    module: tvm.IRModule, target: Target, cache: Cache | None
) -> tuple[tvm.IRModule, list[KernelObject]]:
    """The module without its kernels, and those."""
    rest, kernels = split_kernels(module)
    with ThreadPoolExecutor(core_count()) as pool:
        return rest, list(pool.map(lambda kernel: _object(kernel, target, cache), kernels))


def _object(function: tirx.PrimFunc, target: Target, cache: Cache | None) -> KernelObject:
    key = kernel_key(function, target)
    symbol = f"kernel_{key[:32]}"  # its name holds its place in one model
    code = cache.kernel(key) if cache else None
    if code is None:
        code = bytes_written_by(target.lower_kernel(function.with_attr("global_symbol", symbol)), "o")
        if cache:
            cache.add_kernel(key, code)
    return KernelObject(str(function.attrs["global_symbol"]), symbol, code)
