"""The views of a user's `md_hom`: the extents that inputs allow, and the point that an output comes from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import sym, tirx

from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis, Index, Size, flatten, greatest, least, total
from relay_passes.expr.parse import Parser, Unreadable, size_expression
from relay_passes.expr.term import find, substitute

Position = tuple[Any, Index]
"""A coordinate as a TIR expression of the dimensions, and the length of the axis that it indexes."""


def read_index(coordinate: Any, axes: Mapping[tirx.Var, Axis]) -> Index:
    try:
        return Parser({d: axis.index for d, axis in axes.items()}, {}).index(coordinate)
    except Unreadable:
        raise ValueError(f"the coordinate {coordinate} is not integer arithmetic on the dimensions") from None


def infer_extents(
    dimensions: Sequence[tirx.Var], positions: Sequence[Position], given: Sequence[Index | None]
) -> list[Index]:
    """The largest that keep every view inside its tensor, as n - 2 for a stencil of three points."""
    known = {d: extent for d, extent in zip(dimensions, given, strict=True) if extent is not None}
    _require_equal_direct_axes(positions, known)
    proved: set[int] = set()
    while unknown := [d for d in dimensions if d not in known]:
        axes = {d: Axis(d.name, known.get(d, ONE + 1)) for d in dimensions}
        indices = [(read_index(coordinate, axes), limit) for coordinate, limit in positions]
        bounds = {d: _bounds(axes[d], indices, {axes[other] for other in unknown}) for d in unknown}
        if not any(bounds.values()):
            raise ValueError(f"no input axis gives the extent of {unknown[0].name}; pass extents=")
        # The shortest first: a filter's taps decide how many positions fit, and not the other way round.
        d = min((d for d in unknown if bounds[d]), key=lambda d: min(b.hint for b in bounds[d].values()))
        first, *others = bounds[d].values()
        for other in others:
            first = least(first, other)
        known[d] = first if first.value is None else greatest(first, 0)
        proved |= bounds[d].keys()
    axes = {d: Axis(d.name, known[d]) for d in dimensions}
    for n, (coordinate, limit) in enumerate(positions if ZERO not in known.values() else ()):
        index = read_index(coordinate, axes)
        if not (
            _is_inside(index, limit, coordinate, axes)
            or (n in proved and _start_is_inside(index, limit, axes))
        ):
            raise ValueError(f"the coordinate {index} may leave an axis of length {limit}")
    return [known[d] for d in dimensions]


def _require_equal_direct_axes(positions: Sequence[Position], stated: Mapping[tirx.Var, Index]) -> None:
    """Unequal ones are more often a mistake than a wish for the shorter."""
    lengths: dict[tirx.Var, Index] = {}
    for coordinate, limit in positions:
        direct = isinstance(coordinate, tirx.Var) and coordinate not in stated
        if direct and lengths.setdefault(coordinate, limit) is not limit:
            raise ValueError(
                f"{coordinate.name} indexes axes of lengths {lengths[coordinate]} and {limit}; pass extents="
            )


def _bounds(axis: Axis, indices: Sequence[tuple[Index, Index]], unknown: set[Axis]) -> dict[int, Index]:
    """On its extent, from each coordinate in which it is the only unknown and moves evenly."""
    bounds = {}
    for n, (index, limit) in enumerate(indices):
        stride = index.stride(axis)
        if stride is None or not stride.hint or stride.varies_with or index.varies_with & unknown != {axis}:
            continue
        rises = stride.hint > 0
        if (rest := (index - stride * axis.index).extreme(rises)) is not None:
            bounds[n] = (limit - 1 - rest) // stride + 1 if rises else rest // -stride + 1
    return bounds


def _is_inside(index: Index, limit: Index, coordinate: Any, axes: Mapping[tirx.Var, Axis]) -> bool:
    """TVM's prover knows clamps and remainders of open lengths, which ours does not."""
    if index.within(limit):
        return True
    analyzer, length = sym.Analyzer(), size_expression(limit)
    with ExitStack() as scopes:
        for size in find([limit, *(axis.extent for axis in axes.values())], Size):
            scopes.enter_context(analyzer.constraint_scope(size.variable >= 0))
        for dimension, axis in axes.items():
            extent = size_expression(axis.extent)
            scopes.enter_context(analyzer.constraint_scope(extent >= 1))
            analyzer.bind(dimension, tvm.ir.Range.from_min_extent(extent - extent, extent))
        return all(
            analyzer.can_prove(test, sym.ProofStrength.SYMBOLIC_BOUND)
            for test in (coordinate >= 0, coordinate < length)
        )


def _start_is_inside(index: Index, limit: Index, axes: Mapping[tirx.Var, Axis]) -> bool:
    """An inferred extent guards the end that its coordinate moves towards."""
    falls = any((index.stride(axis) or ZERO).hint < 0 for axis in axes.values())
    rises = any((index.stride(axis) or ZERO).hint > 0 for axis in axes.values())
    return (limit - 1 - index).never_negative if falls and not rises else not falls and index.never_negative


@dataclass(frozen=True)
class Source:
    """Of an output's element."""

    point: dict[Axis, Index]
    conditions: list[Index]
    """The element is written if none of these is negative."""


def invert(offset: Index, axes: Sequence[Axis], element: Index) -> Source | None:
    """The point whose flat `offset` is `element`. None unless it is proved that no two points share one."""
    parts, (offset,) = split_axes(axes, [offset])
    pieces = [piece for group in parts.values() for piece in group]
    strides = {
        piece: stride for piece in pieces if (stride := offset.stride(piece)) and not stride.varies_with
    }
    if len(strides) < len(pieces):
        return None
    mirrored = {p: p.extent - 1 - p.index for p, stride in strides.items() if stride.hint < 0}
    steps = {p: -stride if p in mirrored else stride for p, stride in strides.items()}
    order = sorted(pieces, key=lambda piece: -steps[piece].hint)
    rest = element - substitute([substitute([offset], mirrored)[0]], dict.fromkeys(pieces, ZERO))[0]
    values, conditions = {}, [rest]
    for n, piece in enumerate(order):
        span = total(steps[inner] * (inner.extent - 1) for inner in order[n + 1 :])
        if not (steps[piece] - 1 - span).never_negative:
            return None
        count, rest = rest // steps[piece], rest % steps[piece]
        values[piece] = piece.extent - 1 - count if piece in mirrored else count
        conditions.append(piece.extent - 1 - count)
    point = {
        axis: flatten([values[p] for p in group], [p.extent for p in group]) for axis, group in parts.items()
    }
    return Source(point, [each for each in (*conditions, -rest) if not each.never_negative])
