"""Keep views affine by splitting axes, and tell how a view covers its buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from relay_passes.expr.index import ONE, ZERO, Axis, Index, Quotient, as_index, total
from relay_passes.expr.term import T, Term, find, substitute


def split_axis(axis: Axis, inner_extent: Index) -> tuple[Axis, Axis] | None:
    """Outer and inner part of `axis`, if `inner_extent` is a proper factor of its extent."""
    outer_extent = axis.extent.exact_quotient(inner_extent)
    if outer_extent is None or ONE in (outer_extent, inner_extent):
        return None
    return Axis(axis.name + "o", outer_extent), Axis(axis.name + "i", inner_extent)


def split_axes(axes: Sequence[Axis], roots: Sequence[T]) -> tuple[dict[Axis, list[Axis]], list[T]]:
    """Split axes until no more divisions vanish, and drop those of extent 1.

    `i` over 768 in `x[i // 64] + y[i % 64]` becomes `io` over 12 and `ii` over 64 in
    `x[io] + y[ii]`. Returns each axis' parts, outermost first, and the rewritten roots.
    """
    parts = {axis: [axis] if axis.extent is not ONE else [] for axis in axes}
    roots = substitute(roots, {axis: ZERO for axis in axes if axis.extent is ONE})
    while found := _next_split({part for group in parts.values() for part in group}, roots):
        axis, outer, inner = found
        roots = substitute(roots, {axis: outer.index * inner.extent + inner.index})
        for group in parts.values():
            if axis in group:
                at = group.index(axis)
                group[at : at + 1] = outer, inner
    return parts, list(roots)


def _next_split(axes: set[Axis], roots: Sequence[Term]) -> tuple[Axis, Axis, Axis] | None:
    for quotient in find(roots, Quotient):
        for axis in quotient.numerator.children:
            stride = quotient.numerator.stride(axis) if axis in axes else None
            if not isinstance(axis, Axis) or stride is None or stride.varies_with:
                continue
            period = quotient.denominator.exact_quotient(stride if stride.hint > 0 else -stride)
            if period is not None and period.value and axis.extent.value:
                period = as_index(math.gcd(period.value, axis.extent.value))
            if period is not None and (halves := split_axis(axis, period)):
                return axis, *halves
    return None


def digits(offset: Index, axes: Sequence[Axis], size: Index) -> list[Axis] | None:
    """The axes, fastest first, by which `offset` counts through a whole buffer; else None."""
    strides = {axis: offset.stride(axis) for axis in axes if axis in offset.varies_with}
    by_stride = {stride: axis for axis, stride in strides.items()}
    order: list[Axis] = []
    covered, rebuilt = ONE, ZERO
    while len(order) < len(strides) and covered in by_stride:
        order.append(by_stride.pop(covered))
        rebuilt += order[-1].index * covered
        covered *= order[-1].extent
    return order if rebuilt is offset and covered is size else None


@lru_cache(maxsize=1 << 12)
def inverse(offset: Index, axes: tuple[Axis, ...], size: Index) -> tuple[Axis, Index] | None:
    """For a view that reads each element once: an axis over the buffer, and `axes[0]` there."""
    parts, (offset,) = split_axes(axes, [offset])
    pieces = [part for group in parts.values() for part in group]
    order = digits(offset, pieces, size)
    if order is None or len(order) != len(pieces):
        return None
    element = Axis("element", size)
    values, stride = {}, ONE
    for axis in order:
        values[axis] = element.index // stride
        if axis is not order[-1]:
            values[axis] %= axis.extent
        stride *= axis.extent
    steps, weight = [], ONE
    for part in reversed(parts[axes[0]]):
        steps.append(values[part] * weight)
        weight *= part.extent
    return element, total(steps)
