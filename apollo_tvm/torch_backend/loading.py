"""Build a fused module's kernels, and open them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm.support import cc

from apollo_tvm.build.cache import Cache
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.kernels import split_kernels
from apollo_tvm.build.link import KernelObject, can_link_objects
from apollo_tvm.runtime.temporary import temporary_folder
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets.target import Target
from apollo_tvm.torch_backend.openmp import Linked


def load_kernels(
    fused: tvm.IRModule, target: Target, cache: Cache | None
) -> Mapping[str, Callable[..., Any]]:
    if can_link_objects(target):
        with ObjectFiles(target, cache) as objects:
            return _linked(objects.of(split_kernels(fused)[1]))
    target.store = cache
    kernels = {str(each.attrs["global_symbol"]): each for each in split_kernels(fused)[1]}
    with ThreadPoolExecutor(core_count()) as pool:
        built = pool.map(target.build_kernel, kernels.values())
        return {name: module[name] for name, module in zip(kernels, built, strict=True)}


def _linked(kernels: Sequence[KernelObject]) -> Linked:
    with temporary_folder() as folder:
        objects = {Path(folder, f"{kernel.symbol}.o"): kernel.code for kernel in kernels}
        for file, code in objects.items():
            file.write_bytes(code)
        path = Path(folder, "kernels.so")
        cc.create_shared(str(path), [*map(str, objects), str(Path(__file__).with_name("openmp.c"))], ["-O2"])
        return Linked(path.read_bytes(), {kernel.name: kernel.symbol for kernel in kernels})
