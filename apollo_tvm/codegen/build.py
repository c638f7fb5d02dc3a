"""Compile our kernels to machine code, and attach them to the module."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import tvm
from tvm import tirx
from tvm.target import Target, codegen
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

from apollo_tvm.codegen.cuda.lower import LowerCudaTiles
from apollo_tvm.codegen.cuda.nvcc import without_fast_math
from apollo_tvm.codegen.cuda.split import SplitLaunches
from apollo_tvm.codegen.lower_tiles import LowerCpuTiles
from apollo_tvm.hardware import core_count

KERNEL = "apollo.kernel"


def BuildKernels(target: Target) -> tvm.transform.Pass:
    """Build every kernel, in parallel, and move it into the module's `external_mods`."""

    def build_all(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        module, kernels = split_kernels(module)
        with ThreadPoolExecutor(core_count()) as pool:
            built = list(pool.map(lambda function: build_kernel(function, target), kernels))
        return module.with_attr("external_mods", [*module.attrs.get("external_mods", []), *built])

    return tvm.transform.module_pass(build_all, 0, "BuildKernels")


def split_kernels(module: tvm.IRModule) -> tuple[tvm.IRModule, list[tirx.PrimFunc]]:
    ours = {name: f for name, f in module.functions_items() if KERNEL in f.attrs}
    rest = {name: function for name, function in module.functions_items() if name not in ours}
    return tvm.IRModule(rest, module.attrs, module.global_infos), list(ours.values())


def build_kernel(function: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    built = lower_kernel(function, target)
    if target.kind.name == "llvm" and target.attrs.get("mtriple") in (None, codegen.llvm_get_system_triple()):
        # LLVM emits machine code on first use; do that in this thread.
        built.get_function(str(function.attrs["global_symbol"]))
    return built


def lower_kernel(function: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    """Kernels are already flat and vectorised, so TVM's simplifier never sees their floats.

    They check no argument: the Relax function checks shapes once, at its entry.
    """
    on_cpu = target.kind.name == "llvm"
    host = target if on_cpu else target.host or Target("llvm")
    name = str(function.attrs["global_symbol"])
    T = tirx.transform
    lowering = [
        LowerCpuTiles() if on_cpu else LowerCudaTiles(),
        T.BindTarget(target.with_host(host)),
        T.SplitHostDevice() if on_cpu else SplitLaunches(),
        T.MakePackedAPI(),
        T.SkipAssert(),
    ]
    with tvm.transform.PassContext():
        host_code, device_code = split_host_device_mods(
            tvm.transform.Sequential(lowering)(tvm.IRModule({name: function}))
        )
        host_code = T.LowerTVMBuiltin()(host_code)
        host_code = host_code if on_cpu else T.LowerIntrin()(host_code)
        with nullcontext() if on_cpu else without_fast_math(str(target.attrs["arch"])):
            return tir_to_runtime(host_code, device_code, host)
