"""Fit a module to `Model`, its only caller."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from apollo_tvm.runtime.virtual_machine import RELEASE
from relay_passes.bindings import known_shape, with_body
from relay_passes.scopes import function_scope

_CHECKS = ("vm.builtin.check_tensor_info", "vm.builtin.match_shape")


def AddRelease() -> tvm.transform.Pass:
    """Add a function that returns nothing.

    The virtual machine holds its last result, so a result that the user has dropped could not be
    reused by the next call, and outputs would take twice the cache. Calling this lets go of it.
    """

    def add(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder = relax.BlockBuilder(module)
        with function_scope(builder, RELEASE, []):
            builder.emit_func_output(relax.prim_value(0))
        return builder.get()

    return tvm.transform.module_pass(add, 0, "AddRelease")


def SkipEntryChecks() -> tvm.transform.Pass:
    """Drop main's checks of fixed shapes, which `Model` repeats. The others also bind the sizes."""

    def skip(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        main = module["main"]
        fixed = {p for p in main.params if all(isinstance(n, tirx.IntImm) for n in known_shape(p) or [None])}

        def needed(binding: relax.Binding) -> bool:
            callee = getattr(binding.value, "op", None)
            return getattr(callee, "global_symbol", None) not in _CHECKS or binding.value.args[0] not in fixed

        blocks = [relax.BindingBlock(list(filter(needed, block.bindings))) for block in main.body.blocks]
        body = relax.SeqExpr(blocks, main.body.body)
        builder = relax.BlockBuilder(module)
        builder.update_func(module.get_global_var("main"), with_body(builder, main, body))
        return builder.get()

    return tvm.transform.module_pass(skip, 0, "SkipEntryChecks")
