"""Interval arithmetic at compile time, which also says whether a value may be NaN."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from relay_passes.expr.index import Index
from relay_passes.expr.ranges import type_range
from relay_passes.expr.scalar import Apply, Checked, Constant, Fold, IndexValue, Load, Scalar, is_float
from relay_passes.expr.term import Term, walk
from relay_passes.limits import MAX_ELEMENTS

SLACK = 1.01  # for the rounding of a sum
_RISING: dict[str, Callable[[float], float]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "tanh", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("sqrt", "log", "log1p")},
    "erf": math.erf,
    "nearbyint": np.rint,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


class Nan(enum.IntEnum):
    NEVER, IF_A_ROW_IS_EMPTY, MAYBE = range(3)
    """A softmax gives NaN for a row whose scores are all -inf. Each call can check that there is none."""


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    nan: Nan = Nan.NEVER

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def is_finite(self) -> bool:
        return self.magnitude < math.inf and self.nan is not Nan.MAYBE


def any_of(dtype: str) -> Interval:
    low, high = type_range(dtype)
    return Interval(float(low), float(high), Nan.MAYBE if is_float(dtype) else Nan.NEVER)


def as_stored(values: Interval, dtype: str) -> Interval:
    """In a type: floats overflow to infinity and underflow to 0, and integers wrap."""
    if is_float(dtype):
        with np.errstate(all="ignore"):
            ends = np.array([values.low, values.high]).astype(getattr(ml_dtypes, dtype, dtype))
        return Interval(float(ends[0]), float(ends[1]), values.nan)
    whole = any_of(dtype)
    if values.nan or not whole.low <= values.low <= values.high <= whole.high:
        return whole
    return Interval(math.floor(values.low), math.ceil(values.high))


def interval_of(value: Scalar, count: Index, of_load: Callable[[Load], Interval]) -> Interval:
    """`count` is the number of terms in each fold."""
    known: dict[Term, Interval] = {}
    for term in walk([value], lambda term: isinstance(term, Apply | Fold | Checked)):
        assert isinstance(term, Scalar)
        found = None
        if isinstance(term, Load):
            found = of_load(term)
        elif isinstance(term, Constant) and term.value == term.value:
            found = Interval(term.value, term.value)
        elif isinstance(term, IndexValue):
            found = Interval(*term.index.interval)
        elif isinstance(term, Checked):
            found = known[term.value]
        elif isinstance(term, Fold):
            found = _of_fold(term, known[term.operand], count)
        elif isinstance(term, Apply):
            with np.errstate(all="ignore"):
                found = _of_operation(term, [known[each] for each in term.operands])
        known[term] = any_of(term.dtype) if found is None else as_stored(found, term.dtype)
    return known[value]


def _of_fold(fold: Fold, each: Interval, count: Index) -> Interval | None:
    fewest, most = count.interval
    if fold.op == "add":
        scale = min(most, MAX_ELEMENTS) * (SLACK if is_float(fold.dtype) else 1)
        total = as_stored(Interval(min(each.low * scale, 0), max(each.high * scale, 0), each.nan), fold.dtype)
        cancels = total.low == -math.inf and total.high == math.inf
        return replace(total, nan=Nan.MAYBE) if cancels else total
    if fold.op == "mul":
        return None
    empty = each.low if fewest else fold.identity.value  # type: ignore[attr-defined]
    return Interval(min(each.low, empty), max(each.high, empty), each.nan)


def _of_operation(term: Apply, operands: Sequence[Interval]) -> Interval | None:
    op, a, b, nan = term.op, operands[0], operands[-1], max(each.nan for each in operands)
    if op == "select":
        return _of_choice(term, *operands)
    if op == "cast" and term.dtype == "bool":
        return Interval(not a.has_zero, bool(a.magnitude or nan))
    if op == "cast" or op.startswith("round_"):
        return as_stored(a, op.removeprefix("round_") if op != "cast" else term.dtype)
    if op in _RISING:
        low, high = (float(_RISING[op](end)) for end in (a.low, a.high))
        return None if math.isnan(low) or math.isnan(high) else Interval(low, high, nan)
    if op in ("sin", "cos"):
        return Interval(-1, 1, nan if a.magnitude < math.inf else Nan.MAYBE)
    if op == "fabs" or (op == "mul" and len(set(term.operands)) == 1):
        low, power = 0 if a.has_zero else min(abs(a.low), abs(a.high)), 1 + (op == "mul")
        return Interval(*np.power([low, a.magnitude], power, dtype=float), nan)  # type: ignore[call-arg]
    if op in ("min", "max", "and", "or"):
        pick = min if op in ("min", "and") else max
        return Interval(pick(a.low, b.low), pick(a.high, b.high), nan)
    if op in ("lt", "le", "eq", "not", "isnan"):
        return _of_test(op, a, b) if not nan else None
    if op == "pow" and a.low > 0 and b.low == b.high:
        return Interval(*sorted(np.power([a.low, a.high], b.low)), nan)  # type: ignore[call-arg]
    return _of_arithmetic(op, a, b, nan) if op in _ARITHMETIC else None


def _of_arithmetic(op: str, a: Interval, b: Interval, nan: Nan) -> Interval | None:
    corners = _ARITHMETIC[op].outer([float(a.low), float(a.high)], [float(b.low), float(b.high)])
    meets_zero = any(x.has_zero and y.magnitude == math.inf for x, y in ((a, b), (b, a)))
    if np.isnan(corners).any() or (op == "mul" and meets_zero) or (op == "div" and b.has_zero):
        return None
    return Interval(corners.min(), corners.max(), nan)


def _of_test(op: str, a: Interval, b: Interval) -> Interval:
    """Whether it holds always, and whether it may hold."""
    meet = a.low <= b.high and b.low <= a.high
    return Interval(
        *{
            "lt": (a.high < b.low, a.low < b.high),
            "le": (a.high <= b.low, a.low <= b.high),
            "eq": (a.low == a.high == b.low == b.high, meet),
            "not": (not a.high, not a.low),
            "isnan": (False, False),
        }[op]
    )


def _of_choice(term: Apply, test: Interval, first: Interval, second: Interval) -> Interval:
    if test.low == test.high:
        return first if test.low else second
    condition = term.operands[0]
    if isinstance(condition, Apply) and condition.op == "isnan" and condition.operands[0] is term.operands[2]:
        second = replace(second, nan=Nan.NEVER)
    return Interval(min(first.low, second.low), max(first.high, second.high), max(first.nan, second.nan))
