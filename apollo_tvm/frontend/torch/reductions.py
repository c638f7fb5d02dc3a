"""Reductions, normalisations and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, axis_of
from relay_passes import compounds
from relay_passes.expr.index import product
from relay_passes.expr.parse import dtype_of

Dims = Sequence[int] | int | None


def _axes(x: Expr, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims
    return [axis_of(x, dim) for dim in listed] if listed and x.ty.ndim else list(range(x.ty.ndim))


def _reduce(operator: Callable[..., Expr]) -> Converter:
    def convert(c: Call, x: Expr, dims: Dims = None, keep: bool = False, dtype: Any = None) -> Expr:
        return operator(c.operand(x), _axes(x, dims), keep) if x.ty.ndim else x

    return convert


def _whole(operator: Callable[..., Expr]) -> Converter:
    return lambda c, x, *_: _reduce(operator)(c, x)


def _any(c: Call, x: Expr, dims: Dims = None, keep: bool = False) -> Expr:
    flags = c.cast(x, "bool")
    if dims == [] or not x.ty.ndim:  # here, and only here, an empty list reduces nothing
        return flags
    return R.max(flags, _axes(x, dims), keep)


def _position(operator: Callable[..., Expr]) -> Converter:
    def convert(c: Call, x: Expr, dim: int | None, keep: bool) -> Expr:
        if dim is None or not x.ty.ndim:
            x, dim = c.emit(R.reshape(x, shape_expr([product(shape_of(x))]))), 0
        require(c.builder, 1, shape_of(x)[dim], "the reduced axis")
        return R.reshape(operator(x, dim), shape_expr(c.shape))

    return convert


def _with_position(extreme: Callable[..., Expr], position: Callable[..., Expr]) -> Converter:
    return lambda c, *arguments: [_reduce(extreme)(c, *arguments), _position(position)(c, *arguments)]


def _variance_and_mean(c: Call, x: Expr, dims: Dims, correction: float | None, keep: bool) -> list[Expr]:
    x, axes = c.operand(x), _axes(x, dims)
    mean = c.emit(R.mean(x, axes, True))
    centred = c.emit(R.subtract(x, mean))
    count = product(shape_of(x)[axis] for axis in axes)
    freedom = R.subtract(
        c.operand(count if count.value is None else count.value),
        c.operand(1 if correction is None else correction),
    )
    variance = R.divide(R.sum(R.multiply(centred, centred), axes, keep), R.maximum(freedom, c.operand(0)))
    return [variance, mean if keep else R.squeeze(mean, axes)]


def softmax_or_zeros(c: Call, scores: Expr, axis: int = -1) -> Expr:
    lowest = c.operand(float(np.finfo(dtype_of(scores := c.emit(scores))).min))
    return compounds.softmax_or_zeros(scores, lowest, c.operand, c.emit, axis)


def _along_rows(operator: Converter) -> Converter:
    def convert(c: Call, x: Expr, dim: int, *_: Any) -> Expr:
        rows = c.operand(x if x.ty.ndim else R.expand_dims(x, 0))
        result = operator(c, rows, axis_of(x, dim))
        return result if x.ty.ndim else R.squeeze(result)

    return convert


def _vector_norm(c: Call, x: Expr, order: float, dims: Dims, keep: bool, dtype: Any) -> Expr:
    x, axes = c.operand(x), _axes(x, dims)
    if math.isinf(order):
        return (R.max if order > 0 else R.min)(R.abs(x), axes, keep)
    if order == 0:
        return R.sum(c.operand(R.not_equal(x, c.operand(0))), axes, keep)
    total = R.sum(R.power(R.abs(x), c.operand(order)), axes, keep)
    return R.sqrt(total) if order == 2 else R.power(total, c.operand(1 / order))


def _standardize(c: Call, x: Expr, axes: Sequence[int], epsilon: float) -> list[Expr]:
    return compounds.standardized(c.operand(x), lambda y: R.mean(y, axes, True), c.operand(epsilon), c.emit)


def _affine(c: Call, x: Expr, weight: Expr | None, bias: Expr | None, trailing: int = 0) -> Expr:
    for operator, operand in ((R.multiply, weight), (R.add, bias)):
        if operand is not None:
            x = operator(x, R.reshape(c.operand(operand), shape_expr(shape_of(operand) + [1] * trailing)))
    return x


def _layer_norm(c: Call, x: Expr, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> list[Expr]:
    normal, *statistics = _standardize(c, x, _axes(x, None)[-len(shape) :], epsilon)
    return [_affine(c, normal, weight, bias), *statistics]


def _group_norm(c: Call, x: Expr, weight: Any, bias: Any, *rest: Any) -> list[Expr]:
    batch, channels, area, groups, epsilon = rest
    grouped = R.reshape(x, shape_expr([batch, groups, channels // groups, area]))
    normal, *statistics = _standardize(c, grouped, [2, 3], epsilon)
    result = _affine(c, R.reshape(normal, shape_expr(c.shape)), weight, bias, x.ty.ndim - 2)
    return [result, *(R.squeeze(each, [2, 3]) for each in statistics)]


def _batch_norm(c: Call, x: Expr, weight: Any, bias: Any, mean: Expr, variance: Expr, *rest: float) -> Any:
    """With running statistics. The saved ones, which torch also returns, are empty on a CPU."""
    mean, variance = c.operand(mean), c.operand(variance)
    weight = R.ones_like(mean) if weight is None else c.operand(weight)
    bias = R.zeros_like(mean) if bias is None else c.operand(bias)
    normal = R.nn.batch_norm(c.operand(x), weight, bias, mean, variance, 1, rest[-1], training=False)
    return [c.emit(normal)[0], mean, R.rsqrt(R.add(variance, c.operand(rest[-1])))]


def _batch_norm_of_input(c: Call, x: Expr, weight: Any, bias: Any, *rest: float) -> list[Expr]:
    """Instance norm arrives as this."""
    axes = [0, *range(2, x.ty.ndim)]
    normal, *statistics = _standardize(c, x, axes, rest[-1])
    return [_affine(c, normal, weight, bias, x.ty.ndim - 2), *(R.squeeze(each, axes) for each in statistics)]


def _cumsum(c: Call, x: Expr, dim: int, dtype: Any) -> Expr:
    return views.running_sum(c.builder, c.operand(x), axis_of(x, dim)) if x.ty.ndim else x


REDUCTIONS: dict[str, Converter] = {
    "sum.dim_IntList": _reduce(R.sum),
    "mean.dim": _reduce(R.mean),
    "prod.dim_int": _reduce(R.prod),
    "amax": _reduce(R.max),
    "amin": _reduce(R.min),
    **{name: _whole(getattr(R, name)) for name in ("mean", "prod", "max", "min")},
    **dict.fromkeys(("any", "any.dim", "any.dims"), _any),
    "argmax": _position(R.argmax),
    "argmin": _position(R.argmin),
    "max.dim": _with_position(R.max, R.argmax),
    "min.dim": _with_position(R.min, R.argmin),
    "var.correction": lambda c, *arguments: _variance_and_mean(c, *arguments)[0],
    "var_mean.correction": _variance_and_mean,
    "linalg_vector_norm": _vector_norm,
    "_softmax": _along_rows(lambda c, x, axis: R.nn.softmax(x, axis)),
    "_safe_softmax": _along_rows(softmax_or_zeros),
    "_log_softmax": _along_rows(lambda c, x, axis: R.nn.log_softmax(x, axis)),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats": _batch_norm_of_input,
    "cumsum": _cumsum,
}
