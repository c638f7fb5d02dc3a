"""Fold constants, and drop operators that do nothing or are never used."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import (
    Editor,
    entry_functions,
    is_constant,
    is_deferred,
    known_shape,
    op_name,
    operands_of,
    rewrite_bindings,
)
from relay_passes.decoding import widens_a_weight
from relay_passes.effects import KeepEffects, exposed_variables, may_merge_calls
from relay_passes.folding import Folder

_WORTH_NUMBERING = 1 << 14  # elements
_RESHAPES = ("reshape", "broadcast_to", "squeeze", "flatten", "astype")


def Simplify() -> tvm.transform.Pass:
    """Before: `w = transpose(c); a = exp(x); b = exp(reshape(x, x.shape)); y = (a + b) @ w`
    After:  `a = exp(x); y = (a + a) @ c_transposed`

    Constants are folded with NumPy: TVM's FoldConstant runs LLVM once per operator, expands
    broadcasts, and loses NaN. What a call may update in place is neither folded nor merged.
    """

    def fold(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return rewrite_bindings(module, partial(_simplify, Folder(), exposed_variables(module)))

    return tvm.transform.Sequential(
        [
            KeepEffects(),
            tvm.transform.module_pass(fold, 0, "Fold"),
            relax.transform.CanonicalizeBindings(),
            tvm.transform.module_pass(_merge_equal_calls, 0, "MergeEqualCalls"),
            relax.transform.CanonicalizeBindings(),
            relax.transform.DeadCodeElimination(),
        ],
        name="Simplify",
    )


def _merge_equal_calls(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
    kept = {
        name: function for name, function in entry_functions(module) if not may_merge_calls(module, function)
    }
    weights: dict[relax.Expr, int] = {}

    def numbered(constant: relax.Expr) -> relax.Expr:
        """TVM would hash all the bytes of each weight, so a number stands in for it."""
        is_small = not is_constant(constant) or math.prod(constant.value.shape) < _WORTH_NUMBERING
        if is_small and not is_deferred(constant):
            return constant
        return tvm.ir.GenericConst(tvm_ffi.Shape([weights.setdefault(constant, len(weights))]), constant.ty)

    def restored(constant: relax.Expr) -> relax.Expr:
        return (
            by_number[constant.value[0]]
            if is_constant(constant) and isinstance(constant.value, tvm_ffi.Shape)
            else constant
        )

    merged = relax.transform.EliminateCommonSubexpr()(_with_constants(module, numbered))
    by_number = list(weights)
    merged = _with_constants(merged, restored)
    merged.update(tvm.IRModule(kept))
    return merged


def _with_constants(module: tvm.IRModule, change: Callable[[relax.Expr], relax.Expr]) -> tvm.IRModule:
    module = module.clone()
    for name, function in entry_functions(module):
        module[name] = tvm_ffi.structural_map(function, (tvm.ir.GenericConst, change))
    return module


def _simplify(
    folder: Folder, exposed: set[relax.Var], editor: Editor, variable: relax.Var, value: relax.Expr
) -> relax.Expr | None:
    if exposed and (variable in exposed or not exposed.isdisjoint(relax.analysis.free_vars(value))):
        return None
    if isinstance(value, relax.Var):
        return editor.resolve(value)
    if isinstance(value, relax.TupleGetItem):
        whole = editor.resolve(value.tuple_value)
        return editor.resolve(whole.fields[value.index]) if isinstance(whole, relax.Tuple) else None
    if op_name(value) is None:
        return None
    if _does_nothing(value):
        return editor.resolve(value.args[0])
    arguments = [_resolved(editor, argument) for argument in value.args]
    call = relax.Call(value.op, arguments, value.attrs, value.ty_args)
    if _is_foldable(variable, call) and not widens_a_weight(variable, call):
        folded = folder.fold(editor.module, call, variable.ty)
        if folded is not None:
            return folded
    return None if all(map(relax.Expr.same_as, arguments, value.args)) else call


def _resolved(editor: Editor, argument: relax.Expr) -> relax.Expr:
    argument = editor.resolve(argument)
    if isinstance(argument, relax.Tuple):
        return relax.Tuple([editor.resolve(field) for field in argument.fields])
    return argument


def _does_nothing(call: relax.Call) -> bool:
    if op_name(call) == "permute_dims" and call.attrs.axes is not None:
        return [int(axis) for axis in call.attrs.axes] == list(range(call.ty.ndim))
    return op_name(call) in _RESHAPES and known_shape(call) is not None and call.ty == call.args[0].ty


def _is_foldable(variable: relax.Var, call: relax.Call) -> bool:
    shape = known_shape(variable)
    if shape is None or not all(isinstance(extent, tvm.tirx.IntImm) for extent in shape):
        return False
    varies = any(isinstance(leaf, relax.Var) for leaf in operands_of(call))
    return not varies and not relax.analysis.contains_impure_call(call)
