"""Inline private functions, so that their operators fuse with the caller's."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_passes.bindings import all_bindings, known_shape, rewrite_blocks


def InlineFunctions() -> tvm.transform.Pass:
    """TVM's inliner would leave a callee's own sizes undefined, so functions that have any are ours."""
    sized = tvm.transform.module_pass(lambda module, _: _inline_sized(module), 0, "InlineSizedFunctions")
    return tvm.transform.Sequential([sized, relax.transform.InlinePrivateFunctions()], name="InlineFunctions")


def _inline_sized(module: tvm.IRModule) -> tvm.IRModule:
    private = {
        name: function
        for name, function in module.functions_items()
        if isinstance(function, relax.Function)
        and not {"global_symbol", "Codegen"} & set(function.attrs.keys())
    }
    if not any(isinstance(n, tirx.Var) for f in private.values() for p in f.params for n in _lengths(p)):
        return module
    callees = {n: {getattr(b.value, "op", None) for b in all_bindings(f.body)} for n, f in private.items()}
    # Innermost first. What is left at the end calls itself, and TVM leaves it too.
    while leaves := {name for name, called in callees.items() if callees.keys().isdisjoint(called)}:
        callees = {name: called for name, called in callees.items() if name not in leaves}
        module = _inlined(relax.transform.ToNonDataflow()(module), leaves)
    return module


def _inlined(module: tvm.IRModule, names: set[tvm.ir.GlobalVar]) -> tvm.IRModule:
    def opened(binding: relax.Binding) -> list[relax.Binding]:
        if getattr(call := binding.value, "op", None) not in names:
            return [binding]
        callee = relax.utils.copy_with_new_vars(module[call.op])
        sizes = callee_sizes(callee, call)
        if any(isinstance(n, tirx.Var) and n not in sizes for p in callee.params for n in _lengths(p)):
            unmatched.add(call.op)
            return [binding]
        given = sizes | dict(zip(callee.params, call.args, strict=True))
        body = _substituted(callee.body, given)
        return [
            *(each for block in body.blocks for each in block.bindings),
            relax.VarBinding(binding.var, body.body),
        ]

    unmatched: set[tvm.ir.GlobalVar] = set()
    builder = relax.BlockBuilder(module)
    module = rewrite_blocks(
        builder, lambda b: [relax.BindingBlock([n for old in b.bindings for n in opened(old)])]
    ).clone()
    for name in unmatched:  # it stays a call
        module[name] = module[name].with_attr("global_symbol", name.name_hint)
    return module


def _substituted(body: relax.SeqExpr, given: dict[Any, Any]) -> relax.SeqExpr:
    return tvm_ffi.structural_map(body, (tirx.Var, lambda variable: given.get(variable, variable)))


def _lengths(value: relax.Expr) -> list[Any]:
    if tvm.ir.is_prim_expr(value):
        return [value]
    return list((value.ty.values if isinstance(value.ty, relax.ShapeType) else known_shape(value)) or ())


def callee_sizes(callee: relax.Function, call: relax.Call) -> dict[tirx.Var, tvm.ir.Expr]:
    """The caller's expression for each of the callee's sizes."""
    return {
        own: given
        for parameter, argument in zip(callee.params, call.args, strict=True)
        for own, given in zip(_lengths(parameter), _lengths(argument), strict=False)
        if isinstance(own, tirx.Var)
    }
