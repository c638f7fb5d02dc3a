"""What the passes must know about calls that do more than compute a value.

Relax calls an update in place "pure", and likewise the making of a cache, which is a new object each time.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_passes.bindings import (
    all_bindings,
    entry_functions,
    module_bindings,
    op_name,
    packed_name,
    rewrite_blocks,
)
from relay_passes.nodes import Loop

IDENTITY = "vm.builtin.copy"  # it returns its argument
FRESH_KEYS = "apollo_tvm.fresh_keys"  # of random numbers; it stands in a graph only until that is built
# An update in place is pure, since nothing else reads what it overwrites. These go when it is built.
AFTER = "apollo_tvm.after"  # its first argument, once the others are computed
UPDATED = "apollo_tvm.updated"  # its first argument, in which the second has been stored
REMEMBER = "apollo_tvm.remember"  # has the runtime keep what an update of a state will overwrite
DONATED = (
    "apollo.donated"  # on a function: JSON, pairs of a parameter and the result that may take its memory
)
CALLED_BY_MODEL = "apollo.called_by_model"  # on a function whose caller is a `Model`, and not a user's script
_IN_PLACE = ("call_tir_inplace", "call_inplace_packed")
_FOREIGN = (
    "call_pure_packed",
    "call_builtin_with_ctx",
    "call_py_func",
    "invoke_pure_closure",
    "make_closure",
)
_VIEWS = ("memory.view", "memory.ensure_zero_offset", "wrap_param", "hint_on_device", "to_vdevice")
_EXTERNAL = ("tirx.tvm_call_packed", "tirx.tvm_call_cpacked", "tirx.call_extern")


def has_effect(module: tvm.IRModule, value: relax.Expr, seen: set[tvm.ir.GlobalVar] | None = None) -> bool:
    """Whether it may change or keep an operand. Nothing may then be moved past it."""
    seen = set() if seen is None else seen
    if isinstance(value, relax.If):
        bodies = [value.true_branch, value.false_branch]
    elif not isinstance(value, relax.Call) or packed_name(value) in (AFTER, UPDATED):
        return False
    elif loop := Loop.of(value):
        bodies = [module[loop.body].body]
    elif isinstance(value.op, tvm.ir.GlobalVar) and isinstance(module[value.op], relax.Function):
        bodies = [] if value.op in seen else [module[value.op].body]
        seen.add(value.op)
    elif not isinstance(value.op, tvm.ir.Op | tvm.ir.GlobalVar | relax.ExternFunc):
        return True  # a callback or a closure, of which nothing is known
    else:
        foreign = op_name(value) in _FOREIGN and not isinstance(value.ty, relax.ShapeType)
        return foreign or op_name(value) in _IN_PLACE or bool(relax.analysis.contains_impure_call(value))
    return any(has_effect(module, each.value, seen) for body in bodies for each in all_bindings(body))


def donations(function: relax.Function) -> dict[int, relax.Var]:
    """By a result's number, the parameter that the caller gives up for it."""
    pairs = json.loads(function.attrs.get(DONATED, "[]"))
    return {result: function.params[parameter] for parameter, result in pairs}


def updated_from(tensor: relax.Expr, values: Mapping[relax.Var, relax.Expr]) -> relax.Expr:
    """The tensor whose memory it is."""
    while isinstance(value := values.get(tensor), relax.Var) or packed_name(value) in (AFTER, UPDATED):
        tensor = value if isinstance(value, relax.Var) else value.args[op_name(value) is not None]  # type: ignore[union-attr]
    return tensor


def exposed_variables(module: tvm.IRModule) -> set[relax.Var]:
    """Those that such a call is given, under any of their names.

    Each must stay an object of its own, and be read where it is read.
    """
    bindings = module_bindings(module)
    calls = (each.value for each in bindings if isinstance(each.value, relax.Call))
    exposed = {v for call in calls if has_effect(module, call) for v in relax.analysis.free_vars(call)}
    for binding in reversed(bindings) if exposed else ():
        if binding.var in exposed:
            exposed.update(_shared_with(binding.value))
    for _, function in entry_functions(module) if exposed else ():
        if not exposed.isdisjoint(function.params):  # the caller may have passed one tensor twice
            exposed.update(each for each in function.params if isinstance(each.ty, relax.TensorType))
    for binding in bindings if exposed else ():
        if not exposed.isdisjoint(_shared_with(binding.value)):
            exposed.add(binding.var)
    return exposed


def _shared_with(value: relax.Expr) -> list[relax.Var]:
    """The variables whose memory it may be."""
    if isinstance(value, relax.If):
        return [*_shared_with(value.true_branch.body), *_shared_with(value.false_branch.body)]
    computes = op_name(value) not in (None, *_VIEWS, *_IN_PLACE, *_FOREIGN)
    return [] if computes else list(relax.analysis.free_vars(value))


def may_merge_calls(module: tvm.IRModule, function: relax.Function) -> bool:
    """Whether equal calls in it surely give the same. Another library's kernel may draw random numbers."""
    values = (binding.value for binding in all_bindings(function.body))
    calls = (value for value in values if isinstance(value, relax.Call) and not _checks_sizes(value))
    differ = (has_effect(module, call) or packed_name(call) == FRESH_KEYS for call in calls)
    return not any(differ) and not _calls_out(module, function, set())


def _calls_out(module: tvm.IRModule, function: Any, seen: set[tvm.ir.GlobalVar]) -> bool:
    if isinstance(function, tirx.PrimFunc):
        names: set[str] = set()
        tvm_ffi.structural_walk(
            function.body, (tvm.ir.Call, lambda call: names.add(getattr(call.op, "name", "")))
        )
        return not names.isdisjoint(_EXTERNAL)
    if not isinstance(function, relax.Function):
        return True
    if any(op_name(each.value) == "call_dps_packed" for each in all_bindings(function.body)):
        return True
    callees = set(relax.analysis.all_global_vars(function)) - seen
    seen |= callees
    return any(_calls_out(module, module[callee], seen) for callee in callees)


def _checks_sizes(call: relax.Call) -> bool:
    of_sizes = all(map(tvm.ir.is_prim_expr, relax.analysis.free_vars(call)))
    return isinstance(call.ty, relax.TupleType) and not call.ty.fields and of_sizes


def KeepEffects() -> tvm.transform.Pass:
    """Before: `_ = call_tir_inplace(f, x)`, which any removal of dead code would drop
    After:  `y = call_tir_inplace(f, x); _ = call_packed(identity, y)`
    """

    def keep(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if not _dead_effects(module):
            return module
        module = allow_impure_calls(module)
        dead = _dead_effects(module)

        def block(old: relax.BindingBlock) -> list[relax.BindingBlock]:
            bindings = []
            for binding in old.bindings:
                bindings += _kept(binding) if binding.var in dead else [binding]
            return [relax.BindingBlock(bindings)]

        return rewrite_blocks(relax.BlockBuilder(module), block)

    return tvm.transform.module_pass(keep, 0, "KeepEffects")


def _kept(binding: relax.Binding) -> list[relax.Binding]:
    """Use its result in an impure call. TVM would put `()` in place of an empty result, so that call is
    made impure itself.
    """

    def through_identity(value: relax.Expr, ty: tvm.ir.Type) -> relax.Binding:
        return relax.VarBinding(
            relax.Var("kept", ty), relax.Call(relax.ExternFunc(IDENTITY), [value], ty_args=[ty])
        )

    call, ty = binding.value, binding.var.ty
    if isinstance(call, relax.Call) and isinstance(ty, relax.TupleType) and not ty.fields:
        if op_name(call) == "call_pure_packed":
            return [relax.VarBinding(binding.var, relax.Call(call.args[0], call.args[1:], ty_args=[ty]))]
        if isinstance(call.op, relax.Var | tvm.ir.GlobalVar):
            callee = through_identity(call.op, relax.FuncType([each.ty for each in call.args], ty, False))
            return [callee, relax.VarBinding(binding.var, relax.Call(callee.var, call.args))]
    return [binding, through_identity(binding.var, ty)]


def allow_impure_calls(module: tvm.IRModule) -> tvm.IRModule:
    module = relax.transform.ToNonDataflow()(module).clone()
    for name, function in entry_functions(module):
        module[name] = function.with_attr("relax.force_pure", True) if function.is_pure else function
    return module


def _dead_effects(module: tvm.IRModule) -> set[relax.Var]:
    dead = set()
    for _, function in entry_functions(module):
        if effects := {each.var for each in all_bindings(function.body) if has_effect(module, each.value)}:
            dead |= effects - {
                each.var for each in all_bindings(relax.analysis.remove_all_unused(function).body)
            }
    return dead
