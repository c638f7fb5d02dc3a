"""Compile our kernels to machine code, and attach them to the module."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import tvm
from tvm import tirx

from apollo_tvm.build.symbols import with_prefix
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets.target import KERNEL, SYSTEM_PREFIX, Target


def BuildKernels(target: Target) -> tvm.transform.Pass:
    """Build every kernel, in parallel, and move it into the module's `external_mods`."""

    def build_all(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if prefix := module.attrs.get(SYSTEM_PREFIX):
            module = with_prefix(module, str(prefix), lambda function: KERNEL in function.attrs)
        module, kernels = split_kernels(module)
        if prefix is not None:
            kernels = [each.with_attr(SYSTEM_PREFIX, prefix) for each in kernels]
        # Code of a system library registers itself when it is loaded, so that must not happen here.
        build = target.build_kernel if prefix is None else target.lower_kernel
        with ThreadPoolExecutor(core_count()) as pool:
            built = list(pool.map(build, kernels))
        return module.with_attr("external_mods", [*module.attrs.get("external_mods", []), *built])

    return tvm.transform.module_pass(build_all, 0, "BuildKernels")


def split_kernels(module: tvm.IRModule) -> tuple[tvm.IRModule, list[tirx.PrimFunc]]:
    ours = {name: f for name, f in module.functions_items() if KERNEL in f.attrs}
    rest = {name: function for name, function in module.functions_items() if name not in ours}
    return tvm.IRModule(rest, module.attrs, module.global_infos), list(ours.values())
