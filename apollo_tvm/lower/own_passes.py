"""Run a user's TIR passes on our kernels."""

from __future__ import annotations

from collections.abc import Iterable

import tvm
from tvm import tirx

from apollo_tvm.build.kernels import split_kernels
from apollo_tvm.targets.target import KERNEL, Passes
from relay_passes.expr.parse import dtype_of


def OnKernels(passes: Iterable[tvm.transform.Pass]) -> tvm.transform.Pass:
    """Each pass gets a module that holds only the kernels, under the plan's names."""
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise TypeError(f"tir_passes is a list of TVM passes, not a {type(passes).__name__}")
    listed: Passes = list(passes)
    for each in listed:
        if not isinstance(each, tvm.transform.Pass):
            name = getattr(each, "__name__", type(each).__name__)
            raise TypeError(
                f"tir_passes holds {name}, which is no TVM pass; call it if it makes one, "
                "or wrap it in tirx.transform.prim_func_pass"
            )

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        module, kernels = split_kernels(module)
        named = {str(kernel.attrs["global_symbol"]): kernel for kernel in kernels}
        for each in listed:
            named = _checked(each(tvm.IRModule(named)), named, str(each.info.name))
        module.update(tvm.IRModule(named))
        return module

    return tvm.transform.module_pass(run, 0, "OnKernels")


def _checked(result: tvm.IRModule, before: dict[str, tirx.PrimFunc], who: str) -> dict[str, tirx.PrimFunc]:
    """Kernels check no arguments, so a changed signature would read wild memory."""
    after = {str(name.name_hint): function for name, function in result.functions_items()}
    if changed := after.keys() ^ before.keys():
        raise ValueError(f"the TIR pass {who} added or removed {min(changed)}; it may only rewrite kernels")
    for name, function in after.items():
        if not isinstance(function, tirx.PrimFunc) or _types(function) != _types(before[name]):
            raise ValueError(f"the TIR pass {who} changed the parameters of {name}")
    return {name: after[name].with_attr({"global_symbol": name, KERNEL: True}) for name in before}


def _types(function: tirx.PrimFunc) -> list[tuple[bool, str]]:
    return [(tirx.is_buffer_var(each), dtype_of(each)) for each in function.params]
