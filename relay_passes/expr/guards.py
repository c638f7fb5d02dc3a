"""Simplify under a guard, such as that of a padded or concatenated read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ZERO, Axis, Index, greatest, least, unflatten
from relay_passes.expr.scalar import TRUE, Apply, Load, NotNegative, Scalar, guarded, load
from relay_passes.expr.term import substitute


def within_guard(read: Load, position: Axis, compose: Callable[[Scalar], Scalar]) -> Scalar:
    """What `compose` makes of a read, while each axis runs only as far as the read's guard lets it.

    A padded image is read at `x - 1`. That then lies inside its row, so divisions by the row cancel.
    """
    parts, (offset, guard) = split_axes([position], [read.offset, read.guard])
    axes = parts[position]
    narrow, back = narrowed(axes, guard)  # type: ignore[arg-type]
    value = compose(load(read.buffer, substitute([offset], narrow)[0]))  # type: ignore[arg-type]
    pieces, values = split_axes([*back, *(axis for axis in axes if axis not in narrow)], [value])
    for substitution in (_coordinates(pieces), back, _coordinates(parts)):
        values = substitute(values, substitution)
    return guarded(values[0], read.guard)


def _coordinates(parts: Mapping[Axis, Sequence[Axis]]) -> dict[Any, Index]:
    """Each part of a split axis, in terms of that axis."""
    return {
        part: coordinate
        for axis, own in parts.items()
        for part, coordinate in zip(own, unflatten(axis.index, [each.extent for each in own]), strict=True)
    }


def narrowed(axes: Iterable[Axis], guard: Scalar) -> tuple[dict[Any, Index], dict[Any, Index]]:
    """The substitutions to axes that run only where `guard` holds, and back from those."""
    narrow, back = {}, {}
    for axis in axes if guard is not TRUE else ():
        start, end = _range_of(axis, guard)
        if end - start is not axis.extent:
            inside = Axis(axis.name + "g", end - start)
            narrow[axis], back[inside] = inside.index + start, axis.index - start
    return narrow, back


def _range_of(axis: Axis, guard: Scalar) -> tuple[Index, Index]:
    start, end = ZERO, axis.extent
    for slack in _slacks(guard):
        if slack.varies_with == {axis} and (stride := slack.stride(axis)) and stride.value in (1, -1):
            rest = slack - stride * axis.index
            start, end = (greatest(start, -rest), end) if stride.value > 0 else (start, least(end, rest + 1))
    return (start, end) if (end - start).interval[1] > 0 else (ZERO, axis.extent)


def _slacks(guard: Scalar) -> Iterator[Index]:
    """Indices that are not negative wherever the guard holds."""
    if isinstance(guard, NotNegative):
        yield guard.index
    elif isinstance(guard, Apply) and guard.op == "and":
        for operand in guard.operands:
            yield from _slacks(operand)
