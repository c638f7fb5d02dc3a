"""Put a prefix before the names of a module's functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from apollo_tvm.targets.target import KERNEL, SYSTEM_PREFIX


def with_prefix(module: tvm.IRModule, prefix: str, is_renamed: Callable[[Any], bool]) -> tvm.IRModule:
    """TVM's own renaming fails on TIR that computes with handles, and misses the calls of kernels."""
    old = [name for name, function in module.functions_items() if is_renamed(function)]
    new = {name: tvm.ir.GlobalVar(prefix + name.name_hint) for name in old}
    kernels = {name.name_hint for name in old if KERNEL in module[name].attrs}
    for name in old:
        relax.expr._update_type(new[name], name.ty)

    def external(callee: relax.ExternFunc) -> relax.ExternFunc:
        return relax.ExternFunc(prefix + callee.global_symbol) if callee.global_symbol in kernels else callee

    changes, functions = [(tvm.ir.GlobalVar, lambda x: new.get(x, x)), (relax.ExternFunc, external)], {}
    for name, function in module.functions_items():
        function = function if KERNEL in function.attrs else tvm_ffi.structural_map(function, changes)
        if name in new and "global_symbol" in function.attrs:
            function = function.with_attr("global_symbol", new[name].name_hint)
        functions[new.get(name, name)] = function
    return tvm.IRModule(functions, module.attrs, module.global_infos)


def AttachSymbols() -> tvm.transform.Pass:
    """TVM's `AttachGlobalSymbol`. Several system libraries may share a program, so each has its prefix."""

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        attach = relax.transform.AttachGlobalSymbol()
        if not (prefix := module.attrs.get(SYSTEM_PREFIX)):
            return attach(module)
        module = with_prefix(module, str(prefix), lambda function: not isinstance(function, relax.Function))
        return attach(module.without_attr(SYSTEM_PREFIX)).with_attr(SYSTEM_PREFIX, prefix)

    return tvm.transform.module_pass(run, 0, "AttachSymbols")
