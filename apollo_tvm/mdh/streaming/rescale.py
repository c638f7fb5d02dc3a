"""Turn sums that need a row's maximum into sums that can follow a running one.

A factor that is the same for all keys leaves a sum. `exp(s * score + r)` is one such,
`exp(s * peak + r)`, times a decay from the peak. So whatever was done to the weights with the maximum and the
total is done to the finished sums, and a row that is masked throughout gives what its own arithmetic gives.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.chain import CannotStream
from apollo_tvm.mdh.streaming.form import Decay, Streamed, finite, sides_of
from relay_passes.expr.axes import split_axes
from relay_passes.expr.index import ONE, ZERO, Axis
from relay_passes.expr.scalar import (
    FALSE,
    FOLDED,
    Apply,
    Buffer,
    Constant,
    Fold,
    Load,
    Scalar,
    apply,
    constant,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import Term, expand, find, rewrite, substitute

_ZERO, _ONE, _LOWEST, _NAN = (constant(value, "float32") for value in (0, 1, -math.inf, math.nan))
Factors = list[tuple[Scalar, bool]]
"""Each with whether it divides."""


def streamed(nested: Mdh, few_rows: int) -> Streamed:
    """Several axes serve as the rows together if the longest has no more than `few_rows`."""
    key, depth = nested.reduced
    parts, stores = split_axes(nested.kept, rewrite(nested.stores, _unrounded))
    algebra = _Algebra(key, depth, [part for axis in nested.kept for part in parts[axis]])
    stores = rewrite(stores, algebra.rescaled)
    if algebra.mixture is None:
        raise CannotStream("no second product takes the weights")
    (_, keyed), (_, value) = sides_of(algebra.inner), sides_of(algebra.mixture)
    batch = [axis for axis in algebra.scored if axis in keyed.varies_with | value.varies_with]
    rows = [axis for axis in algebra.scored if axis not in batch]
    columns = [axis for axis in algebra.kept if axis not in algebra.scored]
    if not columns or any(s.offset.varies_with.isdisjoint(rows) and rows for s in stores):
        raise CannotStream("the second product has no columns of its own")
    if rows and (longest := max(reversed(rows), key=lambda axis: axis.extent.hint)).extent.hint > few_rows:
        batch, rows = batch + [axis for axis in rows if axis is not longest], [longest]
    rows = rows or [Axis("row", ONE)]
    whole = Mdh((*batch, *rows, *columns), (key, depth), tuple(expand(stores, algebra.meanings.get)))
    whole = whole.merged(rows, "row")[0].merged(columns, "column")[0]
    whole = whole.renamed({axis: Axis(f"i{n}", axis.extent) for n, axis in enumerate(whole.axes, 1)})
    return Streamed(whole.kept, whole.reduced, whole.stores)


def _unrounded(term: Term) -> Term:
    """What is never stored stays in float32."""
    if isinstance(term, Apply) and term.op.startswith("round_") and FOLDED in term.varies_with:
        return term.operands[0]
    return term


class _Algebra:
    """Visits folds from the inside out. A load of a made-up buffer stands for each, and hides its axis."""

    inner: Fold

    def __init__(self, key: Axis, depth: Axis, kept: Sequence[Axis]) -> None:
        self.kept, self._key, self._depth = kept, key, depth
        self.scored: list[Axis] = []
        """The kept axes along which the scores vary."""
        self.mixture: Fold | None = None
        self.meanings: dict[Term, Scalar] = {}
        self._product = Load(Buffer("product", "float32", key.extent), key.index, ~FALSE)
        self._peak = load(Buffer("peak", "float32", ONE), ZERO)
        self._score: Scalar | None = None
        self._decay: Decay | None = None
        self._has_maximum = False
        self._names: dict[Fold, Scalar] = {}

    def rescaled(self, term: Term) -> Term:
        if isinstance(term, Apply) and term.op == "isnan" and self._key in term.varies_with:
            return self._is_nan(term)
        if not isinstance(term, Fold):
            return term
        if self._depth in term.operand.varies_with and self._product.buffer not in term.varies_with:
            return self._inner(term)
        if term.op == "add" and term.dtype == "float32":
            return select(not_negative(self._key.extent - 1), self._sum(term.operand), _ZERO)
        if term.op == "max" and term.dtype == "float32":
            self._take_score(term.operand)
            self._has_maximum = True
            return self._peak
        return self._all_lowest(term)

    def _inner(self, fold: Fold) -> Scalar:
        query, keyed = sorted(sides_of(fold), key=lambda side: self._key in side.varies_with)
        ordered = Fold("add", query * keyed)
        if self._key in query.varies_with or self.meanings.setdefault(self._product, ordered) is not ordered:
            raise CannotStream("the scores are read in more than one order")
        self.inner, self.scored = ordered, [axis for axis in self.kept if axis in fold.varies_with]
        return self._product

    def _take_score(self, score: Scalar) -> None:
        if self._score not in (None, score) or self._product.buffer not in score.varies_with:
            raise CannotStream("more than one maximum is taken")
        if self._needs_a_sweep(score):
            raise CannotStream("a maximum needs the result of another reduction")
        self._score, self.meanings[self._peak] = score, Fold("max", score)
        self.scored = [axis for axis in self.kept if axis in self.scored or axis in score.varies_with]

    def _needs_a_sweep(self, term: Scalar) -> bool:
        return any(each in self.meanings and each is not self._product for each in find([term], Load))

    def _all_lowest(self, fold: Fold) -> Scalar:
        """Whether all scores are -inf, or whether any is not, is told by the peak."""
        test, negated = fold.operand, False
        while isinstance(test, Apply) and test.op in ("not", "cast") and test.dtype != "float32":
            negated ^= test.op == "not"
            test = test.operands[0]
        asks = fold.op in (("or", "max") if negated else ("and", "min"))
        if asks and isinstance(test, Apply) and test.op == "eq" and _LOWEST in test.operands:
            self._take_score(next(each for each in test.operands if each is not _LOWEST))
            return substitute([fold.operand], {test: apply("eq", self._peak, _LOWEST)})[0]
        raise CannotStream("a reduction of the scores is neither their maximum nor a sum")

    def _is_nan(self, test: Apply) -> Scalar:
        """A weight that is divided by the total of its kind is NaN only if all in its row are."""
        outside, inside = self._factors(test.operands[0])
        if self._has_maximum and len(inside) == 1 and not inside[0][1] and self._needs_a_sweep(inside[0][0]):
            total = select(not_negative(self._key.extent - 1), self._sum(inside[0][0]), _ZERO)
            if [each for each in outside if each[0] is not _ONE] == [(total, True)]:
                return apply("isnan", total)
        return test

    def _sum(self, operand: Scalar) -> Scalar:
        outside, inside = self._factors(operand)
        for n, (factor, divides) in enumerate(inside):
            if not divides and (zeroed := self._zeroed_rows(factor)):
                zero, kept = zeroed
                rest = _multiplied(kept, inside[:n] + inside[n + 1 :])
                result = self._sum(rest)
                # 0 times a value that is not finite is NaN. Only without a peak would NaN scores leak in.
                raw = self._raw_sum(self._factors(rest)[1])[0]
                nothing = select(self._peak < math.inf, raw * 0, _ZERO)
                return _multiplied(select(zero, nothing, result), outside)
        raw, exponential = self._raw_sum(inside)
        return _multiplied(raw * exponential, outside)

    def _zeroed_rows(self, factor: Scalar) -> tuple[Scalar, Scalar] | None:
        if isinstance(factor, Apply) and factor.op == "select":
            condition, first, second = factor.operands
            if self._key not in condition.varies_with and _ZERO in (first, second):
                return (condition, second) if first is _ZERO else (~condition, first)
        return None

    def _raw_sum(self, inside: Factors) -> tuple[Scalar, Scalar]:
        """The sum with a decay in place of the exponential, and the factor that this leaves out."""
        scored = [each for each in inside if self._product.buffer in each[0].varies_with]
        powers = [f for f, divides in scored if isinstance(f, Apply) and f.op == "exp" and not divides]
        others = [each for each in inside if each[0] not in powers]
        if len(powers) != 1 or any(each in scored or self._needs_a_sweep(each[0]) for each in others):
            raise CannotStream("a sum's terms are not one exponential of the scores, times other factors")
        (exponent,) = powers[0].operands
        if self._score is None:
            self._take_score(exponent)
        assert self._score is not None
        slope = self._slope(exponent)
        if not 0 < slope < math.inf:
            raise CannotStream("an exponent does not rise evenly with the scores")
        decay = Decay(self._score, constant(slope, "float32"), _NAN, FALSE, _ZERO)
        if self._decay not in (None, decay):
            raise CannotStream("the sums decay at different rates")
        self._decay = decay
        columns = set(self.kept) - set(self.scored)
        values = [each for each in others if not columns.isdisjoint(each[0].varies_with)]
        weight = _multiplied(decay, [each for each in others if each not in values])
        fold = Fold("add", weight * _multiplied(_ONE, values) if values else weight)
        if values:
            if self.mixture not in (None, fold):
                raise CannotStream("more than one product takes the weights")
            self.mixture = fold
        if fold not in self._names:
            self._names[fold] = load(Buffer(f"sum{len(self._names)}", "float32", ONE), ZERO)
            self.meanings[self._names[fold]] = fold
        return self._names[fold], substitute([powers[0]], {self._score: finite(self._peak)})[0]

    def _factors(self, term: Scalar) -> tuple[Factors, Factors]:
        """Those that are the same for all keys, and the others."""
        found: tuple[Factors, Factors] = [], []
        pending = [(term, False)]
        while pending:
            each, divides = pending.pop()
            whole = self._key in each.varies_with and self._product.buffer not in each.varies_with
            opens = isinstance(each, Apply) and each.op in ("mul", "div") and not whole
            if opens and isinstance(each, Apply) and self._is_loose(each) and len(found[0] + found[1]) < 32:
                pending += [(each.operands[1], divides ^ (each.op == "div")), (each.operands[0], divides)]
            else:
                found[self._key in each.varies_with].append((each, divides))
        return found

    def _is_loose(self, term: Apply) -> bool:
        """A finished sum is a product too, and stays one factor."""
        return self._key in term.varies_with or (term.op == "div" and term.operands[0] is _ONE)

    def _slope(self, term: Scalar, levels: int = 16) -> float:
        """Against the score; NaN unless it is a constant."""
        if term is self._score or self._key not in term.varies_with:
            return float(term is self._score)
        if isinstance(term, Apply) and len(term.operands) == 2 and levels:
            first, second = term.operands
            if term.op in ("add", "sub"):
                sign = 1 if term.op == "add" else -1
                return self._slope(first, levels - 1) + sign * self._slope(second, levels - 1)
            if term.op == "mul" and isinstance(first, Constant):
                first, second = second, first
            if term.op in ("mul", "div") and isinstance(second, Constant) and second.value:
                return self._slope(first, levels - 1) * float(second.value) ** (1 if term.op == "mul" else -1)
        return math.nan


def _multiplied(start: Scalar, factors: Factors) -> Scalar:
    above = [each for each in (start, *(f for f, divides in factors if not divides)) if each is not _ONE]
    below = (factor for factor, divides in factors if divides)
    return functools.reduce(operator.truediv, below, functools.reduce(operator.mul, above or [_ONE]))
