"""Prove that a token which a mask hides cannot change a result, and say what each call must still check.

A hidden key's weight must be exactly 0, and what that weight multiplies must be finite, since 0 × NaN is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from relay_passes.expr.bounds import VANISHES, Bounds
from relay_passes.expr.index import ZERO, Axis
from relay_passes.expr.scalar import Buffer, Constant, Fold, IndexValue, Load, Scalar, constant, is_float
from relay_passes.expr.term import find, substitute
from relay_passes.needed.intervals import Interval, Nan, interval_of
from relay_passes.needed.magnitudes import ASSUMED, Magnitudes
from relay_passes.needed.masks import MASKED, CannotSkip, Masks, Score, bounded, leaves_of
from relay_passes.needed.nests import plain_axis
from relay_passes.needed.score_bound import score_bound
from relay_passes.needed.tokens import Role, Rows, Tokens

USUAL_DEPTH = 1e4  # of a mask that the caller supplies as numbers


class Proof:
    def __init__(self, tokens: Tokens, masks: Masks, factors: Sequence[Buffer]) -> None:
        self._tokens, self._masks = tokens, masks
        self.assumed = [*factors, *(x for x in tokens.given if is_float(x.dtype) and x not in tokens.masks)]
        """The tensors that must be of moderate size."""
        self.needs_rows = False
        """Whether every query, even a padded one, must see some key."""
        scores = [each.tensor for each in masks.scores.values()]
        self._magnitudes = Magnitudes(tokens, self.assumed, scores)

    def require_finite(self, buffer: Buffer) -> Interval:
        return self._rely_on(self._magnitudes.of(buffer), buffer)

    def require_weightless(self, results: Collection[Buffer]) -> None:
        """Hidden keys must add exactly 0 to the sums over tokens among these results."""
        # For what follows from a masked score: the digit that counts its keys, and its value at a hidden one.
        hidden: dict[Buffer, tuple[int, Interval]] = {}
        for result, rows in self._tokens.rows.items():
            if result not in results or result in self._masks.scores:
                continue
            key, value = self._at_a_hidden_key(result, rows, hidden)
            if key in rows.nest.kept:
                digits = [n for n, (_, role) in enumerate(rows.layout) if role is Role.TOKEN]
                hidden[result] = digits[rows.kept_tokens.index(key)], value
            elif rows.folded_tokens:
                folds = find([rows.nest.value], Fold)
                if [key] != rows.folded_tokens or any(fold.op != "add" for fold in folds):
                    raise CannotSkip(f"{self._tokens.describe(result)} combines padded tokens with real ones")
                if self._rely_on(value, result).magnitude:
                    raise CannotSkip(f"{self._tokens.describe(result)} gives padded tokens a weight")

    def score_bounds(self) -> list[Bounds]:
        """Each masked score's least and greatest value. All layers get the same, so one look serves them."""
        scores = list(self._masks.scores.values())
        known = [self._magnitudes_in(each) for each in scores]
        largest = {
            is_content: max(
                (m for each in known for x, m in each.items() if self._is_content(x) is is_content), default=0
            )
            for is_content in (False, True)
        }
        found = []
        for score, own in zip(scores, known, strict=True):
            bounds = bounded(score.value, {read: largest[self._is_content(read)] for read in own})
            if bounds is None or not all(map(self._tokens.is_control, bounds)):
                raise CannotSkip(f"there is no bound for {self._tokens.describe(score.tensor)}")
            found.append(bounds)
        return found

    def _is_content(self, read: Load) -> bool:
        return read.buffer in self._tokens.content

    def _rely_on(self, values: Interval, buffer: Buffer) -> Interval:
        if not values.is_finite:
            raise CannotSkip(f"{self._tokens.describe(buffer)} may not be finite at padded tokens")
        self.needs_rows |= values.nan is Nan.IF_A_ROW_IS_EMPTY
        return values

    def _at_a_hidden_key(
        self, result: Buffer, rows: Rows, hidden: dict[Buffer, tuple[int, Interval]]
    ) -> tuple[Axis | None, Interval]:
        """Which axis counts the keys, and the result at a hidden one in the row of a real query."""
        if result in self._magnitudes.shifted and rows.nest.kept[-1] in rows.tokens:
            return rows.nest.kept[-1], Interval(-math.inf, VANISHES)
        nest, operation = rows.nest, self._tokens.producers.get(result)
        reads = [each for each in nest.loads if each.buffer in hidden]
        keys = {plain_axis(self._tokens.place_of(x, nest.axes).digits[hidden[x.buffer][0]]) for x in reads}
        if len(keys) != 1 or not operation:
            return None, self._magnitudes.of(result)
        key = keys.pop()
        # A real query's peak and total are numbers, or else its sample is kept whole.
        of_the_query = {x.buffer for x in nest.loads} - {x.buffer for x in nest.loads if key in x.varies_with}
        own = {each: self._magnitudes.of(each) for each in of_the_query}
        given = {each: replace(x, nan=Nan.NEVER) for each, x in own.items() if x.nan is Nan.IF_A_ROW_IS_EMPTY}
        return key, self._magnitudes.value_of(
            operation, given | {x.buffer: hidden[x.buffer][1] for x in reads}
        )

    def _magnitudes_in(self, score: Score) -> dict[Load, float]:
        """Of the score's content, and of any small bias that is the same in every call."""
        found = {}
        for read in (each for each in leaves_of(score.value) if each.buffer not in self._tokens.masks):
            if self._is_content(read):
                found[read] = self.require_finite(read.buffer).magnitude
            elif read.dtype == "float32" and (bias := self._magnitudes.of(read.buffer)).magnitude <= ASSUMED:
                found |= {} if bias.nan else {read: bias.magnitude}
        deep = [c for c in find([score.value], Constant) if is_float(c.dtype) and abs(c.value) > -MASKED]
        depth = max((abs(each.value) for each in deep), default=USUAL_DEPTH)
        deep = [each for each in deep if abs(each.value) == depth]
        if not deep and not any(
            is_float(x.dtype) and x.buffer in self._tokens.masks for x in leaves_of(score.value)
        ):
            raise CannotSkip(
                f"the mask of {self._tokens.describe(score.tensor)} leaves padded tokens a weight"
            )
        if 2 * _spread(score.value, deep, found) - VANISHES >= depth:
            for read in filter(self._is_content, found):
                found[read] = min(found[read], score_bound(read.buffer, self._tokens, self._magnitudes))
            if 2 * (spread := _spread(score.value, deep, found)) - VANISHES >= depth and deep:
                raise CannotSkip(
                    f"the mask of {self._tokens.describe(score.tensor)} takes only {depth:g} from "
                    f"scores that may reach {spread:.3g}"
                )
        return found


def _spread(score: Scalar, deep: Sequence[Constant], magnitudes: dict[Load, float]) -> float:
    """The largest magnitude of a score without its mask, roughly."""
    (score,) = substitute([score], {each: constant(0, each.dtype) for each in deep})
    moving = {read.buffer: most for read, most in magnitudes.items()}
    zero = {x: constant(0, x.dtype) for x in find([score], IndexValue)}
    (score,) = substitute([score], zero)
    return interval_of(
        score, ZERO, lambda x: Interval(-moving.get(x.buffer, 0), moving.get(x.buffer, 0))
    ).magnitude
