"""Let each operation compute only the region of its result that something reads.

Before: `h = x @ w; y = h[:, 0]`. After: `h = x[:, 0] @ w; y = h`.

The regions are found backwards from the results. A view that leads back to no reduction is left as it is,
since the partition composes it into its reader anyway.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from relay_passes.classify import Kind, kind_of, relation
from relay_passes.expr.index import ONE, Axis, Index, Least, flatten, greatest, least, product
from relay_passes.expr.parse import PUT
from relay_passes.expr.scalar import TRUE, Apply, Buffer, Load, Lookup, NotNegative, load
from relay_passes.expr.term import Term, find, rewrite, substitute
from relay_passes.needed.nests import (
    Nest,
    axes_in,
    coordinates,
    in_order,
    nest_of,
    new_tensor,
    operation_of,
    place_in,
    plain_axis,
)
from relay_passes.operations import Operation, Tensors

LARGEST_SHARE = 0.75  # of a tensor, for which a smaller one is worth making
LARGEST_PICKED_SHARE = 1 / 32  # of a product whose rows each pick their own columns, and so share no loads


@dataclass(frozen=True)
class _Part:
    """The positions along one dimension that are read: `at`, for each point of `axes`.

    A gather's may also depend on the axes of earlier dimensions.
    """

    axes: tuple[Axis, ...]
    at: Index

    @property
    def span(self) -> tuple[Index, Index] | None:
        """Its first position and the one past its last, if it is one run."""
        start = self.at - place_in(self.axes)
        return None if start.varies_with else (start, start + product(axis.extent for axis in self.axes))


@dataclass(frozen=True)
class _Read:
    """What one load needs along one dimension, and which of its reader's axes stand for the part's."""

    part: _Part
    axes: tuple[Axis, ...]
    coordinate: Index

    def point_in(self, part: _Part) -> list[Index]:
        if (span := part.span) is None:
            return [axis.index for axis in self.axes]
        return [self.coordinate - span[0]][: len(part.axes)]


def narrowed_to_demand(
    operations: Sequence[Operation], live: Collection[Buffer], tensors: Tensors
) -> tuple[Sequence[Operation], list[str]]:
    """The operations with smaller results where those serve, and a sentence for each such region."""
    nests, regions, reads = _walk_backwards(operations, live, tensors)
    smaller: dict[Buffer, Buffer] = {}
    rewritten, notes = list[Operation](), dict[Buffer, str]()
    for operation in operations:
        old = result = operation.result
        if smaller.keys().isdisjoint(operation.inputs) and not (old in regions and operation.primitive.folds):
            rewritten.append(operation)
            continue

        def in_region(term: Term) -> Term:
            if not isinstance(term, Load) or term.buffer not in smaller:
                return term
            pairs = zip(reads[old][term], regions[term.buffer], strict=True)  # noqa: B023
            point = [at for read, part in pairs for at in read.point_in(part)]
            return load(
                smaller[term.buffer], flatten(point, tensors.shape_of(smaller[term.buffer])), term.guard
            )

        nest = nests[old]
        if old in regions:
            shape = [axis.extent for part in regions[old] for axis in part.axes]
            result = smaller[old] = tensors.buffer(new_tensor(operation.name, old.dtype, shape))
        else:
            notes |= {
                each: _note(each, smaller[each], tensors) for each in operation.inputs if each in smaller
            }
        nest = replace(nest, value=rewrite([nest.value], in_region)[0])
        rewritten.append(operation_of(nest, result, operation.operator, tensors))
    return (in_order({each.result: each for each in rewritten}, live) if smaller else operations), list(
        notes.values()
    )


def _note(whole: Buffer, part: Buffer, tensors: Tensors) -> str:
    name = tensors.tensor(whole).name
    return f"only {part.size} of the {whole.size} elements of {name} are computed, with what leads to them"


def _walk_backwards(
    operations: Sequence[Operation], live: Collection[Buffer], tensors: Tensors
) -> tuple[dict[Buffer, Nest], dict[Buffer, list[_Part]], dict[Buffer, dict[Load, list[_Read]]]]:
    """By each result: its nest over its region, that region, and what each of the nest's loads needs."""
    whole = _needed_whole(operations, live)
    nests, regions, reads = {}, {}, defaultdict[Buffer, dict[Load, list[_Read]]](dict)
    wanted: dict[Buffer, list[list[_Read]]] = {each.result: [] for each in operations}
    for operation in reversed(operations):
        result, primitive = operation.result, operation.primitive
        region = None if result in whole else _union(wanted[result], tensors.shape_of(result))
        if region and primitive.folds and _picks_too_many(region, operation):
            region = None
        if region is None and not primitive.folds:
            whole |= {x.buffer for x in primitive.loads if relation(x, primitive.position) is not Kind.VIEW}
        if region is None and all(each in whole or each not in wanted for each in operation.inputs):
            continue
        nest = nest_of(operation, tensors)
        if region is not None:
            regions[result] = region
            offset = flatten([part.at for part in region], tensors.shape_of(result))
            nest = Nest(
                tuple(axis for part in region for axis in part.axes), nest.reduced, primitive.at(offset)
            )
        loads = [each for each in nest.loads if each.buffer in wanted and each.buffer not in whole]
        found = (coordinates(each, tensors.shape_of(each.buffer), nest.axes) for each in loads)
        nest = nests[result] = nest.split_for([at for point in found for at in point])
        for each in (each for each in nest.loads if each.buffer in wanted and each.buffer not in whole):
            reads[result][each] = _image(each, tensors.shape_of(each.buffer), nest.axes)
            wanted[each.buffer].append(reads[result][each])
    return nests, regions, reads


def _picks_too_many(region: Sequence[_Part], operation: Operation) -> bool:
    if all(set(axes_in(part.at)) <= set(part.axes) for part in region):
        return False
    count = product(axis.extent for part in region for axis in part.axes)
    is_product = kind_of(operation.primitive) in (Kind.MATMUL, Kind.CONV)
    return is_product and count.hint > LARGEST_PICKED_SHARE * operation.result.size.hint


def _needed_whole(operations: Sequence[Operation], live: Collection[Buffer]) -> set[Buffer]:
    """Results, indices, empty tensors, and all that an update or a sum's second try touches."""
    whole = set(live)
    for operation in operations:
        value = operation.primitive.value
        whole.update(find(find([value], Lookup), Buffer))
        if (
            operation.primitive.consulted
            or (isinstance(value, Apply) and value.op == PUT)
            or operation.result.size.value == 0
        ):
            whole.update([operation.result, *operation.inputs])
    return whole


def _run(dimension: int, start: Index, end: Index) -> _Part:
    axes = (Axis(f"q{dimension}", end - start),) if end - start is not ONE else ()
    return _Part(axes, start + place_in(axes))


def _image(read: Load, shape: Sequence[Index], axes: Sequence[Axis]) -> list[_Read]:
    found, names = [], dict[Any, Index]()
    for dimension, (at, extent) in enumerate(zip(coordinates(read, shape, axes), shape, strict=True)):
        parts = [_run(dimension, extent * 0, extent)]
        is_gather = bool(find([at], Lookup))
        own = tuple(axis for axis in axes if axis in at.varies_with and not (is_gather and axis in names))
        if not is_gather and (span := _span(at, extent)):
            parts.append(_run(dimension, *span))
        new = tuple(Axis(f"q{dimension}_{n}", axis.extent) for n, axis in enumerate(own))
        # An open number of indices may well exceed the rows that they pick from.
        if _is_always_inside(read, at) and not (is_gather and any(a.extent.value is None for a in own)):
            renamed = names | {old: axis.index for old, axis in zip(own, new, strict=True)}
            listed = _Part(new, substitute([at], renamed)[0])
            parts.append(_run(dimension, *listed.span) if listed.span else listed)
        part = min(parts, key=lambda each: product(axis.extent for axis in each.axes).hint)
        if part is parts[0] and (axis := plain_axis(at)) and axis.extent is extent:
            names.setdefault(axis, part.at)
        found.append(_Read(part, own, at))
    return found


def _span(at: Index, extent: Index) -> tuple[Index, Index] | None:
    low, high = at.extreme(False), at.extreme(True)
    if low is None or high is None:
        return None
    start, end = greatest(low, 0), least(high + 1, extent)
    return (start, end) if (end - start).never_negative and not find([start, end], Least) else None


def _is_always_inside(read: Load, at: Index) -> bool:
    """Whether a coordinate is valid even where the read's guard fails, as that is about other axes."""
    if read.guard is TRUE:
        return True
    tests = find([read.guard], NotNegative)
    is_plain = not find([read.guard], Load)
    return is_plain and all(x.varies_with and x.varies_with.isdisjoint(at.varies_with) for x in tests)


def _union(readers: Sequence[Sequence[_Read]], shape: Sequence[Index]) -> list[_Part] | None:
    """A region that holds what all readers need, or None if it is not much less than the tensor."""
    region = list[_Part]()
    for dimension, extent in enumerate(shape if readers else ()):
        parts = list(dict.fromkeys(reader[dimension].part for reader in readers))
        known = {axis for part in (*region, parts[0]) for axis in part.axes}
        spans = [span for part in parts if (span := part.span)]
        if len(parts) == 1 and known.issuperset(axes_in(parts[0].at)):
            region.append(parts[0])
        elif len(spans) == len(parts) and (hull := _hull(spans)):
            region.append(_run(dimension, *hull))
        else:
            region.append(_run(dimension, extent * 0, extent))
    count = product(axis.extent for part in region for axis in part.axes)
    return region if region and 0 < count.hint <= LARGEST_SHARE * product(shape).hint else None


def _hull(spans: Sequence[tuple[Index, Index]]) -> tuple[Index, Index] | None:
    start, end = spans[0]
    for low, high in spans[1:]:
        start, end = least(start, low), greatest(end, high)
    return None if find([start, end], Least) else (start, end)
