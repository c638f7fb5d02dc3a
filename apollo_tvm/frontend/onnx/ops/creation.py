"""Operators that make elements from their positions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.late_lengths import POSSIBLE, fits
from apollo_tvm.frontend.onnx.node import Converter, Node, first_of, named_type
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import (
    Computed,
    Length,
    shape_expr,
    shape_of,
)
from relay_passes.bindings import as_constant, is_constant
from relay_passes.expr.index import ZERO, as_index, greatest
from relay_passes.expr.parse import dtype_of


def _late_constant_of_shape(node: Node) -> Expr | None:
    if not node.is_late(0):
        return None
    shape = node.computed_lengths(lambda _, wanted: (wanted, [fits(wanted)]), POSSIBLE, node.inputs[0])
    value = node.importer.convert("ConstantOfShape", relax.const([1], "int64"), **node.attrs)
    return R.broadcast_to(R.reshape(value, []), shape_expr(shape))


def _constant_of_shape(node: Node) -> Expr | None:
    shape = node.lengths(0)
    if shape is None:
        return None
    given = node.attrs.get("value")
    value = np.zeros((), np.float32) if given is None else onnx.numpy_helper.to_array(given).reshape(())
    return R.broadcast_to(as_constant(value), shape_expr(list(map(node.derived.named, shape))))


def _late_range(node: Node) -> Expr | None:
    """Of floats too, constant or not, so that a long one is never stored."""
    dtype = dtype_of(node.inputs[0])
    if not node.shapes_known or all(node.lengths(n) is not None for n in range(3)):
        return None
    wide = "int64" if "int" in dtype else "float64" if dtype == "float64" else "float32"
    start, stop, step = (node.builder.emit(R.astype(R.reshape(value, []), wide)) for value in node.inputs)

    def rule(_: list[Any], first: list[Any], last: list[Any], by: list[Any]) -> Computed:
        steps = (last[0] - first[0]).astype("float64") / by[0].astype("float64")
        return [tirx.ceil(tirx.max(steps, 0.0)).astype("int64")], [by[0] != 0, steps < 2.0**53]

    if all(map(is_constant, node.inputs)):
        first, last, by = (value.value.numpy().astype(wide).reshape(()) for value in node.inputs)
        count = as_index(max(math.ceil(float(last - first) / float(by)), 0))
    else:
        (count,) = node.computed_lengths(rule, "a step other than 0, and a finite length", start, stop, step)
    return R.astype(
        R.add(R.multiply(R.astype(views.arange(node.builder, 0, 1, count), wide), step), start), dtype
    )


def _range(node: Node) -> Expr | None:
    start, stop, delta = map(node.lengths, range(3))
    if start is None or stop is None or delta is None or not (step := delta[0].value):
        return None
    distance = stop[0] - start[0] if step > 0 else start[0] - stop[0]
    count = node.derived.named(greatest(distance, 0).ceildiv(abs(step)))
    counted = views.arange(node.builder, start[0], step, count)
    return R.astype(counted, dtype_of(node.inputs[0]))


def _positions(node: Node, length: Length, axis: int, rank: int, start: Length = 0) -> Expr:
    """Consecutive numbers along one axis of a tensor of this rank."""
    others = [n for n in range(rank) if n != axis]
    return R.expand_dims(views.arange(node.builder, start, 1, length), others)


def _one_hot_depth(node: Node) -> Any:
    if is_constant(node.inputs[1]):
        return int(node.inputs[1].value.numpy().item())
    return (
        node.lengths(1)
        or node.computed_lengths(
            lambda _, n: (n, []), "a depth of at least 0", R.astype(node.inputs[1], "int64")
        )
    )[0]


def _one_hot(node: Node) -> Expr:
    rank, depth = node.inputs[0].ty.ndim + 1, _one_hot_depth(node)
    axis = range(rank)[node.attrs.get("axis", -1)]
    indices = node.builder.emit(R.expand_dims(R.astype(node.inputs[0], "int64"), axis))
    hot = R.logical_or(*(R.equal(indices, _positions(node, depth, axis, rank, n)) for n in (0, -depth)))
    off, on = (views.take_range(node.inputs[2], 0, ZERO + n, ZERO + n + 1) for n in range(2))
    return R.where(hot, on, off)


def _diagonals(node: Node) -> Expr:
    """Each element's column less its row."""
    rows, columns = shape_of(node.inputs[0])[-2:]
    return R.subtract(_positions(node, columns, 1, 2), _positions(node, rows, 0, 2))


def _eye_like(node: Node) -> Expr:
    dtype = named_type(node.attrs["dtype"]) if "dtype" in node.attrs else dtype_of(node.inputs[0])
    return R.astype(R.equal(_diagonals(node), relax.const(node.attrs.get("k", 0), "int64")), dtype)


def _trilu(node: Node) -> Expr:
    k = relax.const(0, "int64") if node.optional(1) is None else R.reshape(node.inputs[1], [])
    kept = (R.greater_equal if node.attrs.get("upper", 1) else R.less_equal)(_diagonals(node), k)
    return R.where(kept, node.inputs[0], node.number(0))


CREATION: dict[str, Converter] = {
    "ConstantOfShape": first_of(_late_constant_of_shape, _constant_of_shape),
    "Range": first_of(_late_range, _range),
    "OneHot": _one_hot,
    "EyeLike": _eye_like,
    "Trilu": _trilu,
}
