"""Inline private functions, so that their operators fuse with the caller's."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_passes.bindings import all_bindings, known_shape, module_bindings, rewrite_blocks


def InlineFunctions() -> tvm.transform.Pass:
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return relax.transform.InlinePrivateFunctions()(_made_public(module, _used_as_values(module)))

    return tvm.transform.module_pass(run, 0, "InlineFunctions")


def _used_as_values(module: tvm.IRModule) -> set[tvm.ir.GlobalVar]:
    """TVM's inliner would delete them."""
    values = (each.value for each in module_bindings(module))
    parts = (part for value in values for part in getattr(value, "args", getattr(value, "fields", [value])))
    names = {part for part in parts if isinstance(part, tvm.ir.GlobalVar)}
    return {name for name in names if isinstance(module[name], relax.Function)}


def _made_public(module: tvm.IRModule, names: set[tvm.ir.GlobalVar]) -> tvm.IRModule:
    module = module.clone()
    for name in names:
        module[name] = module[name].with_attr("global_symbol", name.name_hint)
    return module


def inline_with_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """TVM's inliner would leave a callee's own sizes undefined, and its parameters' shapes unchecked."""
    private = {
        name: function
        for name, function in module.functions_items()
        if isinstance(function, relax.Function)
        and not {"global_symbol", "Codegen"} & set(function.attrs.keys())
    }
    parameters = (p for f in module.functions.values() if isinstance(f, relax.Function) for p in f.params)
    if not any(isinstance(n, tirx.Var) for parameter in parameters for n in _lengths(parameter)):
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
        arguments, casts = {}, []
        for parameter, argument in zip(callee.params, call.args, strict=True):
            wanted = _substituted(parameter.ty, sizes)
            both = known_shape(parameter) is not None and known_shape(argument) is not None
            if both and not tvm_ffi.structural_equal(wanted.shape, argument.ty.shape):  # a call checks it
                casts.append(relax.MatchCast(relax.Var(parameter.name, wanted), argument, wanted))
                argument = casts[-1].var
            arguments[parameter] = argument
        body = _substituted(callee.body, sizes | arguments)
        inner = (each for block in body.blocks for each in block.bindings)
        return [*casts, *inner, relax.VarBinding(binding.var, body.body)]

    unmatched: set[tvm.ir.GlobalVar] = set()  # these stay calls
    module = rewrite_blocks(
        relax.BlockBuilder(module),
        lambda b: [relax.BindingBlock([n for old in b.bindings for n in opened(old)])],
    )
    return _made_public(module, unmatched)


def _substituted(part: Any, given: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(part, (tirx.Var, lambda variable: given.get(variable, variable)))


def _lengths(value: relax.Expr) -> list[Any]:
    if tvm.ir.is_prim_expr(value):
        return [value]
    return list((value.ty.values if isinstance(value.ty, relax.ShapeType) else known_shape(value)) or ())


def callee_sizes(callee: relax.Function, call: relax.Call) -> dict[tirx.Var, tvm.ir.Expr]:
    """The caller's expression for each of the callee's sizes."""
    pairs = [
        (own, given)
        for parameter, argument in zip(callee.params, call.args, strict=True)
        for own, given in zip(_lengths(parameter), _lengths(argument), strict=False)
        if isinstance(own, tirx.Var)
    ]
    return dict(reversed(pairs))  # as in Relax, the first one counts
