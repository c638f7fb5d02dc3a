"""Fold constants, and drop operators that do nothing or are never used."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import (
    Editor,
    array_of,
    as_constant,
    called_function,
    entry_functions,
    is_constant,
    is_deferred,
    known_shape,
    op_name,
    operands_of,
    rewrite_bindings,
)
from relay_passes.decoding import widens_a_weight
from relay_passes.deferred import Deferred, can_defer
from relay_passes.effects import KeepEffects, exposed_variables, may_merge_calls
from relay_passes.expr.axes import split_axes
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import Size
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find
from relay_passes.legalize import legalize
from relay_passes.limits import (
    FOLDED_ELEMENTS,
    FOLDED_GROWTH,
    FOLDED_ITERATIONS,
    FOLDED_PRODUCTS,
    FOLDS_PER_WEIGHT,
)
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.scopes import function_scope

_WORTH_NUMBERING = 1 << 14  # elements
_REMEMBERED = 16  # results for each set of operands, which are searched one by one
_RESHAPES = ("reshape", "broadcast_to", "squeeze", "flatten", "astype")


def Simplify() -> tvm.transform.Pass:
    """Before: `w = transpose(c); a = exp(x); b = exp(reshape(x, x.shape)); y = (a + b) @ w`
    After:  `a = exp(x); y = (a + a) @ c_transposed`

    Constants are folded with NumPy: TVM's FoldConstant runs LLVM once per operator, expands
    broadcasts, and loses NaN. What a call may update in place is neither folded nor merged.
    """

    def fold(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        return rewrite_bindings(module, partial(_simplify, _Folder(), exposed_variables(module)))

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


class _Folder:
    """Its budget keeps a small model from filling the memory with constants, each a little larger."""

    def __init__(self) -> None:
        self._left = FOLDED_ELEMENTS
        self._seen: set[relax.Expr] = set()
        self._folded: dict[tuple[relax.Expr, ...], list[tuple[list[object], relax.Expr]]] = {}

    def fold(self, module: tvm.IRModule, call: relax.Call, ty: relax.TensorType) -> relax.Expr | None:
        elements = math.prod(map(int, ty.shape.values))
        sizes = {each: math.prod(each.value.shape) for each in filter(is_constant, operands_of(call))}
        # Layers that share a weight share what is made of it, and pay once.
        earlier = self._folded.setdefault(tuple(sizes), []) if sizes else []
        parts = [call.op, call.args, call.attrs, call.ty_args]
        for other, folded in earlier[-_REMEMBERED:]:
            if tvm_ffi.structural_equal(other, parts):
                return folded
        self._left += FOLDS_PER_WEIGHT * sum(size for each, size in sizes.items() if each not in self._seen)
        self._seen.update(sizes)
        is_index = (
            op_name(call) == "call_tir" and str(call.ty_args[0].dtype.dtype) == "int64"
        )  # a scatter has one for each axis
        if elements > min(sum(sizes.values()) * (4 if is_index else 1) + FOLDED_GROWTH, self._left):
            return None
        folded = _deferred(module, call, ty) if any(map(is_deferred, sizes)) else _fold(module, call)
        if folded is not None:
            self._left -= elements
            self._seen.add(folded)
            earlier.append((parts, folded))
        return folded


def _simplify(
    folder: _Folder, exposed: set[relax.Var], editor: Editor, variable: relax.Var, value: relax.Expr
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


def _deferred(module: tvm.IRModule, call: relax.Call, ty: relax.TensorType) -> relax.Expr | None:
    """The call is kept, for the function that will have the values."""
    constants, callee = list(filter(is_constant, operands_of(call))), called_function(module, call)

    def write(builder: relax.BlockBuilder, *operands: relax.Expr) -> relax.Expr:
        new = dict(zip(constants, operands, strict=True))
        if callee is not None:
            new[call.args[0]] = builder.add_func(callee.without_attr("global_symbol"), call.args[0].name_hint)
        arguments = [
            relax.Tuple([new.get(x, x) for x in each.fields])
            if isinstance(each, relax.Tuple)
            else new.get(each, each)
            for each in call.args
        ]
        return relax.Call(call.op, arguments, call.attrs, call.ty_args)

    return Deferred(ty, write, list(map(array_of, constants))).constant() if can_defer(ty) else None


def _fold(module: tvm.IRModule, call: relax.Call) -> relax.Expr | None:
    if op_name(call) == "matmul" and {*map(dtype_of, call.args), str(call.attrs.out_dtype or "float32")} == {
        "float32"
    }:
        return _product(*map(array_of, call.args))
    if op_name(call) == "scatter_nd" and call.attrs.reduction == "update":
        return _scattered(*map(array_of, call.args))
    builder = relax.BlockBuilder()
    if op_name(call) == "call_tir":
        call = relax.call_tir(builder.add_func(module[call.args[0]], "stage"), call.args[1], call.ty_args[0])
    with function_scope(builder, "main", []):
        builder.emit_func_output(builder.emit(call))
    opened = legalize(builder.get())
    body = opened["main"].body
    tensors = Tensors()
    values: dict[relax.Expr, np.ndarray] = {}
    for binding in (binding for block in body.blocks for binding in block.bindings):
        if binding.value in values:
            values[binding.var] = values[binding.value]
            continue
        operation = read_operation(opened, binding, tensors)
        array = _evaluate(operation, tensors, values) if isinstance(operation, Operation) else None
        if array is None:
            return None
        values[binding.var] = array
    return as_constant(values[body.body]) if body.body in values else None


def _product(left: np.ndarray, right: np.ndarray) -> relax.Expr | None:
    """Such as a projection of a table of positions. In float64, so that every BLAS gives nearly the same."""
    if left.size * right.size > FOLDED_PRODUCTS * max(left.shape[-1], 1):
        return None
    with np.errstate(all="ignore"):
        return as_constant(np.matmul(left, right, dtype=np.float64).astype(np.float32))


def _scattered(x: np.ndarray, places: np.ndarray, updates: np.ndarray) -> relax.Expr | None:
    """As when a model fills in a table of relative positions. Of repeated places the last stays."""
    lengths, result = x.shape[: places.shape[-1]], x.copy()
    if not lengths or not ((places >= 0) & (places < lengths)).all():
        return None
    result[tuple(places.reshape(-1, len(lengths)).T)] = updates.reshape(
        places.size // len(lengths), *x.shape[len(lengths) :]
    )
    return as_constant(result)


def _evaluate(
    operation: Operation, tensors: Tensors, values: dict[relax.Expr, np.ndarray]
) -> np.ndarray | None:
    primitive = operation.primitive
    extents = [axis.extent.value for axis in (primitive.position, *primitive.reduced)]
    if (
        None in extents
        or 0 in extents
        or find([primitive.value], Size)
        or operation.result.dtype == "bfloat16"
    ):
        return None
    if primitive.reduced and np.prod(np.array(extents, object)) > FOLDED_ITERATIONS:
        return None
    sources = {buffer: tensors.tensor(buffer) for buffer in operation.inputs}
    arrays = {b: values[t] if t in values else array_of(t) for b, t in sources.items()}
    parts, (value,) = split_axes([primitive.position], [primitive.value])
    try:
        result = evaluate(value, parts[primitive.position], primitive.reduced, arrays)
    except (
        IndexError,
        ArithmeticError,
    ):  # a bad index or divisor is reported when the model runs, like any other
        return None
    shape = [extent.hint for extent in tensors.shape(operation.binding.var)]
    return np.array(result, operation.result.dtype, order="C").reshape(shape)
