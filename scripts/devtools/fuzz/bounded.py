"""float64 arithmetic that tracks how far a right result in a narrower type may lie from it.

One tolerance for all graphs would either miss faults or blame the compiler for an ill-conditioned
graph. So each element has a bound of its own, which is infinite where any result could be right:
after an overflow, or a comparison that rounding could turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

Function = Callable[..., Any]
SUM_ULPS = 4
"""Of the sum of the terms' magnitudes, in the type that adds them."""
LONGEST_CHAIN = 1024
"""Of additions into one total. A longer sum must be blocked."""


@dataclass(frozen=True)
class Bounded:
    value: np.ndarray
    """In float64, whatever `dtype` is."""
    error: np.ndarray
    dtype: np.dtype

    @classmethod
    def exact(cls, array: Any) -> Bounded:
        array = np.asarray(array)
        return cls(array.astype(float), np.zeros(array.shape), array.dtype)

    @property
    def unknown(self) -> np.ndarray:
        return np.isinf(self.error)

    def array(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.value.astype(self.dtype)

    def view(self, function: Function) -> Bounded:
        return Bounded(np.asarray(function(self.value)), np.asarray(function(self.error)), self.dtype)

    def rejects(self, got: np.ndarray) -> np.ndarray:
        """The elements of `got` that rounding cannot explain."""
        return _distance(got.astype(float), self.value) > 2 * self.error


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def rounded(value: Any, error: Any, dtype: np.dtype, ulps: float = 0) -> Bounded:
    value = np.asarray(value, float)
    size = magnitude(value)
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        if ulps:
            # A half type is computed in float32, so only its last rounding counts.
            relative = float(info.eps) * (ulps if dtype.itemsize > 2 else 1)
            error = error + np.where(np.isfinite(value), relative * size + float(info.tiny), 0)
        lost = size + error > float(info.max)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        lost = (error > 0) | ~((value >= max(low, -(2**53))) & (value <= min(high, 2**53)))
    return Bounded(value, np.where(lost | np.isnan(error), np.inf, error), dtype)


def pointwise(function: Function, *operands: Bounded, dtype: Any = None, ulps: float = 0) -> Bounded:
    """For a function whose extremes lie at the corners of the operands' ranges."""
    value = np.asarray(function(*(x.value for x in operands)), float)
    error = np.zeros(value.shape)
    ranges = [(x.value - x.error, x.value + x.error) if x.error.any() else (x.value,) for x in operands]
    for corner in itertools.product(*ranges):
        error = np.maximum(error, _distance(np.asarray(function(*corner), float), value))
    for x in operands:
        error = np.where(x.unknown, np.inf, error)
    return rounded(value, error, operands[0].dtype if dtype is None else np.dtype(dtype), ulps)


def total(add: Function, x: Bounded) -> Bounded:
    """`add` sums some of the elements into each result."""
    value, relative = np.asarray(add(x.value)), _sum_error(x.dtype)
    # Equal terms are all rounded the same way, so their errors grow with the chain of additions.
    drift = np.minimum(add(np.ones(x.value.shape)), LONGEST_CHAIN) / 32 * relative * magnitude(value)
    return rounded(value, add(x.error + relative * magnitude(x.value)) + drift, x.dtype, 1)


def extreme(choose: Function, x: Bounded) -> Bounded:
    """`choose` takes maxima or minima, which rise with every element."""
    known = np.where(x.unknown, 0, x.error)
    value = np.asarray(choose(x.value))
    error = np.maximum(_distance(choose(x.value - known), value), _distance(choose(x.value + known), value))
    reached = (choose(x.unknown * 1.0) == 1) | (choose(x.unknown * -1.0) == -1)
    return rounded(value, np.where(reached, np.inf, error), x.dtype)


def bilinear(product: Function, a: Bounded, b: Bounded) -> Bounded:
    """`product` sums products of an element of each operand."""
    (size_a, error_a, lost_a), (size_b, error_b, lost_b) = _factor(a), _factor(b)
    error = product(error_a + _sum_error(a.dtype) * size_a, size_b + error_b) + product(size_a, error_b)
    if lost_a.any() or lost_b.any() or np.isinf(a.value).any() or np.isinf(b.value).any():
        lost = product(lost_a, np.ones_like(size_b)) + product(np.ones_like(size_a), lost_b)
        # An infinity times a factor of uncertain sign may be anything.
        lost += product(np.isinf(a.value) * 1.0, (error_b > size_b / 2) * 1.0)
        lost += product((error_a > size_a / 2) * 1.0, np.isinf(b.value) * 1.0)
        error = np.where(lost > 0, np.inf, error)
    return rounded(product(a.value, b.value), error, a.dtype, 1)


def magnitude(value: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(value), np.abs(value), 0)


def _factor(x: Bounded) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return magnitude(x.value), np.where(x.unknown, 0, x.error), x.unknown * 1.0


def _sum_error(dtype: np.dtype) -> float:
    return SUM_ULPS * float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps) * is_float(dtype)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """0 between two NaNs or equal infinities, and infinite from those to anything else."""
    with np.errstate(all="ignore"):
        apart = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))
