"""One tile of a stream, as small plain MDHs that a target's own schedules write.

for block of keys, unless its weights are all 0:
    scores = f(query * keys);  next = max(peak, scores);  repair = decay(peak, next)
    weights = decay(scores, next);  totals = totals * repair + weights
    mixed = mixed * repair + weights * values
out = finish(mixed, totals, peak)
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import Mdh, Store, store
from apollo_tvm.mdh.streaming.form import Streamed, sides_of
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tiles import Cut
from relay_passes.expr.bounds import VANISHES
from relay_passes.expr.index import ZERO, Axis, Index, as_index, flatten, least, product, unflatten
from relay_passes.expr.scalar import (
    FALSE,
    TRUE,
    Buffer,
    Fold,
    Load,
    Scalar,
    apply,
    fma,
    not_negative,
    work,
)
from relay_passes.expr.term import find, substitute

LIGHT_SCORE = 2  # instructions, up to which it is the first product's epilogue


@dataclass(frozen=True)
class StreamShape:
    sides: tuple[int, int]
    part: int | None = None
    """Keys that are streamed alone, where the rows are too few to keep the machine busy."""


def tiled_stream(stream: Streamed) -> TiledStage:
    parts = [Cut(*stream.block)] if stream.block else []
    return TiledStage(
        stream, (*(Cut(axis, 1) for axis in stream.batch), *parts, Cut(stream.row, stream.sides[0]))
    )


class StreamWriter(ABC):
    """Steps are over the stream's own axes. `at` says which tile of rows, and which block of keys."""

    rows_last = False
    """Whether neighbouring rows lie together in scratch."""

    def __init__(self, writer: Writer, stream: Streamed, tile: Index) -> None:
        self.writer, cuts = writer, tiled_stream(stream).cuts
        *outer, rows = unflatten(tile, [cut.count for cut in cuts])
        if stream.decay.skips:  # early and late rows take turns, so any range of tiles has the same work
            rows = rows // 2 + rows % 2 * (cuts[-1].count - 1 - rows // 2 * 2)
        *outer, rows = (writer.let("at", n, cut.count) for n, cut in zip([*outer, rows], cuts, strict=True))
        self._part = outer.pop() if stream.block else ZERO
        placed = stream.substituted(dict(zip(stream.batch, outer, strict=True)))
        assert isinstance(placed, Streamed)
        self.stream = placed
        self._lengths = dict(zip((stream.row, stream.key), stream.sides, strict=True))
        self._at = {stream.row: rows}

    @abstractmethod
    def run(self, step: TiledStage, coordinates: Sequence[Index]) -> None: ...

    @abstractmethod
    def allocate(self, name: str, dtype: str, size: Index) -> Buffer:
        """Scratch that the whole tile sees."""

    @abstractmethod
    def settle(self) -> None:
        """Before a branch on what the steps have stored."""

    def operand(self, value: Scalar, outer: Axis, inner: Axis) -> Scalar:
        """Where the target's products had best read it."""
        return value

    def weight_type(self, value: Scalar) -> str:
        return "float32"

    def scratch(self, name: str, axes: Sequence[Axis], dtype: str = "float32") -> Load:
        shape = [as_index(self._lengths[axis]) if axis in self._lengths else axis.extent for axis in axes]
        places = [axis.index % self._lengths[axis] if axis in self._lengths else axis.index for axis in axes]
        return Load(self.allocate(name, dtype, product(shape)), flatten(places, shape), TRUE)

    def step(self, kept: Sequence[Axis], reduced: Sequence[Axis], *stores: Store) -> None:
        mdh = Mdh(tuple(kept), tuple(reduced), stores)
        cuts = tuple(Cut(axis, self._lengths[axis]) for axis in mdh.axes if axis in self._lengths)
        self.run(TiledStage(mdh, cuts), [self._at[cut.axis] for cut in cuts])

    def write(self) -> None:
        s = self.stream
        peak, totals = (
            self.scratch("peak", [s.row]),
            {fold: self.scratch("total", [s.row]) for fold in s.totals},
        )
        mixed = self.scratch("mixed", self._with_row(s.column))
        self.step([s.row], [], put(peak, s.peak.identity), *(put(t, f.identity) for f, t in totals.items()))
        self.step(self._with_row(s.column), [], put(mixed, s.mixture.identity))
        query = self.operand(sides_of(s.inner)[0], *self._with_row(s.depth))
        with (
            self._turns(peak) as (count, visit),
            self.writer.loop(count) as number,
            self.writer.when(visit(number)) if s.decay.skips else nullcontext(visit(number)),
        ):
            self._block(query, peak, totals, mixed)
        finished = s.substituted({s.peak: peak, s.mixture: mixed, **totals}).stores
        if s.block:
            finished = tuple(substitute(finished, {s.key: self._part * s.block[1]}))
        for axes, wide in (([s.row, s.column], True), ([s.row], False)):
            if stores := [each for each in finished if (s.column in each.offset.varies_with) is wide]:
                self.step(axes, [], *stores)

    def _with_row(self, axis: Axis) -> list[Axis]:
        return [axis, self.stream.row] if self.rows_last else [self.stream.row, axis]

    def _in_block(self, value: Scalar) -> Scalar:
        return substitute([value], {axis: at * self._lengths[axis] for axis, at in self._at.items()})[0]

    @contextmanager
    def _turns(self, peak: Scalar) -> Iterator[tuple[Index, Callable[[Index], Scalar]]]:
        """Yields the number of blocks, and a function that moves to one and says whether it is due this turn.

        The blocks that may score high go first. Their peaks then show which of the others vanish.
        """
        s, writer, decay = self.stream, self.writer, self.stream.decay
        every = s.key.extent.ceildiv(s.sides[1])
        each_part = s.block[1] // s.sides[1] if s.block else 0

        def visit(number: Index) -> Scalar:
            self._at[s.key] = writer.let("block", self._part * each_part + number, every)
            if not decay.skips:
                return TRUE
            ceiling, is_first = self._in_block(decay.ceiling), not_negative(-turn)
            waits = ceiling < 0
            vanishes = decay.exponent(ceiling, floor) < VANISHES
            return apply("or", is_first & ~waits, ~is_first & waits & ~vanishes)

        with writer.loop(2 if decay.skips else 1) as turn:
            if decay.skips:
                floor = self.scratch("floor", [])
                self.step([], [s.row], put(floor, Fold("min", peak)))
                self.settle()
            yield least(each_part, every - self._part * each_part) if s.block else every, visit

    def _block(self, query: Scalar, peak: Load, totals: dict[Fold, Load], mixed: Load) -> None:
        s, decay = self.stream, self.stream.decay
        both, (weight, value) = self._with_row(s.key), sides_of(s.mixture)
        scores, following, repair = (
            self.scratch(*each) for each in (("scores", both), ("following", [s.row]), ("repair", [s.row]))
        )
        self._score(Fold("add", query * self.operand(sides_of(s.inner)[1], s.key, s.depth)), scores)
        highest = apply("max", peak, Fold("max", scores))
        self.step([s.row], [s.key], put(following, highest), put(repair, decay.of(peak, highest)))
        dtype = self.weight_type(value)
        weights = scores if dtype == "float32" else self.scratch("weights", both, dtype)
        stores = [put(total, fma(total, repair, fold)) for fold, total in totals.items()]
        stores = substitute([*stores, put(weights, weight)], {decay: decay.of(scores, following)})
        if totals:
            self.step([s.row], [s.key], put(peak, following), *stores)
        else:
            self.step(both, [], *stores)
            self.step([s.row], [], put(peak, following))
        added = Fold("add", weights * self.operand(value, s.key, s.column))
        self.step(self._with_row(s.column), [s.key], put(mixed, fma(mixed, repair, added)))

    def _score(self, inner: Fold, scores: Load) -> None:
        s, decay = self.stream, self.stream.decay
        both = self._with_row(s.key)
        (rest,) = substitute([decay.score], {s.inner: scores})
        if work([rest]) <= LIGHT_SCORE and find([rest], Load) == [scores]:
            self.step(both, [s.depth], put(scores, substitute([decay.score], {s.inner: inner})[0]))
            return
        self.step(both, [s.depth], put(scores, inner))
        is_even = self._in_block(decay.is_even)
        for condition, score in ((is_even, decay.even_score), (~is_even, decay.score)):
            if condition is not FALSE:
                with self.writer.when(condition):
                    self.step(both, [], put(scores, substitute([score], {s.inner: scores})[0]))


def put(place: Load, value: Scalar) -> Store:
    return store(place.buffer, place.offset, value)
