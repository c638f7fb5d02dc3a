"""Compute an operator of constants with NumPy, from the same expressions that its kernel would have."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import (
    all_bindings,
    array_of,
    as_constant,
    called_function,
    is_constant,
    is_deferred,
    op_name,
    operands_of,
)
from relay_passes.deferred import Deferred, can_defer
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

_REMEMBERED = 16  # results for each set of operands, which are searched one by one


@dataclass(frozen=True)
class _Recipe:
    """A legalized call. It serves every call that differs only in the values of its constants."""

    function: relax.Function
    operations: list[Operation]
    tensors: Tensors
    result: relax.Expr

    def applied_to(self, constants: list[relax.Expr]) -> relax.Expr | None:
        values = dict(zip(self.function.params, map(array_of, constants), strict=True))
        for operation in self.operations:
            if (array := _evaluate(operation, self.tensors, values)) is None:
                return None
            values[operation.binding.var] = array
        return as_constant(values[self.result])


class Folder:
    """Its budget keeps a small model from filling the memory with constants, each a little larger."""

    def __init__(self) -> None:
        self._left = FOLDED_ELEMENTS
        self._seen: set[relax.Expr] = set()
        self._folded: dict[tuple[relax.Expr, ...], list[tuple[list[object], relax.Expr]]] = {}
        self._recipes: dict[int, list[tuple[Any, _Recipe | None]]] = {}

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
        folded = _deferred(module, call, ty) if any(map(is_deferred, sizes)) else self._computed(module, call)
        if folded is not None:
            self._left -= elements
            self._seen.add(folded)
            earlier.append((parts, folded))
        return folded

    def _computed(self, module: tvm.IRModule, call: relax.Call) -> relax.Expr | None:
        if op_name(call) == "matmul" and {
            *map(dtype_of, call.args),
            str(call.attrs.out_dtype or "float32"),
        } == {"float32"}:
            return _product(*map(array_of, call.args))
        if op_name(call) == "scatter_nd" and call.attrs.reduction == "update":
            return _scattered(*map(array_of, call.args))
        constants = list(filter(is_constant, operands_of(call)))
        kinds = [each.ty if is_constant(each) else each for each in operands_of(call)]
        key = tvm_ffi.convert([call.op, call.attrs, call.ty_args, kinds])
        alike = self._recipes.setdefault(tvm_ffi.structural_hash(key), [])
        found = [recipe for other, recipe in alike if tvm_ffi.structural_equal(key, other)]
        if not found:
            alike.append((key, _recipe(module, call, constants)))
        recipe = found[0] if found else alike[-1][1]
        return recipe and recipe.applied_to(constants)


def _with_operands(
    module: tvm.IRModule, call: relax.Call, builder: relax.BlockBuilder, *operands: relax.Expr
) -> relax.Call:
    """The call for another module, with `operands` in the place of its constants."""
    given, callee = iter(operands), called_function(module, call)

    def replaced(each: relax.Expr) -> relax.Expr:
        if isinstance(each, relax.Tuple):
            return relax.Tuple(list(map(replaced, each.fields)))
        return next(given) if is_constant(each) else each

    arguments = list(map(replaced, call.args))
    if callee is not None:
        arguments[0] = builder.add_func(callee.without_attr("global_symbol"), call.args[0].name_hint)
    return relax.Call(call.op, arguments, call.attrs, call.ty_args)


def _deferred(module: tvm.IRModule, call: relax.Call, ty: relax.TensorType) -> relax.Expr | None:
    """The call is kept, for the function that will have the values."""
    arrays = [array_of(each) for each in operands_of(call) if is_constant(each)]
    return Deferred(ty, partial(_with_operands, module, call), arrays).constant() if can_defer(ty) else None


def _recipe(module: tvm.IRModule, call: relax.Call, constants: list[relax.Expr]) -> _Recipe | None:
    builder, parameters = relax.BlockBuilder(), [relax.Var("operand", each.ty) for each in constants]
    with function_scope(builder, "main", parameters):
        builder.emit_func_output(builder.emit(_with_operands(module, call, builder, *parameters)))
    opened, tensors = legalize(builder.get()), Tensors()
    function, operations, sources = opened["main"], list[Operation](), dict[relax.Expr, relax.Expr]()
    for binding in all_bindings(function.body):
        if binding.value in sources:
            sources[binding.var] = sources[binding.value]
        elif isinstance(operation := read_operation(opened, binding, tensors), Operation):
            operations.append(operation)
            sources[binding.var] = binding.var
        else:
            return None
    result = sources.get(function.body.body)
    return None if result is None else _Recipe(function, operations, tensors, result)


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
