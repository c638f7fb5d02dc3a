"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.windows import Windows, flat_position, over_windows
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type


def windows_of(node: Node, kernel: Sequence[int]) -> list[Windows]:
    attrs, rank, found = node.attrs, len(kernel), []
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    auto_pad = attrs.get("auto_pad", b"NOTSET")
    pads = list(map(as_index, attrs.get("pads", [0] * 2 * rank) if auto_pad == b"NOTSET" else [0] * 2 * rank))
    for axis, length in enumerate(shape_of(node.inputs[0])[2:]):
        stride, span = strides[axis], (kernel[axis] - 1) * dilations[axis] + 1
        before, after = pads[axis], pads[rank + axis]
        count = (length + before + after - span) // stride + 1
        if auto_pad.startswith(b"SAME"):
            count = length.ceildiv(stride)
            total = (count - 1) * stride + span - length
            total = total if span >= stride else greatest(total, 0)
            before = (total + (auto_pad == b"SAME_LOWER")) // 2
            after = total - before
        elif attrs.get("ceil_mode"):  # a last window is dropped if it would start in the padding
            count = (length + before + least(after - span + stride, 0)).ceildiv(stride)
        found.append(Windows(kernel[axis], stride, dilations[axis], before, after, count))
    return found


def _sums(node: Node, x: Expr, windows: Sequence[Windows]) -> Expr:
    def fold(inside: Any, at: Any, taps: Any, _: Any, data: te.Tensor) -> Any:
        return te.sum(tirx.if_then_else(inside, data(*at), tirx.const(0, data.dtype)), axis=taps)

    return over_windows(node.builder, node.builder.normalize(x), windows, fold)


def _suits_tvm(node: Node, windows: Sequence[Windows]) -> bool:
    """Its pools, which need fixed pads, are what the layout and the tuning logs know."""
    pads = [w.before.value for w in windows] + [w.after.value for w in windows]
    if node.attrs.get("auto_pad", b"").startswith(b"SAME") and None not in pads:
        node.attrs.update(auto_pad=b"NOTSET", pads=tuple(pads), ceil_mode=0)
    is_larger = any(map(Windows.may_be_vast, windows, shape_of(node.inputs[0])[2:]))
    return (
        None not in pads
        and not is_larger
        and not (node.attrs.get("ceil_mode") and node.static_shape(2) is None)
    )


def _average_pool(node: Node) -> Expr | None:
    x, windows = node.inputs[0], windows_of(node, node.attrs["kernel_shape"])
    if _suits_tvm(node, windows):
        return None
    wide, counts = value_type(dtype_of(x)), []
    for axis, (w, length) in enumerate(zip(windows, shape_of(x)[2:], strict=True)):
        low, high = (-w.before, length + w.after) if node.attrs.get("count_include_pad") else (ZERO, length)

        def count(shape: Any, bounds: Any, w: Windows = w) -> te.Tensor:
            def element(i: Any, *_: Any) -> Any:
                start = i * w.stride - bounds[0]
                first, end = (
                    tirx.min(tirx.max(-((start - at) // w.dilation), 0), w.taps)
                    for at in (bounds[1], bounds[2])
                )
                return (end - first).astype("int32")

            return te.compute(shape, lambda *i: element(*i), "count")

        shape = [w.count, *[ONE] * (len(windows) - 1 - axis)]
        counts.append(node.builder.emit_te(count, shape_expr(shape), shape_expr([w.before, low, high])))
    divisor = R.astype(math.prod(counts[1:], start=counts[0]), wide)
    return R.astype(R.divide(_sums(node, R.astype(x, wide), windows), divisor), dtype_of(x))


def mean_of_whole_windows(node: Node) -> Expr:
    kernel = node.attrs["kernel_shape"]
    return R.divide(_sums(node, node.inputs[0], windows_of(node, kernel)), node.number(math.prod(kernel)))


def _lp_pool(node: Node) -> Expr:
    dtype, order = dtype_of(node.inputs[0]), node.attrs.get("p", 2)
    wide = value_type(dtype)
    powers = R.power(R.abs(R.astype(node.inputs[0], wide)), relax.const(order, wide))
    total = _sums(node, powers, windows_of(node, node.attrs["kernel_shape"]))
    return R.astype(R.sqrt(total) if order == 2 else R.power(total, relax.const(1 / order, wide)), dtype)


def _max_pool(node: Node) -> Expr | None:
    x, windows = node.inputs[0], windows_of(node, node.attrs["kernel_shape"])
    dtype = dtype_of(x)

    def fold(inside: Any, at: Any, taps: Any, _: Any, data: te.Tensor) -> Any:
        lowest = tirx.const(-math.inf, dtype) if is_float(dtype) else tirx.min_value(dtype)
        return te.max(tirx.if_then_else(inside, data(*at), lowest), axis=taps)

    if not _suits_tvm(node, windows):
        maxima = over_windows(node.builder, x, windows, fold)
    elif node.output_count < 2:
        return None
    else:
        maxima = node.builder.emit(node.importer.convert("MaxPool", x, **node.attrs))
    return maxima if node.output_count < 2 else relax.Tuple([maxima, _positions(node, maxima, windows)])


def _positions(node: Node, maxima: Expr, windows: Sequence[Windows]) -> Expr:
    """Each is the first in its window, counted through the whole input, that holds the maximum."""

    def first(inside: Any, at: Any, taps: Any, i: Any, data: te.Tensor, best: te.Tensor) -> Any:
        never, hit = tirx.const(2**63 - 1, "int64"), data(*at) == best(*i)
        hit = tirx.any(hit, tirx.isnan(data(*at).astype("float32"))) if is_float(dtype_of(maxima)) else hit
        return te.min(
            tirx.if_then_else(inside, tirx.Select(hit, flat_position(at, data.shape), never), never),
            axis=taps,
        )

    def columns_first(rows_first: te.Tensor, image: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            rest, offset = rows_first(*i), i[0] * rows_first.shape[1] + i[1]
            for length in reversed(image):
                rest, offset = rest // length, offset * length + rest % length
            return offset

        return te.compute(rows_first.shape, element, "reordered")

    found = over_windows(node.builder, node.inputs[0], windows, first, maxima)
    image = shape_expr(shape_of(node.inputs[0])[2:])
    return node.builder.emit_te(columns_first, found, image) if node.attrs.get("storage_order") else found


def _max_unpool(node: Node) -> Expr:
    """As in ONNX Runtime, the indices count through the result, whatever its shape."""
    x, kernel = node.inputs[0], node.attrs["kernel_shape"]
    (batch, channels, *image), rank = shape_of(x), len(kernel)
    strides, pads = node.attrs.get("strides", [1] * rank), node.attrs.get("pads", [0] * 2 * rank)
    shape: list[Index] | None = [batch, channels] + [
        (length - 1) * strides[a] + kernel[a] - pads[a] - pads[rank + a] for a, length in enumerate(image)
    ]
    shape = shape if node.optional(2) is None else node.lengths(2)
    if shape is None:
        raise NotImplementedError("its output_shape must not depend on an input's elements")
    count, total = product(shape_of(x)), product(shape)
    node.require_positions(node.inputs[1], total, False, "its indices")
    rows = views.reshape(node.builder, node.shaped(1, shape_of(x)), [count, 1])
    flat = R.scatter_nd(
        R.zeros(shape_expr([total]), dtype_of(x)), rows, views.reshape(node.builder, x, [count])
    )
    return views.reshape(node.builder, flat, shape)


POOLING: dict[str, Converter] = {
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
