"""What training needs of pooling. Each input sums over the few windows that hold it, so nothing scatters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, per_axis
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overlap(self) -> int:
        """How many windows can hold one position."""
        return -(-self.span // self.stride)

    def start(self, number: Any) -> Any:
        return number * self.stride - self.padding

    def last_begun(self, position: Any) -> Any:
        return (position + self.padding) // self.stride


def _windows(rank: int, sizes: Any, strides: Any, padding: Any, dilation: Any = (1,)) -> list[Window]:
    options = [per_axis(each, rank) for each in (sizes, strides or sizes, padding, dilation)]
    if any(isinstance(number, Index) for option in options for number in option):
        raise NotImplementedError("it needs the window's size")
    return [Window(*each) for each in zip(*options, strict=True)]


def _flat(at: Sequence[Any], lengths: Sequence[Any]) -> Any:
    return functools.reduce(lambda flat, pair: flat * pair[1] + pair[0], zip(at, lengths, strict=True), 0)


def _inside(at: Sequence[Any], lengths: Sequence[Any]) -> Any:
    return tirx.all(*(tirx.all(i >= 0, i < length) for i, length in zip(at, lengths, strict=True)))


def _taps(counts: Sequence[int]) -> list[Any]:
    return [te.reduce_axis((0, tirx.const(count, "int64")), f"k{n}") for n, count in enumerate(counts)]


def positions_of_maxima(c: Call, x: Expr, maxima: Expr, rank: int, *options: Any) -> Expr:
    """As in torch: the first maximum of each window, but its last NaN, counted through the whole image."""
    windows, area = _windows(rank, *options[:4]), product(shape_of(x)[-rank:]).value
    dtype = "int32" if area is not None and area < 2**31 - 1 else "int64"

    def compute(data: te.Tensor, best: te.Tensor) -> te.Tensor:
        taps, lengths, never = _taps([w.size for w in windows]), data.shape[-rank:], tirx.max_value(dtype)

        def element(*i: Any) -> Any:
            at = [w.start(o) + k * w.dilation for w, o, k in zip(windows, i[-rank:], taps, strict=True)]
            value, flat = data(*i[:-rank], *at), _flat(at, lengths).astype(dtype)
            key = tirx.Select(value == best(*i), flat, never)
            if is_float(dtype_of(x)):
                key = tirx.Select(tirx.isnan(value), -1 - flat, key)
            return te.min(tirx.if_then_else(_inside(at, lengths), key, never), axis=taps)

        return te.compute(best.shape, element, "position")

    keys = c.emit(c.builder.call_te(compute, c.operand(x), c.operand(maxima), primfunc_name_hint="position"))
    return R.maximum(keys, R.subtract(c.cast(-1, dtype), keys))


def _spread(c: Call, windows: Sequence[Window], share: Callable[..., Any], *tensors: Expr) -> Expr:
    """Sums `share(lengths, position, window, *elements)` over the windows that may hold each position."""
    rank = len(windows)

    def compute(shape: Any, *pooled: te.Tensor) -> te.Tensor:
        taps, zero = _taps([w.overlap for w in windows]), tirx.const(0, dtype_of(tensors[0]))
        overlap = any(w.overlap > 1 for w in windows)

        def element(*i: Any) -> Any:
            at = i[-rank:]
            held = [
                w.last_begun(p) - (k if overlap else 0) for w, p, k in zip(windows, at, taps, strict=True)
            ]
            counts, part = share(shape[-rank:], at, held, *(each(*i[:-rank], *held) for each in pooled))
            term = tirx.if_then_else(
                _inside(held, pooled[0].shape[-rank:]), tirx.Select(counts, part, zero), zero
            )
            return te.sum(term, axis=taps) if overlap else term

        return te.compute(shape, element, "spread")

    return c.builder.call_te(compute, shape_expr(c.shape), *tensors, primfunc_name_hint="spread")


def _max_backward(rank: int, c: Call, grad: Expr, x: Expr, *options: Any) -> Expr:
    def share(lengths: Any, at: Any, held: Any, gradient: Any, position: Any) -> tuple[Any, Any]:
        return position == _flat(at, lengths), gradient

    return _spread(c, _windows(rank, *options[:4]), share, c.operand(grad), options[-1])


def _average_backward(rank: int, c: Call, grad: Expr, x: Expr, *options: Any) -> Expr:
    windows, (_, counts_padding, divisor) = _windows(rank, *options[:3]), options[3:]

    def share(lengths: Any, at: Any, held: Any, gradient: Any) -> tuple[Any, Any]:
        count, holds = tirx.const(divisor or 1, "int64"), []
        for w, length, position, number in zip(windows, lengths, at, held, strict=True):
            start, margin = w.start(number), w.padding if counts_padding else 0
            holds.append(position < start + w.size)
            if not divisor:
                count *= tirx.min(start + w.size, length + margin) - tirx.max(start, -margin)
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
    (tap,), zero = _taps([-(-new // old) + 1]), tirx.const(0, grad.dtype)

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
