"""Inline private functions, so that their operators fuse with the caller's."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_passes.bindings import entry_functions, known_shape


def InlineFunctions() -> tvm.transform.Pass:
    """A function with sizes of its own stays a call, since TVM's inliner would leave them undefined."""
    keep = tvm.transform.module_pass(lambda module, _: _keep_calls(module), 0, "KeepSymbolicCalls")
    return tvm.transform.Sequential([keep, relax.transform.InlinePrivateFunctions()], name="InlineFunctions")


def _keep_calls(module: tvm.IRModule) -> tvm.IRModule:
    functions = dict(entry_functions(module))
    private = {name for name, function in functions.items() if "global_symbol" not in function.attrs}
    module = module.clone()

    def make_public(call: relax.Call) -> None:
        if call.op in private and callee_sizes(functions[call.op], call):
            module[call.op] = functions[call.op].with_attr("global_symbol", call.op.name_hint)

    for function in functions.values() if private else ():
        tvm_ffi.structural_walk(function.body, (relax.Call, make_public))
    return module


def callee_sizes(callee: relax.Function, call: relax.Call) -> dict[tirx.Var, tvm.ir.Expr]:
    """The caller's expression for each of the callee's sizes."""
    return {
        own: given
        for parameter, argument in zip(callee.params, call.args, strict=True)
        for own, given in zip(known_shape(parameter) or (), known_shape(argument) or (), strict=False)
        if isinstance(own, tirx.Var) and not own.same_as(given)
    }
