"""Bound the scores of each block from above, so that a block whose weights are all 0 can be left out.

The bound is interval arithmetic. A mask that is an index expression is bounded at the block's corners. For a
tensor, a stage of its own takes the least and the greatest of each block. NaN stands for no bound, and also
for a block that may hold NaN, since leaving that out would change the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.mdh.streaming.form import Decay, Streamed, sides_of
from relay_passes.expr.bounds import NAN, Bounds, bounds_of, poisoned
from relay_passes.expr.index import Axis, Index, as_index, flatten, least, product
from relay_passes.expr.scalar import (
    FOLDED,
    TRUE,
    Apply,
    Buffer,
    Fold,
    IndexValue,
    Load,
    NotNegative,
    Scalar,
    apply,
    cast,
    combine,
    index_value,
    load,
    not_negative,
)
from relay_passes.expr.term import Term, find, substitute, walk
from relay_passes.needed.packed import Counted

_LEAST_TILES = 4  # of rows; with fewer, a look at the keys costs about as much as it could save
_SLACK = 1.01  # for the rounding of a sum


def masks_of(stream: Streamed) -> list[Scalar]:
    """The largest parts of the score that differ among keys, and owe nothing to the product."""
    terms = walk([stream.decay.score], lambda term: FOLDED in term.varies_with and term is not stream.inner)
    return [
        t
        for t in terms
        if isinstance(t, Scalar) and stream.key in t.varies_with and FOLDED not in t.varies_with
    ]


def can_skip(stream: Streamed, sides: tuple[int, int]) -> bool:
    """Other factors of the weights would need bounds of their own, and a gathered bias is dear to read."""
    weights = [sides_of(stream.mixture)[0], *(total.operand for total in stream.totals)]
    many = stream.row.extent.interval[1] >= _LEAST_TILES * sides[0]
    masks = masks_of(stream)
    reads = (each.offset for each in find(masks, Load))
    gathers = any(
        at.varies_with >= {stream.row, stream.key, *stream.batch} and at.stride(stream.key) is None
        for at in reads
    )
    if find([stream.key.extent], Counted):  # the keys that no row sees are gone already
        masks = [each for each in masks if stream.row in each.varies_with and not find([each], Load)]
    return many and bool(masks) and not gathers and all(each is stream.decay for each in weights)


class Summaries:
    """The stages that look at blocks. The layers of a model share those of their mask."""

    def __init__(self, name: str) -> None:
        self.stages: list[Mdh] = []
        self._name = name
        self._known: dict[tuple[object, ...], list[Buffer]] = {}

    def of(self, stream: Streamed, folds: Sequence[Fold]) -> list[Scalar]:
        """Each fold over the block that holds a row and a key, and over the whole depth or all columns."""
        varying = folds[0].varies_with
        height, width = stream.sides
        batch = [axis for axis in stream.batch if axis in varying]
        kept, at = list(batch), [axis.index for axis in batch]
        reduced = [axis for axis in (stream.key, stream.depth, stream.column) if axis in varying]
        if stream.row in varying:
            tile, within = Axis("tile", stream.row.extent.ceildiv(height)), Axis("within", as_index(height))
            row = least(tile.index * height + within.index, stream.row.extent - 1)
            folds = substitute(folds, {stream.row: row})
            kept, reduced, at = [*kept, tile], [within, *reduced], [*at, stream.row.index // height]
        block = (stream.key, width) if stream.key in varying else None
        shape = [axis.extent for axis in kept] + [stream.key.extent.ceildiv(width)] * bool(block)
        last = [stream.key.index // width] * bool(block)
        if (known := (*folds, stream.sides)) not in self._known:
            names = (f"{self._name}.{len(self.stages)}.{n}" for n in range(len(folds)))
            self._known[known] = buffers = [Buffer(name, "float32", product(shape)) for name in names]
            written = flatten([*(axis.index for axis in kept), *last], shape)
            stores = tuple(store(buffer, written, fold) for buffer, fold in zip(buffers, folds, strict=True))
            self.stages.append(Mdh(tuple(kept), tuple(reduced), stores, block))
        return [load(buffer, flatten(at + last, shape)) for buffer in self._known[known]]


def with_skipping(stream: Streamed, summaries: Summaries) -> Streamed:
    decay, (_, value) = stream.decay, sides_of(stream.mixture)
    bounds = _Scores(stream, summaries)
    ceiling = bounds.of(decay.score)[1] + bounds.magnitude(value) * 0
    tables = [t for t in bounds.looked_at if t.varies_with >= {stream.row, stream.key} and find([t], Load)]
    is_even, even = decay.is_even, decay.even_score
    if tables:
        is_even = combine("and", [apply("eq", *bounds.looked_at[each]) for each in tables])
        (even,) = substitute([decay.score], {t: cast(bounds.looked_at[t][0], t.dtype) for t in tables})
    bounded = Decay(decay.score, decay.slope, ceiling, is_even, even)
    return replace(stream, stores=stream.substituted({decay: bounded}).stores)


class _Scores:
    def __init__(self, stream: Streamed, summaries: Summaries) -> None:
        self._stream, self._summaries = stream, summaries
        self._moving = {stream.row: stream.sides[0], stream.key: stream.sides[1]}
        self.looked_at: dict[Scalar, Bounds] = {}

    def of(self, score: Scalar) -> Bounds:
        known: dict[Term, Bounds] = {}
        for term in walk([score], self._follows):
            assert isinstance(term, Scalar)
            known[term] = self._interval(term, known.__getitem__)
        return known[score]

    def magnitude(self, operand: Scalar) -> Scalar:
        if operand.varies_with.isdisjoint((self._stream.depth, self._stream.column)):
            return NAN
        return self._summaries.of(self._stream, [Fold("max", apply("fabs", operand))])[0]

    def _follows(self, term: Term) -> bool:
        """Whether it is bounded through its operands, and not by a look at its values."""
        if not isinstance(term, Apply) or term.varies_with.isdisjoint(self._moving):
            return False
        if FOLDED in term.varies_with:
            return True
        reads = any(not each.varies_with.isdisjoint(self._moving) for each in find([term], Load))
        parts = walk(
            [term], lambda each: isinstance(each, Apply) and not each.varies_with.isdisjoint(self._moving)
        )
        return not reads and all(map(self._has_rule, parts))

    def _has_rule(self, term: Term) -> bool:
        if term.varies_with.isdisjoint(self._moving):
            return True
        if isinstance(term, NotNegative | IndexValue):
            return self._corners(term.index) is not None
        assert isinstance(term, Scalar)
        blank = [(each, each) for each in term.children if isinstance(each, Scalar)]
        return isinstance(term, Apply) and bounds_of(term, blank) is not None

    def _interval(self, term: Scalar, known: Callable[[Term], Bounds]) -> Bounds:
        if term is self._stream.inner:
            query, keyed = map(self.magnitude, sides_of(self._stream.inner))
            most = query * keyed * index_value(self._stream.depth.extent, "float32") * _SLACK
            return poisoned(-most, most)
        if term.varies_with.isdisjoint(self._moving):
            return term, term
        if isinstance(term, Apply) and self._follows(term):
            unknown = (~TRUE, TRUE) if term.dtype == "bool" else (cast(NAN, term.dtype),) * 2
            return bounds_of(term, list(map(known, term.operands))) or unknown
        if isinstance(term, NotNegative | IndexValue) and (ends := self._corners(term.index)):
            low, high = (
                not_negative(e) if term.dtype == "bool" else index_value(e, term.dtype) for e in ends
            )
            return low, high
        if term.dtype not in ("bool", "float32"):
            return (cast(NAN, term.dtype),) * 2
        folds = [Fold(op, cast(term, "float32")) for op in ("min", "max")]
        low, high = self.looked_at[term] = tuple(self._summaries.of(self._stream, folds))  # type: ignore[assignment]
        return (low > 0, high > 0) if term.dtype == "bool" else poisoned(low, high)

    def _corners(self, index: Index) -> tuple[Index, Index] | None:
        low = high = index
        for axis, length in self._moving.items():
            if (stride := index.stride(axis)) is None or stride.value is None:
                return None
            first = axis.index // length * length
            ends = [first, least(first + length, axis.extent) - 1][:: 1 if stride.value > 0 else -1]
            low, high = (
                substitute([each], {axis: end})[0] for each, end in zip((low, high), ends, strict=True)
            )
        return low, high
