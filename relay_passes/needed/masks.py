"""Find the masks of a graph, and write what they say about each token as operations of their own."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from relay_passes.expr.bounds import VANISHES, Bounds, bounds_of
from relay_passes.expr.index import ONE, Axis, Index
from relay_passes.expr.scalar import (
    FALSE,
    TRUE,
    Apply,
    Buffer,
    Fold,
    Load,
    Lookup,
    Scalar,
    apply,
    constant,
    index_value,
    load,
    not_negative,
)
from relay_passes.expr.term import Term, expand, find, substitute, walk
from relay_passes.needed.magnitudes import ASSUMED, LONGEST
from relay_passes.needed.nests import Nest, axes_in, inlined, new_tensor, operation_of, place_in, plain_axis
from relay_passes.needed.tokens import Place, Rows, Tokens
from relay_passes.operations import Operation

CHEAP = 8  # instructions, up to which control is computed where it is read
_MOST_DOUBTS = 32  # that one operation combines
MASKED = -1000.0  # what a score of 0 must fall to, for its key to count as padding


class CannotSkip(Exception):
    """Its text says which operator needs the padded rows."""


@dataclass(frozen=True)
class Score:
    """What a maximum over the tokens is taken of, in terms of its mask."""

    tensor: Buffer
    value: Scalar
    """Over the axes of `Masks`, and any others such as heads."""


class Masks:
    """Conditions are over `sample`, `key` and `query`. Those that take a fold become `operations`."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self.operations = tokens, list[Operation]()
        self.sample = Axis("sample", tokens.samples)
        self.key, self.query = (Axis(name, tokens.length) for name in ("key", "query"))
        self._is_masked = set[Buffer]()
        self.scores: dict[Buffer, Score] = {}
        """By the tensor of their maxima."""
        for result, rows in tokens.rows.items():
            if (producer := tokens.producers.get(result)) and not producer.primitive.folds:
                if any(each in self._is_masked or each in tokens.masks for each in producer.inputs):
                    self._is_masked.update([result] * (result not in tokens.starts))
            elif score := self._score(rows):
                self.scores[result] = score

    def depends_on_a_mask(self, value: Term) -> bool:
        return not self._tokens.masks.isdisjoint(value.varies_with)

    def with_control_inlined(self, value: Scalar, axes: Collection[Axis]) -> Scalar:
        """Cheap control that varies along the `axes` is computed in place, and so never stored whole."""

        def define(term: Term) -> Term | None:
            if not isinstance(term, Load) or term.offset.varies_with.isdisjoint(axes):
                return None
            producer = self._tokens.producers.get(term.buffer)
            if not producer or term.buffer in self._tokens.content:
                return None
            primitive = producer.primitive
            tables = {each.buffer for each in primitive.loads if find([each.offset], Lookup)}
            is_cheap = not primitive.folds and not primitive.consulted and primitive.work <= CHEAP
            return inlined(term, producer) if is_cheap and tables <= self._tokens.masks else None

        return expand([value], define)[0]

    def anywhere(self, name: str, kept: Sequence[Axis], condition: Scalar) -> Scalar:
        """Whether a condition holds at any point of its other axes."""
        return self._folded(name, kept, Fold("or", condition))

    def stored(self, name: str, kept: Sequence[Axis], value: Scalar, reduced: Sequence[Axis] = ()) -> Load:
        nest, tensors = Nest(tuple(kept), tuple(reduced), value), self._tokens.tensors
        result = tensors.buffer(new_tensor(f"padding/{name}", value.dtype, nest.shape))
        self.operations.append(operation_of(nest, result, "find_padding", tensors))
        return Load(result, place_in(kept), TRUE)

    def visible(self, score: Score) -> Scalar:
        """Whether any query attends to a key."""
        contents = (each for each in find([score.value], Load) if each.buffer in self._tokens.content)
        (bias,) = substitute([score.value], {each: constant(0, each.dtype) for each in contents})
        return self.anywhere("visible", [self.sample, self.key], ~(bias <= MASKED))

    def read_at(self, place: Place, when: Scalar) -> Scalar:
        """Whether a token is the one that some read at `place` takes, `when` that read matters."""
        own: dict[Axis, Index] = {}
        for at, axis in ((place.sample, self.sample), (place.tokens[0], self.key)):
            if (found := plain_axis(at)) and found.extent is axis.extent and found not in own:
                own[found] = axis.index
            elif axis.extent is not ONE:
                when &= apply("eq", index_value(at), index_value(axis.index))
        (when,) = substitute([when], own)
        when = self.with_control_inlined(when, [self.sample, self.key])
        return self.anywhere("read", [self.sample, self.key], when)

    def kept(
        self, wanted: Sequence[Scalar], scores: Sequence[Bounds], assumed: Sequence[Buffer], needs_rows: bool
    ) -> Load:
        """The tokens to compute: those that are `wanted`, and the keys that weigh anything for them.

        A sample is kept whole if that set is not closed, or if what the proof took for granted is untrue.
        """
        pair, keep, doubts = (
            [self.sample, self.key],
            any_of(wanted),
            [not_negative(self.key.extent - LONGEST - 1)],
        )
        by_query = []
        for floor, ceiling in dict.fromkeys(scores):
            rows = [axis for axis in axes_in(floor + ceiling) if axis is not self.key]
            peak = self._folded("peak", rows, Fold("max", floor))
            weighs = ~(ceiling - peak < VANISHES)
            doubts.append(self.anywhere("overflows", [self.sample], ~(ceiling < math.inf)))
            if needs_rows:
                doubts.append(self.anywhere("sees_nothing", [self.sample], ~(peak > -math.inf)))
            if self.query in rows:
                by_query.append(weighs)
            else:
                keep = any_of([keep, self.anywhere("weighs", pair, weighs)])
        if by_query:
            first = self.stored("wanted", pair, keep)
            seen = self.anywhere("weighs", pair, self._as_query(first) & any_of(by_query))
            keep = self.stored("seen", pair, any_of([first, seen]))
            doubts.append(
                self.anywhere("sees_more", pair[:1], self._as_query(keep) & ~keep & any_of(by_query))
            )
        has_padding = self.anywhere("is_padded", [], ~keep) if assumed else FALSE
        doubts += (self._is_too_large(each, has_padding) for each in assumed)
        while len(doubts) > _MOST_DOUBTS:
            doubts[-_MOST_DOUBTS:] = [self.stored("doubt", pair[:1], any_of(doubts[-_MOST_DOUBTS:]))]
        return self.stored("kept", pair, any_of([keep, *doubts]))

    def _as_query(self, condition: Scalar) -> Scalar:
        return substitute([condition], {self.key: self.query.index})[0]

    def _is_too_large(self, given: Buffer, matters: Scalar) -> Scalar:
        at = Axis("element", given.size)
        return self.anywhere(
            "too_large", [], matters & ~(apply("fabs", load(given, at.index, matters)) <= ASSUMED)
        )

    def _folded(self, name: str, kept: Sequence[Axis], fold: Fold) -> Scalar:
        reduced = [axis for axis in axes_in(fold.operand) if axis not in kept]
        reduced.sort(key=lambda axis: axis is self.key)
        return self.stored(name, kept, fold, reduced) if reduced else fold.operand

    def _score(self, rows: Rows) -> Score | None:
        fold, tokens = rows.nest.value, self._tokens
        if not isinstance(fold, Fold) or fold.op != "max" or not isinstance(fold.operand, Load):
            return None
        if not rows.is_aligned or list(rows.nest.reduced) != rows.folded_tokens or len(rows.kept_tokens) > 1:
            return None
        if len(rows.folded_tokens) != 1 or fold.operand.buffer not in self._is_masked:
            return None

        def define(term: Term) -> Term | None:
            if not isinstance(term, Load) or not (producer := tokens.producers.get(term.buffer)):
                return None
            is_scaled = term.buffer in tokens.content and len(producer.inputs) == 1
            is_light = is_scaled and not producer.primitive.folds and producer.primitive.work <= CHEAP
            return inlined(term, producer) if is_light or term.buffer in self._is_masked else None

        own = {rows.sample: self.sample.index, rows.folded_tokens[0]: self.key.index}
        own |= dict.fromkeys(rows.kept_tokens, self.query.index)
        (value,) = substitute(expand([fold.operand], define), {a: at for a, at in own.items() if a})
        axes = [self.sample, self.key, self.query]
        return Score(fold.operand.buffer, self.with_control_inlined(value, axes))


def any_of(conditions: Sequence[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, "or"), conditions, FALSE)


def leaves_of(value: Scalar) -> list[Load]:
    """The loads that a value is computed from, without those that only say where to read."""
    return [each for each in walk([value], lambda term: isinstance(term, Apply)) if isinstance(each, Load)]


def bounded(value: Scalar, magnitudes: Mapping[Load, float]) -> Bounds | None:
    """The least and the greatest that a value can be, if some of its loads are only known by magnitude."""
    known: dict[Term, Bounds | None] = {
        read: (constant(-most, read.dtype), constant(most, read.dtype)) for read, most in magnitudes.items()
    }
    for term in walk([value], lambda term: isinstance(term, Apply)):
        assert isinstance(term, Scalar)
        operands = [known[each] for each in term.operands] if isinstance(term, Apply) else []
        if term in known or None in operands:
            known.setdefault(term, None)
        elif isinstance(term, Apply) and operands != [(each, each) for each in term.operands]:
            known[term] = bounds_of(term, operands)  # type: ignore[arg-type]
        else:
            known[term] = term, term
    return known[value]


def gate_of(value: Term, read: Load, tokens: Tokens) -> Scalar:
    """A condition on control alone, outside of which a finite `read` cannot change the value."""
    gates: dict[Term, Scalar] = {read: read.guard if tokens.is_control(read.guard) else TRUE}
    for term in walk([value], lambda term: term is not read and read.buffer in term.varies_with):
        gate = any_of([gates.get(each, FALSE) for each in term.children])
        if isinstance(term, Apply) and term.op == "select" and tokens.is_control(test := term.operands[0]):
            first, second = (gates.get(each, FALSE) for each in term.operands[1:])
            gate = first if first is second else any_of([test & first, ~test & second])
        elif isinstance(term, Apply) and term.op == "mul" and read in term.operands:
            factor = term.operands[term.operands[0] is read]
            if not tokens.masks.isdisjoint(factor.varies_with) and tokens.is_control(factor):
                gate &= ~apply("eq", factor, constant(0, factor.dtype))
        gates.setdefault(term, gate)
    return gates[value]
