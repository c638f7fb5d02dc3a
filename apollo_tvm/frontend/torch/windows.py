"""Pooling and resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import resize, views
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, per_axis
from apollo_tvm.frontend.torch.nearest import repeats_each
from apollo_tvm.frontend.torch.pooling import POOLING_GRADIENTS, positions_of_maxima
from relay_passes.expr.index import ZERO, as_index


def _pool(
    kind: str, rank: int, c: Call, x: Expr, window: Any, strides: Any, padding: Any, *rest: Any
) -> Expr:
    window, strides, padding = (per_axis(each, rank) for each in (window, strides or window, padding))
    if kind == "max":
        options = {"dilation": per_axis(rest[0], rank), "ceil_mode": rest[1]}
    elif rest[2:] and rest[2] is not None:
        raise NotImplementedError("divisor_override is not supported")
    else:
        x, options = c.operand(x), {"ceil_mode": rest[0], "count_include_pad": rest[1] and any(padding)}
    # TVM's length for ceil_mode is no polynomial. More padding gives the same windows, and perhaps one more.
    overshoots = options["ceil_mode"] and any(length.value is None for length in shape_of(x)[-rank:])
    if overshoots:
        if options.get("count_include_pad"):
            raise NotImplementedError("it needs the image's size")
        options["ceil_mode"] = False
        padding = padding + [width + stride - 1 for width, stride in zip(padding, strides, strict=True)]
    batched = x if x.ty.ndim == rank + 2 else R.expand_dims(x, 0)
    pooled = getattr(R.nn, f"{kind}_pool{rank}d")(batched, window, strides, padding, **options)
    pooled = pooled if batched is x else R.squeeze(pooled, [0])
    for axis in range(x.ty.ndim)[-rank:] if overshoots else ():
        pooled = views.take_range(pooled, axis, ZERO, c.shape[axis])
    return pooled


def _max_pool_with_positions(rank: int, c: Call, x: Expr, *options: Any) -> list[Expr]:
    maxima = c.emit(_pool("max", rank, c, x, *options))
    return [maxima, positions_of_maxima(c, x, maxima, rank, *options)]


def _changed_axes(c: Call, x: Expr, rank: int) -> list[tuple[int, int, int]]:
    """Each of the last `rank` axes, with its length before and after."""
    found = []
    for axis in range(x.ty.ndim)[-rank:]:
        old, new = shape_of(x)[axis].value, c.shape[axis].value
        if old is None or new is None:
            raise NotImplementedError("it needs the image's size")
        found.append((axis, old, new))
    return found


def _adaptive_average(c: Call, x: Expr, size: Sequence[int]) -> Expr:
    x = c.operand(x)
    for axis, old, new in _changed_axes(c, x, len(size)):
        shape = shape_of(x)
        if old % new == 0:
            split = shape_expr([*shape[:axis], new, old // new, *shape[axis + 1 :]])
            x = c.emit(R.mean(R.reshape(x, split), [axis + 1]))
            continue
        starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        positions = starts[:, None] + np.arange((ends - starts).max())
        positions = np.where(positions < ends[:, None], positions, old)  # where a zero is added
        widths = [(0, int(n == axis)) for n in range(len(shape))]
        padded = c.emit(views.pad(c.builder, x, widths, "constant", c.operand(0)))
        windows = c.emit(
            views.gather(c.builder, padded, [relax.const(positions, "int64")], axis, wraps=False)
        )
        counts = (ends - starts).reshape([-1] + [1] * (len(shape) - 1 - axis))
        x = c.emit(R.divide(R.sum(windows, [axis + 1]), c.operand(relax.const(counts, "int64"))))
    return x


def _nearest(offset: float, c: Call, x: Expr, size: Any, factors: Sequence[float] | None) -> Expr:
    spatial = range(2, x.ty.ndim)
    times = [(c.shape[axis].exact_quotient(shape_of(x)[axis]) or as_index(0)).value for axis in spatial]
    is_whole = all(times) and (factors is None or list(factors) == times)
    if is_whole and all(
        repeats_each(n or 1, old.value, offset) for n, old in zip(times, shape_of(x)[2:], strict=True)
    ):
        return functools.reduce(lambda y, pair: R.repeat(y, *pair), zip(times, spatial, strict=True), x)
    for axis, old, new in _changed_axes(c, x, len(spatial)):
        step = np.float32(1 / factors[axis - 2] if factors else old / new)
        positions = np.floor((np.arange(new, dtype=np.float32) + np.float32(offset)) * step)
        if not offset and len(spatial) == 2 and new in (old, 2 * old):  # torch then ignores the factor
            positions = np.arange(new) * old // new
        x = resize.pick(c.builder, x, axis, positions)
    return x


def _smooth(kernel: resize.Filter, c: Call, x: Expr, size: Any, corners: bool, factors: Any) -> Expr:
    x = c.operand(x)
    for axis, old, new in _changed_axes(c, x, x.ty.ndim - 2):
        if corners:
            positions = np.arange(new) * (old - 1) / max(new - 1, 1)
        else:
            positions = (np.arange(new) + 0.5) * (1 / factors[axis - 2] if factors else old / new) - 0.5
        if old != new or kernel is not resize.LINEAR:
            x = resize.interpolate(c.builder, x, axis, positions, kernel)
    return x


WINDOWS: dict[str, Converter] = {
    **{f"{kind}_pool{n}d": functools.partial(_pool, kind, n) for kind in ("max", "avg") for n in (1, 2, 3)},
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool_with_positions, n) for n in (2, 3)},
    **POOLING_GRADIENTS,
    **{f"_adaptive_avg_pool{n}d": _adaptive_average for n in (2, 3)},
    **{f"upsample_nearest{n}d.vec": functools.partial(_nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d.vec": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    **{
        f"upsample_{name}.vec": functools.partial(_smooth, resize.LINEAR)
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d.vec": functools.partial(_smooth, resize.cubic(-0.75)),
}
