"""An MDH whose combine operator is a tuple: a peak, and sums that are rescaled whenever the peak moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.index import Axis, product
from relay_passes.expr.scalar import FOLDED, Apply, Fold, Scalar, apply, constant
from relay_passes.expr.term import Term, find

DECAY = "decay"  # an exp whose argument is known not to be positive


@dataclass(frozen=True, eq=False)
class Decay(Scalar):
    """`exp(slope * (score - peak))`, where the peak is the largest score of the row.

    The other fields hold for a whole block, and are constants where blocks are not looked at.
    """

    score: Scalar
    slope: Scalar
    ceiling: Scalar
    """No score of the block is higher. NaN if one may be NaN, or if what it weighs may not be finite."""
    is_even: Scalar
    even_score: Scalar
    """The score where `is_even`: there each mask has one value, and need not be read."""
    dtype = "float32"

    @property
    def children(self) -> Sequence[Term]:
        return self.score, self.slope, self.ceiling, self.is_even, self.even_score

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Decay(*children)

    def dependencies(self) -> frozenset[Term]:
        return super().dependencies() | {FOLDED}

    @property
    def skips(self) -> bool:
        return bool(self.ceiling.varies_with)

    def exponent(self, score: Scalar, peak: Scalar) -> Scalar:
        difference = score - finite(peak)
        return difference if self.slope is constant(1, self.dtype) else difference * self.slope

    def of(self, score: Scalar, peak: Scalar) -> Scalar:
        return Apply(self.dtype, DECAY, (self.exponent(score, peak),))


def finite(peak: Scalar) -> Scalar:
    """While all scores are -inf their weights are 0, and not the NaN of `-inf - -inf`."""
    return apply("max", peak, constant(np.finfo(np.float32).min, peak.dtype))


@dataclass(frozen=True)
class Streamed(Mdh):
    """`kept` is `(*batch, row, column)`, and `reduced` is `(key, depth)`.

    The innermost fold sums over the depth. The others go over the keys: the peak, totals of decays, and
    one mixture, which also varies along the column. `block` cuts the keys into parts.
    """

    sides: tuple[int, int] = (1, 1)
    """The rows and the keys of one block."""

    @property
    def batch(self) -> tuple[Axis, ...]:
        return self.kept[:-2]

    @property
    def row(self) -> Axis:
        return self.kept[-2]

    @property
    def column(self) -> Axis:
        return self.kept[-1]

    @property
    def key(self) -> Axis:
        return self.reduced[0]

    @property
    def depth(self) -> Axis:
        return self.reduced[1]

    @property
    def scores(self) -> int:
        return product(axis.extent for axis in (*self.batch, self.row, self.key)).hint

    @property
    def iterations(self) -> int:
        return self.scores * (self.depth.extent + self.column.extent).hint

    @cached_property
    def decay(self) -> Decay:
        return find(self.stores, Decay)[0]

    @cached_property
    def inner(self) -> Fold:
        """Of `query * keyed`."""
        return find([self.decay.score], Fold)[0]

    @property
    def peak(self) -> Fold:
        return Fold("max", self.decay.score)

    @cached_property
    def sums(self) -> list[Fold]:
        return [fold for fold in self.folds if fold.op == "add" and fold is not self.inner]

    @property
    def totals(self) -> list[Fold]:
        return [fold for fold in self.sums if fold is not self.mixture]

    @cached_property
    def mixture(self) -> Fold:
        """Of `weight * value`."""
        return next(fold for fold in self.sums if self.column in fold.varies_with)


def sides_of(fold: Fold) -> tuple[Scalar, Scalar]:
    assert isinstance(fold.operand, Apply)
    first, second = fold.operand.operands
    return first, second
