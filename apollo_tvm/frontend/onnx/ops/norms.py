"""Normalisations."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, widened
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import stretched
from apollo_tvm.frontend.sizes.lengths import (
    shape_of,
)
from relay_passes import compounds
from relay_passes.expr.index import ZERO
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _layer_norm(node: Node) -> Expr:
    """It covers every axis from `axis` on, whatever the scale's rank, and returns its statistics."""
    x, scale, bias = node.inputs[0], node.inputs[1], node.optional(2)
    dtype, rank = dtype_of(x), x.ty.ndim
    wide, axes = value_type(dtype), list(range(node.attrs.get("axis", -1) % rank, rank))
    emit, epsilon = node.builder.normalize, relax.const(node.attrs.get("epsilon", 1e-5), wide)
    y, mean, inverse = compounds.standardized(
        emit(R.astype(x, wide)), lambda y: R.mean(y, axes, True), epsilon, emit
    )
    y = R.multiply(y, R.astype(stretched(node.builder, scale, shape_of(x)), wide))
    y = y if bias is None else R.add(y, R.astype(stretched(node.builder, bias, shape_of(x)), wide))
    return relax.Tuple([R.astype(y, dtype), R.astype(mean, "float32"), R.astype(inverse, "float32")])


def _rms_norm(node: Node) -> Expr:
    x, dtype = node.inputs[0], dtype_of(node.inputs[1])
    wide, axes = value_type(dtype_of(x)), list(range(x.ty.ndim))[node.attrs.get("axis", -1) :]
    scale, x = stretched(node.builder, node.inputs[1], shape_of(x)), node.builder.normalize(R.astype(x, wide))
    epsilon = relax.const(node.attrs.get("epsilon", 1e-5), wide)
    inverse = compounds.inverse_rms(x, lambda y: R.mean(y, axes, True), epsilon)
    return R.astype(R.multiply(R.multiply(x, inverse), R.astype(scale, wide)), dtype)


def _with_channel_vectors(node: Node) -> None:
    if node.shapes_known and node.inputs[0].ty.ndim > 1:
        batch, _, *image = shape_of(node.inputs[0])
        channels = shape_of(node.inputs[1])
        node.inputs[:] = [
            node.shaped(n, channels if n else [batch, *channels, *image]) for n in range(len(node.inputs))
        ]


def _batch_norm(node: Node) -> None:
    """ONNX's momentum weighs the old statistics, and Relax's the new."""
    if node.opset < 14 and node.output_count > 1:
        raise NotImplementedError("its training outputs, from before opset 14, are not supported")
    node.attrs["momentum"] = 1 - node.attrs.get("momentum", 0.9)
    _with_channel_vectors(node)


def _group_norm(node: Node) -> Expr | None:
    """Any `stash_type` is served, since the variance is taken around the mean."""
    if node.opset < 21 or not node.shapes_known:
        return None
    _with_channel_vectors(node)
    axes = list(range(2, node.inputs[0].ty.ndim))
    return R.nn.group_norm(*node.inputs, node.attrs["num_groups"], 1, axes, node.attrs.get("epsilon", 1e-5))


def _instance_norm(node: Node) -> Expr:
    _with_channel_vectors(node)
    axes = list(range(2, node.inputs[0].ty.ndim))
    return R.nn.instance_norm(*node.inputs, 1, axes, node.attrs.get("epsilon", 1e-5))


def _mean_variance_norm(node: Node) -> Expr:
    x, axes = node.inputs[0], list(node.attrs.get("axes", (0, 2, 3)))
    spread = R.add(R.std(x, axes, keepdims=True), node.number(node.attrs.get("epsilon", 1e-9)))
    return R.divide(R.subtract(x, R.mean(x, axes, keepdims=True)), spread)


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


NORMS: dict[str, Converter] = {
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LpNormalization": widened(_lp_normalization),
    "LRN": widened(_lrn),
}
