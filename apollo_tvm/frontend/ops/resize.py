"""Resizing, one axis at a time, as gathers by tables. The importers supply the coordinates."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops.late_array import LateArray, as_tensor, counting, number
from apollo_tvm.frontend.sizes.lengths import shape_of
from relay_passes.expr.index import Index, product
from relay_passes.expr.parse import dtype_of


@dataclass(frozen=True)
class Filter:
    reach: int
    weight: Callable[[np.ndarray], np.ndarray]
    """Of a sample at a distance below `reach`."""


LINEAR = Filter(1, lambda d: 1 - d)


def cubic(a: float) -> Filter:
    return Filter(
        2, lambda d: np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    )


def pick(builder: relax.BlockBuilder, x: Expr, axis: int, positions: Any) -> Expr:
    """`x` at whole positions, which are clamped to the axis."""
    length = shape_of(x)[axis]
    positions = np.minimum(np.maximum(positions, 0), number(builder, length - 1))
    if isinstance(positions, np.ndarray) and length.value:
        times = len(positions) // length.value
        if times and np.array_equal(positions, np.arange(length.value).repeat(times)):  # needs no table
            return x if times == 1 else builder.emit(R.repeat(x, times, axis))
    return builder.emit(R.take(x, as_tensor(builder, positions, "int64"), axis))


def along(builder: relax.BlockBuilder, values: Any, x: Expr, axis: int, dtype: str) -> Expr:
    """A table, ready to be broadcast against `x`."""
    return R.expand_dims(as_tensor(builder, values, dtype), list(range(1, x.ty.ndim - axis)))


def interpolate(
    builder: relax.BlockBuilder,
    x: Expr,
    axis: int,
    positions: Any,
    kernel: Filter,
    *,
    stretch: float = 1,
    exclude_outside: bool = False,
) -> Expr:
    """`x` between its samples. A `stretch` above 1 widens the filter, against aliasing."""
    reach = math.ceil(kernel.reach * stretch)
    taps, weights = [np.floor(positions) + step for step in range(1 - reach, reach + 1)], []
    for tap in taps:
        length = number(builder, shape_of(x)[axis]) if exclude_outside else None
        weights.append(_weight(kernel, tap, np.abs(tap - positions) / stretch, length))
    total = functools.reduce(operator.add, weights)
    terms = [
        R.multiply(pick(builder, x, axis, tap), along(builder, weight / total, x, axis, dtype_of(x)))
        for tap, weight in zip(taps, weights, strict=True)
        if not isinstance(weight, np.ndarray) or weight.any() or not weight.size
    ]
    return builder.emit(functools.reduce(R.add, terms))


def _weight(kernel: Filter, tap: Any, distance: Any, length: Any) -> Any:
    """With a `length`, taps outside the axis have none."""
    counts = distance < kernel.reach
    return np.where(
        counts if length is None else counts & (tap >= 0) & (tap < length), kernel.weight(distance), 0
    )


def smooth(
    builder: relax.BlockBuilder,
    x: Expr,
    axis: int,
    positions: Any,
    kernel: Filter,
    stretch: LateArray,
    reach: Index,
    exclude_outside: bool,
) -> Expr:
    """As `interpolate`, where the filter's width is known only at run time. Its taps are an axis."""
    centres = LateArray(builder, builder.emit(R.expand_dims(as_tensor(builder, positions, "float32"), 1)))
    taps = np.floor(centres) + (counting(builder, 2 * reach) + 1 - number(builder, reach))
    length = number(builder, shape_of(x)[axis]) if exclude_outside else None
    table = as_tensor(builder, _weight(kernel, taps, np.abs(taps - centres) / stretch, length), dtype_of(x))
    weights = R.expand_dims(
        R.divide(table, R.sum(table, [1], keepdims=True)), list(range(2, x.ty.ndim - axis + 1))
    )
    return builder.emit(R.sum(R.multiply(pick(builder, x, axis, taps), weights), [axis + 1]))


def in_quickest_order(old: Sequence[Index], new: Mapping[int, Index]) -> list[int]:
    """The axes of `new`. The last takes gathers, which are best done while the rows are few."""
    grows = product(new.values()).hint >= product(old[axis] for axis in new).hint
    return sorted(new, reverse=grows)
