"""Operators, types and outputs that TVM's importer lacks, and that no function of ONNX serves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.onnx_run_time import checked_axis, one_hot_depth
from apollo_tvm.frontend.sizes import Length, require, shape_of
from relay_passes.expr.index import ZERO
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import bytes_of, is_float, value_type


def _named_type(number: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(number).name


def _widened(function: Callable[[Node, Expr, Callable[[float], Expr]], Expr]) -> Converter:
    """`function(node, x, number)` computes half types in float32."""

    def convert(node: Node) -> Expr:
        dtype = dtype_of(node.inputs[0])
        x = node.builder.normalize(R.astype(node.inputs[0], value_type(dtype)))
        return R.astype(function(node, x, lambda value: relax.const(value, value_type(dtype))), dtype)

    return convert


def _expm1(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    """Near 0, `exp(x) - 1` cancels; `tanh(x / 2) * (exp(x) + 1)` is equal and does not."""
    result = R.multiply(R.tanh(R.multiply(x, number(0.5))), R.add(R.exp(x), number(1)))
    return R.where(R.less(R.abs(x), number(2**-60)), x, result)


def _log1p(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    """The logarithm of the rounded sum, corrected for that rounding."""
    total = node.builder.normalize(R.add(x, number(1)))
    kept = node.builder.normalize(R.subtract(total, number(1)))
    corrected = R.multiply(R.log(total), R.where(R.equal(kept, x), number(1), R.divide(x, kept)))
    return R.where(R.equal(total, number(1)), x, corrected)


def _celu(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    """ONNX's function turns a scalar into a vector."""
    alpha = number(node.attrs.get("alpha", 1))
    below = R.multiply(alpha, _expm1(node, node.builder.normalize(R.divide(x, alpha)), number))
    return R.add(R.maximum(x, number(0)), R.minimum(below, number(0)))


def _lp_normalization(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    axes, order = [node.attrs.get("axis", -1)], node.attrs.get("p", 2)
    if order not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {order}")
    total = R.sum(R.abs(x) if order == 1 else R.multiply(x, x), axes, keepdims=True)
    norm = node.builder.normalize(total if order == 1 else R.sqrt(total))
    return R.where(R.equal(norm, number(0)), number(0), R.divide(x, norm))


def _lrn(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    size, widths = node.attrs["size"], [(0, 0)] * x.ty.ndim
    if not 1 <= size <= 1024:
        raise NotImplementedError(f"a size of {size} is not supported")
    widths[1] = (size - 1) // 2, size // 2
    padded = node.builder.normalize(views.pad(node.builder, x, widths, "constant", number(0)))
    squares, channels = node.builder.normalize(R.multiply(padded, padded)), shape_of(x)[1]
    total = functools.reduce(
        R.add, (views.take_range(squares, 1, ZERO + n, channels + n) for n in range(size))
    )
    base = R.add(
        R.multiply(total, number(node.attrs.get("alpha", 1e-4) / size)), number(node.attrs.get("bias", 1))
    )
    return R.divide(x, R.power(base, number(node.attrs.get("beta", 0.75))))


def _log_cum_sum_exp(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    """Each round doubles the span that an element covers. ONNX's function takes a step for each element."""
    axis, emit = range(x.ty.ndim)[node.attrs.get("axis", 0)], node.builder.emit
    length, widths = shape_of(x)[axis], [(0, 0)] * x.ty.ndim
    if length.value is None:
        raise NotImplementedError("its axis must have a fixed length")
    for done in range(max(length.value - 1, 0).bit_length()):
        widths[axis] = 1 << done, -(1 << done)
        earlier = emit(views.pad(node.builder, x, widths, "constant", number(-math.inf)))
        high = emit(R.maximum(x, earlier))
        rest = _log1p(node, emit(R.exp(R.subtract(R.minimum(x, earlier), high))), number)
        x = emit(R.where(R.equal(R.abs(high), number(math.inf)), high, R.add(high, rest)))
    return x


def _cumulative(scan: Callable[[relax.BlockBuilder, Expr, int], Expr], neutral: int) -> Converter:
    def along(node: Node, x: Expr, axis: int) -> Expr:
        builder, widths = node.builder, [(0, 0)] * x.ty.ndim
        if node.attrs.get("reverse"):
            x = builder.normalize(R.flip(x, axis))
        if node.attrs.get("exclusive"):
            widths[axis] = 1, 0
            shifted = views.pad(builder, x, widths, "constant", relax.const(neutral, dtype_of(x)))
            x = builder.normalize(views.take_range(shifted, axis, ZERO, shape_of(x)[axis]))
        result = scan(builder, x, axis)
        return R.flip(result, axis) if node.attrs.get("reverse") else result

    def convert(node: Node) -> Expr | None:
        if not node.shapes_known:
            return None
        x, known = node.inputs[0], node.lengths(1)
        if known is not None and known[0].value is not None:
            return along(node, x, range(x.ty.ndim)[known[0].value])
        axis, result = checked_axis(node, 1), x
        for number in range(x.ty.ndim):  # every axis is scanned, and one is taken
            result = R.where(R.equal(axis, relax.const(number, "int64")), along(node, x, number), result)
        return result

    return convert


def _running_product(builder: relax.BlockBuilder, x: Expr, axis: int) -> Expr:
    wide = builder.normalize(R.astype(x, value_type(dtype_of(x))))
    return R.astype(R.cumprod(wide, axis, dtype_of(wide)), dtype_of(x))


def _positions(node: Node, length: Length, axis: int, rank: int, start: Length = 0) -> Expr:
    """Consecutive numbers along one axis of a tensor of this rank."""
    others = [n for n in range(rank) if n != axis]
    return R.expand_dims(views.arange(node.builder, start, 1, length), others)


def _one_hot(node: Node) -> Expr:
    rank, depth = node.inputs[0].ty.ndim + 1, one_hot_depth(node)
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
    dtype = _named_type(node.attrs["dtype"]) if "dtype" in node.attrs else dtype_of(node.inputs[0])
    return R.astype(R.equal(_diagonals(node), relax.const(node.attrs.get("k", 0), "int64")), dtype)


def _trilu(node: Node) -> Expr:
    k = relax.const(0, "int64") if node.optional(1) is None else R.reshape(node.inputs[1], [])
    kept = (R.greater_equal if node.attrs.get("upper", 1) else R.less_equal)(_diagonals(node), k)
    return R.where(kept, node.inputs[0], node.number(0))


def _reverse_sequence(node: Node) -> Expr:
    (x, lengths), time, batch = node.inputs, node.attrs.get("time_axis", 0), node.attrs.get("batch_axis", 1)
    require(node.builder, shape_of(x)[batch], shape_of(lengths)[0], "sequence_lens")

    def reverse(data: te.Tensor, used: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            step = tirx.Select(i[time] < used[i[batch]], used[i[batch]] - 1 - i[time], i[time])
            return data(*i[:time], step, *i[time + 1 :])

        return te.compute(data.shape, element, "reverse_sequence")

    return node.builder.call_te(reverse, x, lengths)


def _bit_cast(node: Node) -> Expr:
    x, dtype = node.inputs[0], _named_type(node.attrs["to"])
    if "bool" in (dtype, dtype_of(x)) or "bfloat16" in (dtype, dtype_of(x)):
        raise NotImplementedError("bool and bfloat16 are not supported")
    if bytes_of(dtype) != bytes_of(dtype_of(x)):
        raise ValueError(f"{dtype_of(x)} and {dtype} differ in width")

    def bit_cast(data: te.Tensor) -> te.Tensor:
        return te.compute(data.shape, lambda *i: tirx.reinterpret(dtype, data(*i)), "bit_cast")

    return node.builder.call_te(bit_cast, x)


def _rounding(node: Node) -> Expr | None:
    """TVM cannot build it for integers."""
    return None if is_float(dtype_of(node.inputs[0])) else node.inputs[0]


ADDITIONS: dict[str, Converter] = {
    "Expm1": _widened(_expm1),
    "Celu": _widened(_celu),
    "Log1p": _widened(_log1p),
    "LpNormalization": _widened(_lp_normalization),
    "LogCumSumExp": _widened(_log_cum_sum_exp),
    "LRN": _widened(_lrn),
    "CumSum": _cumulative(views.running_sum, 0),
    "CumProd": _cumulative(_running_product, 1),
    "OneHot": _one_hot,
    "EyeLike": _eye_like,
    "Trilu": _trilu,
    "ReverseSequence": _reverse_sequence,
    "BitCast": _bit_cast,
    "Ceil": _rounding,
    "Floor": _rounding,
}
