"""Operators whose edge cases TVM's importer gets silently wrong."""

from __future__ import annotations

import math
from collections.abc import Callable

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.broadcasting import stretched
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.sizes import require, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, as_index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type


def _batch_norm(node: Node) -> None:
    """ONNX's momentum weighs the old statistics, and Relax's the new."""
    node.attrs["momentum"] = 1 - node.attrs.get("momentum", 0.9)
    _with_channel_vectors(node)


def _with_channel_vectors(node: Node) -> None:
    if node.shapes_known and node.inputs[0].ty.ndim > 1:
        batch, _, *image = shape_of(node.inputs[0])
        channels = shape_of(node.inputs[1])
        node.inputs[:] = [
            node.shaped(n, channels if n else [batch, *channels, *image]) for n in range(len(node.inputs))
        ]


def _group_norm(node: Node) -> None:
    if node.opset >= 21:
        _with_channel_vectors(node)


def _rms_norm(node: Node) -> Expr:
    x, dtype = node.inputs[0], dtype_of(node.inputs[1])
    wide, axes = value_type(dtype_of(x)), list(range(x.ty.ndim))[node.attrs.get("axis", -1) :]
    scale, x = stretched(node.builder, node.inputs[1], shape_of(x)), node.builder.normalize(R.astype(x, wide))
    square = R.add(R.mean(R.multiply(x, x), axes, True), relax.const(node.attrs.get("epsilon", 1e-5), wide))
    return R.astype(R.multiply(R.multiply(x, R.rsqrt(square)), R.astype(scale, wide)), dtype)


def _prelu(node: Node) -> Expr:
    x, slope = node.inputs
    return R.where(R.less(x, node.number(0)), R.multiply(x, slope), x)


def _shrink(node: Node) -> Expr:
    dtype = dtype_of(node.inputs[0])
    wide = value_type(dtype) if is_float(dtype) else "float64"
    x = node.builder.normalize(R.astype(node.inputs[0], wide))
    edge, bias, zero = (
        relax.const(n, wide) for n in (node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0), 0)
    )
    below = R.where(R.less(x, R.negative(edge)), R.add(x, bias), zero)
    return R.astype(R.where(R.greater(x, edge), R.subtract(x, bias), below), dtype)


def _clip(node: Node) -> Expr | None:
    """Before opset 11 the bounds are attributes."""
    if node.opset >= 11:
        return None
    low, high = (
        node.number(node.attrs.get(name, sign * math.inf)) for name, sign in (("min", -1), ("max", 1))
    )
    return R.minimum(R.maximum(node.inputs[0], low), high)


def _hardmax(node: Node) -> Expr:
    x, shape = node.inputs[0], shape_of(node.inputs[0])
    axis = range(len(shape))[node.attrs.get("axis", -1 if node.opset >= 13 else 1)]
    if node.opset < 13:
        x = views.reshape(node.builder, x, [*shape[:axis], product(shape[axis:])])
    positions = views.arange(node.builder, 0, 1, shape_of(x)[axis])
    positions = R.expand_dims(positions, [n for n in range(x.ty.ndim) if n != axis])
    hot = R.astype(R.equal(positions, R.argmax(x, axis, keepdims=True)), dtype_of(x))
    return views.reshape(node.builder, hot, shape)


def _of_no_axes(function: Callable[[Expr], Expr]) -> Converter:
    """A reduction that reduces nothing still does the rest of its work."""

    def convert(node: Node) -> Expr | None:
        listed = node.attrs.get("axes") or (node.optional(1) is not None and node.lengths(1) != [])
        return function(node.inputs[0]) if node.attrs.get("noop_with_empty_axes") and not listed else None

    return convert


def _mean(node: Node) -> Expr | None:
    """Over an open axis, TVM's mean of integers has the type of their count."""
    dtype = dtype_of(node.inputs[0])
    if is_float(dtype) or dtype == "int64":
        return None
    wide = R.astype(node.inputs[0], "int64")
    return R.astype(node.importer.convert("ReduceMean", wide, *node.inputs[1:], **node.attrs), dtype)


def _dropout(node: Node) -> Expr:
    training = node.optional(2)
    if training is not None and not (is_constant(training) and not training.value.numpy()):
        raise NotImplementedError("training_mode is not supported")
    x = node.inputs[0]
    return relax.Tuple([x, R.ones_like(x, "bool" if node.opset >= 10 else dtype_of(x))])


def _is_inf(node: Node) -> Expr:
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    wanted = (node.number(value if node.attrs.get(name, 1) else math.nan) for name, value in signs)
    return R.logical_or(*(R.equal(node.inputs[0], value) for value in wanted))


def _sign(node: Node) -> Expr | None:
    x = node.inputs[0]
    return R.where(R.isnan(x), x, R.sign(x)) if is_float(dtype_of(x)) else None


def _thresholded_relu(node: Node) -> Expr:
    x = node.inputs[0]
    return R.where(R.greater(x, node.number(node.attrs.get("alpha", 1))), x, node.number(0))


def _mod(node: Node) -> Expr | None:
    """`x - floor(x / y) * y` loses every digit for a large quotient."""
    if node.attrs.get("fmod") or not node.shapes_known or not is_float(dtype_of(node.inputs[0])):
        return None
    divisor, zero = node.inputs[1], node.number(0)
    rest = node.builder.normalize(R.mod(*node.inputs))
    opposite = R.logical_and(R.not_equal(rest, zero), R.not_equal(R.less(rest, zero), R.less(divisor, zero)))
    return R.where(opposite, R.add(rest, divisor), rest)


def _log_sum_exp(node: Node) -> Expr | None:
    """An infinite maximum must not be subtracted from itself."""
    x, given = node.inputs[0], node.optional(1)
    if not is_float(dtype_of(x)) or (given is not None and not is_constant(given)):
        return None
    axes = list(node.attrs.get("axes", ()) if given is None else given.value.numpy().tolist()) or None
    if axes is None and node.attrs.get("noop_with_empty_axes"):
        return x
    top = node.builder.normalize(R.max(x, axes, keepdims=True))
    shift = node.builder.normalize(R.where(R.isfinite(top), top, node.number(0)))
    result = R.add(R.log(R.sum(R.exp(R.subtract(x, shift)), axes, keepdims=True)), shift)
    return result if node.attrs.get("keepdims", 1) else R.squeeze(result, axes)


def _mean_variance_norm(node: Node) -> Expr:
    x, axes = node.inputs[0], list(node.attrs.get("axes", (0, 2, 3)))
    spread = R.add(R.std(x, axes, keepdims=True), node.number(node.attrs.get("epsilon", 1e-9)))
    return R.divide(R.subtract(x, R.mean(x, axes, keepdims=True)), spread)


def _top_k(node: Node) -> Expr | None:
    """TVM's sort lacks most types, and says so only when it runs."""
    dtype = dtype_of(node.inputs[0])
    if dtype == "uint64":
        raise NotImplementedError("uint64 is not supported")
    x, axis = node.inputs[0], range(node.inputs[0].ty.ndim)[node.attrs.get("axis", -1)]
    (k,) = [as_index(node.attrs["k"])] if node.opset < 10 else node.lengths(1) or []
    require(node.builder, k, shape_of(x)[axis], node.title)
    if dtype not in ("float32", "float64", "int32", "int64"):
        x = R.astype(x, "float32" if is_float(dtype) else "int64")
    # To TVM a k of 0 means all.
    found = node.builder.emit(
        R.topk(x, k.value or 0, axis, "both", bool(node.attrs.get("largest", 1)), "int64")
    )
    values, positions = (node.builder.emit(found[n]) for n in range(2))
    if not k.value:
        values, positions = (views.take_range(each, axis, ZERO, k) for each in (values, positions))
    return relax.Tuple([R.astype(values, dtype), positions])


def _unique(node: Node) -> None:
    if node.output_count > 2 and "axis" not in node.attrs and node.inputs[0].ty.ndim != 1:
        raise NotImplementedError("a third output without an axis is not supported")


CORRECTIONS: dict[str, Converter] = {
    "InstanceNormalization": _with_channel_vectors,
    "GroupNormalization": _group_norm,
    "RMSNormalization": _rms_norm,
    "PRelu": _prelu,
    "Shrink": _shrink,
    "Clip": _clip,
    "Hardmax": _hardmax,
    "ReduceL1": _of_no_axes(R.abs),
    "ReduceL2": _of_no_axes(R.abs),
    "ReduceLogSum": _of_no_axes(R.log),
    "ReduceSumSquare": _of_no_axes(R.square),
    "ReduceMean": _mean,
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
    "IsInf": _is_inf,
    "Sign": _sign,
    "ThresholdedRelu": _thresholded_relu,
    "Mod": _mod,
    "TopK": _top_k,
    "Unique": _unique,
    "ReduceLogSumExp": _log_sum_exp,
    "MeanVarianceNormalization": _mean_variance_norm,
}
