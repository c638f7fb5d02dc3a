"""Operators whose edge cases TVM's importer gets silently wrong: mended, or else refused."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx_folding import broadcast_shape
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.onnx_shaping import expand_by_sizes
from relay_passes.bindings import is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float


def _pool(node: Node) -> None:
    attrs, kernel = node.attrs, node.attrs["kernel_shape"]
    strides, dilations = (attrs.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    if attrs.get("ceil_mode") and attrs.get("count_include_pad") and max(dilations) > 1:
        raise NotImplementedError("ceil_mode with count_include_pad and dilations is not supported")
    if attrs.get("auto_pad", b"").startswith(b"SAME"):
        lengths = node.static_shape(2)
        if lengths is None:
            raise NotImplementedError("auto_pad needs the image's size")
        spans = zip(lengths, kernel, strides, dilations, strict=True)
        totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in spans]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        attrs["pads"] = (*more, *less) if attrs.pop("auto_pad") == b"SAME_LOWER" else (*less, *more)


def _batch_norm(node: Node) -> None:
    """ONNX's momentum weighs the old statistics, and Relax's the new."""
    node.attrs["momentum"] = 1 - node.attrs.get("momentum", 0.9)


def _expand(node: Node) -> Expr | None:
    """A 1 in the wanted shape keeps the input's own length."""
    (x, wanted), shape, builder = node.inputs, node.static_shape(), node.builder
    if shape is not None and is_constant(wanted):
        return R.broadcast_to(x, broadcast_shape(shape, wanted.value.numpy().tolist()))
    if (expanded := expand_by_sizes(node)) is not None:
        return expanded
    if is_constant(wanted) or not node.shapes_known:
        return None
    count = int(wanted.ty.shape[0])
    rank = max(count, x.ty.ndim)

    def lengths(data: te.Tensor, given: te.Tensor) -> te.Tensor:
        def length(axis: Any) -> Any:
            result = tirx.if_then_else(axis >= rank - count, given[axis - (rank - count)], 1)
            for number, own in enumerate(data.shape, rank - len(data.shape)):
                result = tirx.Select(tirx.all(axis == number, result == 1), own.astype("int64"), result)
            return result

        return te.compute([rank], length, "lengths")

    def expand(data: te.Tensor, full: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            pairs = zip(i[rank - len(data.shape) :], data.shape, strict=True)
            return data(*(tirx.Select(extent == 1, at * 0, at) for at, extent in pairs))

        return te.compute(full, element, "expand")

    sizes = [tirx.Var(f"expanded{n}", "int64") for n in range(rank)]
    builder.match_cast(
        builder.emit(R.tensor_to_shape(builder.emit_te(lengths, x, wanted))), relax.ShapeType(sizes)
    )
    return builder.call_te(expand, x, relax.ShapeExpr(sizes))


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


def _dynamic_quantize(node: Node) -> Expr:
    """An input of zeros has scale 1."""
    x, zero, emit = node.inputs[0], node.number(0), node.builder.normalize
    low = emit(R.minimum(R.min(x), zero))
    span = emit(R.subtract(R.maximum(R.max(x), zero), low))
    scale = emit(R.where(R.equal(span, zero), node.number(1), R.divide(span, node.number(255))))
    origin = emit(R.round(R.clip(R.negative(R.divide(low, scale)), 0, 255)))
    levels = R.clip(R.add(R.round(R.divide(x, scale)), origin), 0, 255)
    return relax.Tuple([R.astype(levels, "uint8"), scale, R.astype(origin, "uint8")])


def _top_k(node: Node) -> Expr | None:
    """TVM's sort lacks most types, and says so only when it runs."""
    dtype = dtype_of(node.inputs[0])
    if dtype == "uint64":
        raise NotImplementedError("uint64 is not supported")
    if dtype in ("float32", "float64", "int32", "int64"):
        return None
    wide = R.astype(node.inputs[0], "float32" if is_float(dtype) else "int64")
    found = node.builder.emit(node.importer.convert("TopK", wide, *node.inputs[1:], **node.attrs))
    return relax.Tuple([R.astype(found[0], dtype), node.builder.emit(found[1])])


def _refuse(what: str, applies: Callable[[Node], bool]) -> Callable[[Node], None]:
    def check(node: Node) -> None:
        if applies(node):
            raise NotImplementedError(f"{what} is not supported")

    return check


CORRECTIONS: dict[str, Converter] = {
    "AveragePool": _pool,
    "MaxPool": _pool,
    "LpPool": _pool,
    "BatchNormalization": _batch_norm,
    "Expand": _expand,
    "Dropout": _dropout,
    "IsInf": _is_inf,
    "Sign": _sign,
    "ThresholdedRelu": _thresholded_relu,
    "Mod": _mod,
    "TopK": _top_k,
    "ReduceLogSumExp": _log_sum_exp,
    "MeanVarianceNormalization": _mean_variance_norm,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "ConvTranspose": _refuse("output_shape", lambda node: "output_shape" in node.attrs),
    "SpaceToDepth": _refuse("mode CRD", lambda node: node.attrs.get("mode") == b"CRD"),
    "AffineGrid": _refuse("a size that is no constant", lambda node: not is_constant(node.inputs[1])),
    "RoiAlign": _refuse("mode max", lambda node: node.attrs.get("mode") == b"max"),
    "Unique": _refuse(
        "a third output without an axis",
        lambda node: node.output_count > 2 and "axis" not in node.attrs and node.inputs[0].ty.ndim != 1,
    ),
    **dict.fromkeys(
        "Add And Div Equal Greater Less Mul Or Sub Xor".split(),
        _refuse("broadcasting along an axis, from before opset 7,", lambda node: "axis" in node.attrs),
    ),
    "NonMaxSuppression": _refuse("the operator", lambda node: True),
}
