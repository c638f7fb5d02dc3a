"""Legalize the losses and backward operators of `relax.transform.Gradient` as fusible primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax, te, tirx, topi


def _nll_weights(classes: Any, targets: Any, weights: Any, ignored: int, dtype: str) -> te.Tensor:
    """Each target's weight. TVM's own would look up an ignored target, which is usually -100."""

    def weight(*at: Any) -> Any:
        target = targets(*at).astype("int64")
        return tirx.if_then_else(target != ignored, table(target), tirx.const(0, dtype))

    table = te.compute([classes], lambda _: tirx.const(1, dtype), "ones") if weights is None else weights
    return te.compute(targets.shape, weight, "weights")


def _total(x: te.Tensor) -> te.Tensor:
    return topi.sum(x) if x.ndim else x


def _nll_loss(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    ignored, reduction = int(call.attrs.ignore_index), call.attrs.reduction

    def nll_loss(scores: Any, targets: Any, weights: Any = None) -> te.Tensor:
        dtype = str(scores.dtype)
        weights = _nll_weights(scores.shape[min(scores.ndim - 1, 1)], targets, weights, ignored, dtype)

        def loss(*at: Any) -> Any:
            target = targets(*at).astype("int64")
            weighted = -scores(*at[:1], target, *at[1:]) * weights(*at)
            return tirx.if_then_else(target != ignored, weighted, tirx.const(0, dtype))

        losses = te.compute(targets.shape, loss, "losses")
        if reduction == "mean":
            return topi.divide(_total(losses), _total(weights))
        return _total(losses) if reduction == "sum" else losses

    return builder.call_te(nll_loss, *call.args)


def _nll_loss_backward(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    ignored, reduction = int(call.attrs.ignore_index), call.attrs.reduction

    def nll_loss_backward(gradient: Any, scores: Any, targets: Any, weights: Any = None) -> te.Tensor:
        dtype, axis = str(scores.dtype), min(scores.ndim - 1, 1)
        weights = _nll_weights(scores.shape[axis], targets, weights, ignored, dtype)
        if reduction == "mean":
            gradient = topi.divide(gradient, _total(weights))

        def element(*at: Any) -> Any:
            sample = (*at[:axis], *at[axis + 1 :])
            target = targets(*sample).astype("int64")
            value = -weights(*sample) * (gradient(*sample) if gradient.ndim else gradient())
            return tirx.Select(tirx.all(at[axis] == target, target != ignored), value, tirx.const(0, dtype))

        return te.compute(scores.shape, element, "gradient")

    return builder.call_te(nll_loss_backward, *call.args)


@dataclass(frozen=True)
class _Slide:
    """How a pool's window moves along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, window: Any, low: Any, high: Any) -> Any:
        """How many of a window's taps lie from `low` up to `high`."""
        start = window * self.stride - self.before
        first, end = ((edge - start + self.dilation - 1) // self.dilation for edge in (low, high))
        return tirx.max(tirx.min(end, self.taps) - tirx.max(first, 0), 1)


def _slides(attrs: Any) -> list[_Slide]:
    lists = attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding[:2], attrs.padding[2:]
    letters = [letter for letter in str(attrs.layout) if letter.isalpha()]
    return [_Slide(letters.index(name), *(int(each[n]) for each in lists)) for n, name in enumerate("HW")]


def _moved(at: Sequence[Any], slides: Sequence[_Slide], positions: Sequence[Any]) -> list[Any]:
    changed = {slide.axis: position for slide, position in zip(slides, positions, strict=True)}
    return [changed.get(axis, position) for axis, position in enumerate(at)]


def _inside(tensor: te.Tensor, at: Sequence[Any], slides: Sequence[_Slide]) -> Any:
    return tirx.all(*(tirx.all(at[s.axis] >= 0, at[s.axis] < tensor.shape[s.axis]) for s in slides))


def _tap_number(slides: Sequence[_Slide], offsets: Sequence[Any]) -> Any:
    return (offsets[0] * slides[1].span + offsets[1]).astype("int64")


def _from_windows(
    x: te.Tensor, gradient: te.Tensor, slides: Sequence[_Slide], share: Callable[[list[Any], Any], Any]
) -> te.Tensor:
    """For each element of `x`, the sum of `share(window, tap)` over the windows that read it."""

    def element(*at: Any) -> Any:
        steps = [te.reduce_axis((0, -(-s.span // s.stride)), "step") for s in slides]
        padded = [(s, at[s.axis] + s.before, step) for s, step in zip(slides, steps, strict=True)]
        window = _moved(at, slides, [position // s.stride - step for s, position, step in padded])
        offsets = [position % s.stride + step * s.stride for s, position, step in padded]
        taps = (tirx.all(n < s.span, n % s.dilation == 0) for s, n in zip(slides, offsets, strict=True))
        reads = tirx.all(_inside(gradient, window, slides), *taps)
        value = share(window, _tap_number(slides, offsets))
        return te.sum(tirx.if_then_else(reads, value, tirx.const(0, x.dtype)), steps)

    return te.compute(x.shape, element, "gradient")


def _max_pool_backward(gradient: te.Tensor, x: te.Tensor, slides: Sequence[_Slide], attrs: Any) -> te.Tensor:
    """A window's gradient goes to the first of its greatest elements, or to its first NaN."""

    def taps(window: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
        axes = [te.reduce_axis((0, s.taps), "tap") for s in slides]
        offsets = [tap * s.dilation for s, tap in zip(slides, axes, strict=True)]
        positions = [window[s.axis] * s.stride - s.before + n for s, n in zip(slides, offsets, strict=True)]
        return axes, _moved(window, slides, positions), _tap_number(slides, offsets)

    def greatest(*window: Any) -> Any:
        axes, at, _ = taps(window)
        return te.max(tirx.if_then_else(_inside(x, at, slides), x(*at), tirx.const(-math.inf, x.dtype)), axes)

    def first(*window: Any) -> Any:
        (axes, at, number), none = taps(window), tirx.max_value("int64")
        wins = tirx.any(x(*at) == top(*window), tirx.isnan(x(*at).astype("float32")))
        return te.min(tirx.if_then_else(_inside(x, at, slides), tirx.Select(wins, number, none), none), axes)

    def share(window: list[Any], tap: Any) -> Any:
        return tirx.Select(winner(*window) == tap, gradient(*window), tirx.const(0, x.dtype))

    top = te.compute(gradient.shape, greatest, "greatest")
    winner = te.compute(gradient.shape, first, "winner")
    return _from_windows(x, gradient, slides, share)


def _avg_pool_backward(gradient: te.Tensor, x: te.Tensor, slides: Sequence[_Slide], attrs: Any) -> te.Tensor:
    def share(window: list[Any], _: Any) -> Any:
        pads = int(attrs.count_include_pad)
        rows, columns = (
            s.count(window[s.axis], -s.before * pads, x.shape[s.axis] + s.after * pads) for s in slides
        )
        return gradient(*window) / (rows * columns).astype(x.dtype)

    return _from_windows(x, gradient, slides, share)


def _pool_backward(compute: Callable[..., Any], builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    attrs, layout = call.attrs, str(call.attrs.layout)
    if "h" in layout or "w" in layout or attrs.out_layout != layout:
        return call.op.get_attr("FLegalize")(builder, call)
    name = call.op.name.rpartition(".")[2]
    return builder.call_te(lambda *x: compute(*x, _slides(attrs), attrs), *call.args, primfunc_name_hint=name)


LEGALIZERS = {
    "relax.nn.nll_loss": _nll_loss,
    "relax.grad.nll_loss_backward": _nll_loss_backward,
    "relax.grad.max_pool2d_backward": functools.partial(_pool_backward, _max_pool_backward),
    "relax.grad.avg_pool2d_backward": functools.partial(_pool_backward, _avg_pool_backward),
}
