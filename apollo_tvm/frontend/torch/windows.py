"""Pooling."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, per_axis
from apollo_tvm.frontend.torch.pooling import POOLING_GRADIENTS, positions_of_maxima
from relay_passes.compounds import adaptive_average
from relay_passes.expr.index import ZERO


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


def _adaptive_average(c: Call, x: Expr, size: Sequence[Any]) -> Expr:
    if not all(isinstance(count, int) for count in size):
        raise NotImplementedError("it needs a fixed size for its result")
    counts = dict(zip(range(x.ty.ndim)[-len(size) :], size, strict=True))
    return adaptive_average(c.builder, c.operand(x), counts, c.emit)


WINDOWS: dict[str, Converter] = {
    **{f"{kind}_pool{n}d": functools.partial(_pool, kind, n) for kind in ("max", "avg") for n in (1, 2, 3)},
    **{f"max_pool{n}d_with_indices": functools.partial(_max_pool_with_positions, n) for n in (2, 3)},
    **POOLING_GRADIENTS,
    **{f"_adaptive_avg_pool{n}d": _adaptive_average for n in (2, 3)},
    # torch's own decomposition of these adds an `as_strided` for a channels-last image.
    **{f"adaptive_avg_pool{n}d": _adaptive_average for n in (1, 2, 3)},
}
