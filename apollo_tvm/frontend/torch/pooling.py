"""What training needs of pooling. Each input sums over the few windows that hold it, so nothing scatters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops.windows import Windows, flat_position, is_inside, over_windows, tap_axes
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, per_axis
from relay_passes.expr.index import Index, as_index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float


def _windows(
    rank: int, pooled: Expr, sizes: Any, strides: Any, padding: Any, dilation: Any = (1,)
) -> list[Windows]:
    options = [per_axis(each, rank) for each in (sizes, strides or sizes, dilation, padding)]
    if any(isinstance(number, Index) for option in options for number in option):
        raise NotImplementedError("it needs the window's size")
    axes = zip(*options, shape_of(pooled)[-rank:], strict=True)
    return [
        Windows(taps, stride, step, as_index(pad), as_index(pad), count)
        for taps, stride, step, pad, count in axes
    ]


def positions_of_maxima(c: Call, x: Expr, maxima: Expr, rank: int, *options: Any) -> Expr:
    """As in torch: the first maximum of each window, but its last NaN, counted through the whole image."""
    windows, area = _windows(rank, maxima, *options[:4]), product(shape_of(x)[-rank:]).value
    dtype = "int32" if area is not None and area < 2**31 - 1 else "int64"

    def least_key(inside: Any, at: Any, taps: Any, i: Any, data: te.Tensor, best: te.Tensor) -> Any:
        flat, never = flat_position(at[-rank:], data.shape[-rank:]).astype(dtype), tirx.max_value(dtype)
        key = tirx.Select(data(*at) == best(*i), flat, never)
        if is_float(dtype_of(x)):
            key = tirx.Select(tirx.isnan(data(*at)), -1 - flat, key)
        return te.min(tirx.if_then_else(inside, key, never), axis=taps)

    keys = over_windows(c.builder, c.emit(c.operand(x)), windows, least_key, c.emit(c.operand(maxima)))
    return R.maximum(keys, R.subtract(c.cast(-1, dtype), keys))


def _spread(c: Call, windows: Sequence[Windows], share: Callable[..., Any], *tensors: Expr) -> Expr:
    """Sums `share(lengths, position, window, *elements)` over the windows that may hold each position."""
    rank = len(windows)

    def compute(shape: Any, *pooled: te.Tensor) -> te.Tensor:
        taps, zero = tap_axes([w.overlap for w in windows]), tirx.const(0, dtype_of(tensors[0]))
        overlap = any(w.overlap > 1 for w in windows)

        def element(*i: Any) -> Any:
            at = i[-rank:]
            held = [
                (p + w.before.hint) // w.stride - (k if overlap else 0)
                for w, p, k in zip(windows, at, taps, strict=True)
            ]
            counts, part = share(shape[-rank:], at, held, *(each(*i[:-rank], *held) for each in pooled))
            term = tirx.if_then_else(
                is_inside(held, pooled[0].shape[-rank:]), tirx.Select(counts, part, zero), zero
            )
            return te.sum(term, axis=taps) if overlap else term

        return te.compute(shape, element, "spread")

    return c.builder.call_te(compute, shape_expr(c.shape), *tensors, primfunc_name_hint="spread")


def _max_backward(rank: int, c: Call, grad: Expr, x: Expr, *options: Any) -> Expr:
    def share(lengths: Any, at: Any, held: Any, gradient: Any, position: Any) -> tuple[Any, Any]:
        return position == flat_position(at, lengths), gradient

    return _spread(c, _windows(rank, grad, *options[:4]), share, c.operand(grad), options[-1])


def _average_backward(rank: int, c: Call, grad: Expr, x: Expr, *options: Any) -> Expr:
    windows, (_, counts_padding, divisor) = _windows(rank, grad, *options[:3]), options[3:]

    def share(lengths: Any, at: Any, held: Any, gradient: Any) -> tuple[Any, Any]:
        count, holds = tirx.const(divisor or 1, "int64"), []
        for w, length, position, number in zip(windows, lengths, at, held, strict=True):
            start, margin = number * w.stride - w.before.hint, w.before.hint if counts_padding else 0
            holds.append(position < start + w.taps)
            if not divisor:
                count *= tirx.min(start + w.taps, length + margin) - tirx.max(start, -margin)
        return tirx.all(*holds), gradient / count.astype(dtype_of(gradient))

    return _spread(c, windows, share, c.operand(grad))


def _adaptive_backward(rank: int, c: Call, grad: Expr, x: Expr) -> Expr:
    grad = c.operand(grad)
    for axis in range(len(c.shape))[-rank:]:
        old, new = c.shape[axis].value, shape_of(grad)[axis].value
        if old is None or new is None:
            raise NotImplementedError("it needs the image's size")
        grad = c.emit(c.builder.call_te(_spread_adaptive, grad, axis, old, new, primfunc_name_hint="spread"))
    return grad


def _spread_adaptive(grad: te.Tensor, axis: int, old: int, new: int) -> te.Tensor:
    (tap,), zero = tap_axes([-(-new // old) + 1]), tirx.const(0, grad.dtype)

    def element(*i: Any) -> Any:
        if old % new == 0:
            return grad(*i[:axis], i[axis] // (old // new), *i[axis + 1 :]) / (old // new)
        number = i[axis] * new // old + tap  # from the first window that ends after this position
        start, end = number * old // new, ((number + 1) * old + new - 1) // new
        part = grad(*i[:axis], tirx.min(number, new - 1), *i[axis + 1 :]) / (end - start).astype(grad.dtype)
        return te.sum(tirx.Select(start <= i[axis], part, zero), axis=tap)

    shape = [tirx.const(old, "int64") if n == axis else length for n, length in enumerate(grad.shape)]
    return te.compute(shape, element, "spread")


POOLING_GRADIENTS: dict[str, Converter] = {
    name.format(rank): functools.partial(converter, rank)
    for name, converter in {
        "max_pool{}d_with_indices_backward": _max_backward,
        "avg_pool{}d_backward": _average_backward,
        "_adaptive_avg_pool{}d_backward": _adaptive_backward,
    }.items()
    for rank in (2, 3)
}
