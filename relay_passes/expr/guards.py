"""Simplify under a guard, such as that of a padded or concatenated read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ZERO, Axis, Index, greatest, least, unflatten
from relay_passes.expr.scalar import TRUE, Apply, Load, NotNegative, Scalar, guarded, load
from relay_passes.expr.term import Term, substitute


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
    """The substitutions to axes that run only where `guard` holds, and back from those.

    What a guard bounds may be a sum of axes, such as a window's position and its tap. The last gives way.
    """
    narrow: dict[Any, Index] = {}
    back, used = {}, set[Term]()
    for axis in reversed(list(axes)) if guard is not TRUE else ():
        slacks = [
            each * unit.value
            for each in _slacks(guard)
            if (unit := each.stride(axis)) and unit.value in (1, -1)
        ]
        place = next(map(_moving_part, slacks), ZERO)
        if place is not ZERO and used.isdisjoint(place.varies_with) and (bounds := _range_of(place, guard)):
            inside = Axis(axis.name + "g", bounds[1] - bounds[0])
            narrow[axis], back[inside] = inside.index + bounds[0] - (place - axis.index), place - bounds[0]
            used |= place.varies_with
    return narrow, back


def _moving_part(index: Index) -> Index:
    return Index(tuple(term for term in index.terms if any(atom.varies_with for atom in term[0])))


def _range_of(place: Index, guard: Scalar) -> tuple[Index, Index] | None:
    """Where `place` starts and ends under the guard, if that says anything new."""
    low, high = place.extreme(False), place.extreme(True)
    if (
        low is None
        or high is None
        or not all(isinstance(atom, Axis) or not atom.varies_with for atom in place.children)
    ):
        return None
    start, end = low, high + 1
    for slack in _slacks(guard):
        if not (rest := slack - place).varies_with:
            start = greatest(start, -rest)
        elif not (rest := slack + place).varies_with:
            end = least(end, rest + 1)
    return (start, end) if (end - start).interval[1] > 0 and end - start is not high + 1 - low else None


def _slacks(guard: Scalar) -> Iterator[Index]:
    """Indices that are not negative wherever the guard holds."""
    if isinstance(guard, NotNegative):
        yield guard.index
    elif isinstance(guard, Apply) and guard.op == "and":
        for operand in guard.operands:
            yield from _slacks(operand)
