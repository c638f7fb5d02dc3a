"""Operators that reduce, scan or sort along axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.late_lengths import UNIT_LENGTH, ZERO_LENGTH, checked_axis, chosen_axes
from apollo_tvm.frontend.onnx.node import Converter, Node, first_of, widened
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.updates import position
from apollo_tvm.frontend.sizes.lengths import (
    Computed,
    require,
    shape_of,
)
from relay_passes import compounds
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, as_index, greatest, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type


def _over_late_axes(name: str) -> Converter:
    """Each axis is split into a kept and a reduced part, of which one has length 1."""

    def convert(node: Node) -> Expr | None:
        if not node.is_late(1):
            return None
        x, rank, keeps = node.inputs[0], node.inputs[0].ty.ndim, node.attrs.get("keepdims", 1)

        def rule(own: list[Any], axes: list[Any]) -> Computed:
            axes, valid = chosen_axes(rank, axes)
            reduced = [tirx.any(*(axis == n for axis in axes)) for n in range(rank)]
            kept = [tirx.Select(gone, UNIT_LENGTH, length) for gone, length in zip(reduced, own, strict=True)]
            parts = [
                tirx.Select(gone, length, UNIT_LENGTH) for gone, length in zip(reduced, own, strict=True)
            ]
            places = [
                n - sum(((axis < n).astype("int64") for axis in axes), ZERO_LENGTH) for n in range(rank)
            ]
            left = [
                sum(
                    (
                        tirx.Select(tirx.all(~reduced[n], places[n] == to), own[n], ZERO_LENGTH)
                        for n in range(rank)
                    ),
                    ZERO_LENGTH,
                )
                for to in range(0 if keeps else rank - len(axes))
            ]
            return [*itertools.chain(*zip(kept, parts, strict=True)), *left], valid

        lengths = node.computed_lengths(rule, "distinct axes of its input", node.inputs[1])
        split = views.reshape(node.builder, x, lengths[: 2 * rank])
        odd = relax.const(list(range(1, 2 * rank, 2)), "int64")
        result = node.importer.convert(name, split, odd, keepdims=0)
        return result if keeps else views.reshape(node.builder, result, lengths[2 * rank :])

    return convert


def _of_no_axes(function: Callable[[Expr], Expr]) -> Converter:
    """A reduction that reduces nothing still does the rest of its work."""

    def convert(node: Node) -> Expr | None:
        listed = node.attrs.get("axes") or (node.optional(1) is not None and node.lengths(1) != [])
        return function(node.inputs[0]) if node.attrs.get("noop_with_empty_axes") and not listed else None

    return convert


def _mean(node: Node) -> Expr | None:
    """The mean of nothing is 0, as in ONNX Runtime.

    Over an open axis, TVM's mean of integers would have the type of their count.
    """
    x, dtype = node.inputs[0], dtype_of(node.inputs[0])
    if not is_float(dtype) and dtype != "int64":
        wide = R.astype(x, "int64")
        return R.astype(node.importer.convert("ReduceMean", wide, *node.inputs[1:], **node.attrs), dtype)
    given = (
        node.lengths(1) if node.optional(1) is not None else list(map(as_index, node.attrs.get("axes", ())))
    )
    if given is None or not node.shapes_known or (not given and node.attrs.get("noop_with_empty_axes")):
        return None
    axes = [axis.hint for axis in given] or list(range(x.ty.ndim))
    if (count := product(shape_of(x)[axis] for axis in axes)).value:
        return None
    wide = value_type(dtype)
    total = R.sum(R.astype(x, wide), axes, bool(node.attrs.get("keepdims", 1)))
    return R.astype(R.divide(total, R.astype(position(node.builder, greatest(count, 1)), wide)), dtype)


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


def _hardmax(node: Node) -> Expr:
    x, shape = node.inputs[0], shape_of(node.inputs[0])
    axis = range(len(shape))[node.attrs.get("axis", -1 if node.opset >= 13 else 1)]
    if node.opset < 13:
        x = views.reshape(node.builder, x, [*shape[:axis], product(shape[axis:])])
    positions = views.arange(node.builder, 0, 1, shape_of(x)[axis])
    positions = R.expand_dims(positions, [n for n in range(x.ty.ndim) if n != axis])
    hot = R.astype(R.equal(positions, R.argmax(x, axis, keepdims=True)), dtype_of(x))
    return views.reshape(node.builder, hot, shape)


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
        rest = compounds.log1p(
            emit(R.exp(R.subtract(R.minimum(x, earlier), high))), number, node.builder.normalize
        )
        x = emit(R.where(R.equal(R.abs(high), number(math.inf)), high, R.add(high, rest)))
    return x


def _top_k(node: Node) -> Expr | None:
    """TVM's sort lacks most types, and says so only when it runs."""
    dtype = dtype_of(node.inputs[0])
    if dtype == "uint64":
        raise NotImplementedError("uint64 is not supported")
    x, axis = node.inputs[0], range(node.inputs[0].ty.ndim)[node.attrs.get("axis", -1)]
    if node.is_late(1):
        needs = f"a k from 0 to {shape_of(x)[axis]}"
        (k,) = node.computed_lengths(lambda shape, k: (k, [k[0] <= shape[axis]]), needs, node.inputs[1])
    else:
        (k,) = (
            [as_index(node.attrs["k"])] if node.opset < 10 else map(node.derived.named, node.lengths(1) or [])
        )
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


_OVER_KNOWN_AXES: dict[str, Converter] = {
    "ReduceL1": _of_no_axes(R.abs),
    "ReduceL2": _of_no_axes(R.abs),
    "ReduceLogSum": _of_no_axes(R.log),
    "ReduceSumSquare": _of_no_axes(R.square),
    "ReduceMean": _mean,
    "ReduceLogSumExp": _log_sum_exp,
}
REDUCTIONS: dict[str, Converter] = {
    **{name: _over_late_axes(name) for name in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")},
    **{name: first_of(_over_late_axes(name), own) for name, own in _OVER_KNOWN_AXES.items()},
    "Hardmax": _hardmax,
    "CumSum": _cumulative(views.running_sum, 0),
    "CumProd": _cumulative(_running_product, 1),
    "LogCumSumExp": widened(_log_cum_sum_exp),
    "TopK": _top_k,
    "Unique": _unique,
}
