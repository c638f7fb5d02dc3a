"""Convolution with a filter that is learned, and its two gradients. Channels are contiguous throughout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, topi
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import Length, shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, per_axis
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type
from relay_passes.phases import taps_of
from relay_passes.prepare.channels_last import CHANNEL_AXIS


@dataclass(frozen=True)
class _Geometry:
    """Result `o` reads the image at `o * stride + tap * dilation - padding`."""

    strides: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @staticmethod
    def of(rank: int, options: Sequence[Any], groups: Any) -> _Geometry:
        strides, padding, dilation = (per_axis(option, rank) for option in options)
        if not all(isinstance(n, int) for n in (*strides, *padding, *dilation, groups)):
            raise NotImplementedError("its strides, padding, dilation and groups must be fixed")
        return _Geometry(strides, padding, dilation, groups)

    def positions(self, results: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
        return [o * s + t * d for o, s, t, d in zip(results, self.strides, taps, self.dilation, strict=True)]


def _convolution(c: Call, x: Expr, weight: Expr, bias: Expr | None, *options: Any) -> Expr:
    rank, (transposed, extra, groups) = x.ty.ndim - 2, options[3:]
    g = _Geometry.of(rank, options[:3], groups)
    shared = {"dilation": g.dilation, "groups": groups, "out_dtype": value_type(c.dtype)}
    if not is_constant(weight):
        result = (_spread if transposed else _correlate)(c, x, weight, g, c.shape)
    elif transposed:
        convolve = getattr(R.nn, f"conv{rank}d_transpose")
        result = convolve(x, weight, g.strides, g.padding, per_axis(extra, rank), **shared)
    else:  # the passes lay a constant filter out, and may transform it
        result = getattr(R.nn, f"conv{rank}d")(x, weight, g.strides, g.padding, **shared)
    along_channels: Sequence[Any] = [c.shape[1]] + [1] * rank
    return result if bias is None else R.add(result, R.reshape(c.operand(bias), shape_expr(along_channels)))


def _backward(c: Call, gradient: Expr, x: Expr, weight: Expr, _bias_shape: Any, *options: Any) -> list[Expr]:
    transposed, _, groups, wanted = options[3:]
    g = _Geometry.of(x.ty.ndim - 2, options[:3], groups)
    image, results = (gradient, x) if transposed else (x, gradient)
    makers = (
        lambda: (_correlate if transposed else _spread)(c, gradient, weight, g, shape_of(x)),
        lambda: _filter_gradient(c, image, results, g, shape_of(weight)),
        lambda: R.sum(c.operand(gradient), [0, *range(2, x.ty.ndim)]),
    )
    if len(c.shapes) != sum(wanted):
        raise NotImplementedError("it gives gradients that were not asked for")
    return [make() for make, is_wanted in zip(makers, wanted, strict=True) if is_wanted]


def _correlate(c: Call, x: Expr, weight: Expr, g: _Geometry, shape: Sequence[Index]) -> Expr:
    """`y[n, o, k] = sum(x[n, o + t, c] * w[c, t, k])`"""
    taps, wide = _fixed(shape_of(weight)[2:]), value_type(c.dtype)
    filters, depth = _fixed(shape_of(weight)[:2])

    def convolution(image: te.Tensor, w: te.Tensor, extents: Any) -> te.Tensor:
        window, within = _axes(taps), te.reduce_axis((0, depth), "c")

        def element(*i: Any) -> Any:
            channel = i[-1] // (filters // g.groups) * depth + within if g.groups > 1 else within
            pixel = image(i[0], *g.positions(i[1:-1], window), channel)
            return te.sum(pixel.astype(wide) * w(within, *window, i[-1]).astype(wide), [*window, within])

        return te.compute(extents, element, "convolution")

    image = _padded(c, x, [(n, n) for n in g.padding])
    by_filter = c.emit(R.permute_dims(weight, [*range(1, weight.ty.ndim), 0]))
    return _channels_first(c, c.builder.emit_te(convolution, image, by_filter, shape_expr(_to_last(shape))))


def _spread(c: Call, y: Expr, weight: Expr, g: _Geometry, shape: Sequence[Index]) -> Expr:
    """The transpose of `_correlate`. Each remainder of the position by the stride has taps of its own."""
    taps, wide = _fixed(shape_of(weight)[2:]), value_type(c.dtype)
    filters, depth = _fixed(shape_of(weight)[:2])
    counts = [length.ceildiv(stride) for length, stride in zip(shape[2:], g.strides, strict=True)]
    reach = [((t - 1) * d - p) for t, d, p in zip(taps, g.dilation, g.padding, strict=True)]
    before = [max(-(-r // s), 0) for r, s in zip(reach, g.strides, strict=True)]
    ends = [n + (s - 1 + p) // s for n, s, p in zip(counts, g.strides, g.padding, strict=True)]
    image = _padded(c, y, [(b, end - n) for b, end, n in zip(before, ends, shape_of(y)[2:], strict=True)])
    by_channel = c.emit(R.permute_dims(weight, _to_last(range(weight.ty.ndim))))
    extents = shape_expr([shape[0], *counts, shape[1]])

    def phase(remainders: Sequence[int]) -> Expr:
        axes = list(zip(remainders, taps, g.strides, g.padding, g.dilation, strict=True))
        used = [taps_of(r + p, count, s, d) for r, count, s, p, d in axes]
        if not all(used):
            return c.emit(R.zeros(extents, wide))

        def convolution(image: te.Tensor, w: te.Tensor, extents: Any) -> te.Tensor:
            window, within = _axes(list(map(len, used))), te.reduce_axis((0, filters // g.groups), "k")

            def element(*i: Any) -> Any:
                at, tap = [], []
                for (r, _, s, p, d), own, q, j, b in zip(axes, used, i[1:-1], window, before, strict=True):
                    step = s // math.gcd(s, d)
                    tap.append(own[0] - j * step)
                    at.append(q + j * (step * d // s) + (r + p - own[0] * d) // s + b)
                k, channel = within, i[-1]
                if g.groups > 1:
                    k, channel = channel // depth * (filters // g.groups) + within, channel % depth
                return te.sum(
                    image(i[0], *at, k).astype(wide) * w(k, *tap, channel).astype(wide), [*window, within]
                )

            return te.compute(extents, element, "convolution")

        return c.builder.emit_te(convolution, image, by_channel, extents)

    phases = list(map(phase, itertools.product(*map(range, g.strides))))
    for axis, stride in reversed(list(enumerate(g.strides, 1))):
        runs = (phases[at : at + stride] for at in range(0, len(phases), stride))
        phases = [_interleaved(c, run, axis, shape[axis + 1]) for run in runs]
    return _channels_first(c, phases[0])


def _interleaved(c: Call, parts: Sequence[Expr], axis: int, length: Index) -> Expr:
    if len(parts) == 1:
        return parts[0]
    shape = shape_of(parts[0])
    shape[axis] *= len(parts)
    whole = c.emit(
        R.reshape(R.concat([R.expand_dims(part, axis + 1) for part in parts], axis + 1), shape_expr(shape))
    )
    return whole if shape[axis] is length else c.emit(views.take_range(whole, axis, length * 0, length))


def _filter_gradient(c: Call, x: Expr, gradient: Expr, g: _Geometry, shape: Sequence[Index]) -> Expr:
    """`w[k, t, c] = sum(gradient[n, o, k] * x[n, o + t, c])`"""
    (filters, depth), wide = _fixed(shape[:2]), value_type(c.dtype)

    def convolution(image: te.Tensor, y: te.Tensor, extents: Any) -> te.Tensor:
        points = _axes(y.shape[:-1])

        def element(*i: Any) -> Any:
            channel = i[0] // (filters // g.groups) * depth + i[-1] if g.groups > 1 else i[-1]
            pixel = image(points[0], *g.positions(points[1:], i[1:-1]), channel)
            return te.sum(y(*points, i[0]).astype(wide) * pixel.astype(wide), points)

        return te.compute(extents, element, "convolution")

    image, y = _padded(c, x, [(n, n) for n in g.padding]), _padded(c, gradient, [(0, 0)] * len(g.padding))
    result = c.builder.emit_te(convolution, image, y, shape_expr(_to_last(shape)))
    return R.permute_dims(result, [0, len(shape) - 1, *range(1, len(shape) - 1)])


def _padded(c: Call, x: Expr, widths: Sequence[tuple[Length, Length]]) -> Expr:
    image = c.emit(R.permute_dims(x, _to_last(range(x.ty.ndim))))
    return c.emit(views.pad(c.builder, image, [(0, 0), *widths, (0, 0)], "constant", c.cast(0, dtype_of(x))))


def _channels_first(c: Call, x: Expr) -> Expr:
    """A view, which tells the passes to go on with the channels last."""
    order = [0, x.ty.ndim - 1, *range(1, x.ty.ndim - 1)]
    return c.builder.call_te(topi.transpose, x, order, primfunc_attrs={CHANNEL_AXIS: 1})


def _to_last(items: Sequence[Any]) -> list[Any]:
    return [items[0], *items[2:], items[1]]


def _axes(extents: Sequence[Any]) -> list[Any]:
    return [te.reduce_axis((0, extent), f"t{n}") for n, extent in enumerate(extents)]


def _fixed(lengths: Sequence[Index]) -> list[int]:
    if any(length.value is None for length in lengths):
        raise NotImplementedError("the filter's shape must be fixed")
    return [length.hint for length in lengths]


CONVOLUTIONS: dict[str, Converter] = {"convolution": _convolution, "convolution_backward": _backward}
