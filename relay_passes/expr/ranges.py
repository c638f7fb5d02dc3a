"""The values that an expression can take, which say how narrow a type can hold it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from relay_passes.expr.index import Interval
from relay_passes.expr.scalar import Apply, Constant, Passed, Scalar, apply, cast, constant, is_float
from relay_passes.expr.term import Term, walk

SMALL_WEIGHT = 64  # up to here, two products with a byte fit 16 bits


def type_range(dtype: str) -> Interval:
    if is_float(dtype):
        return -math.inf, math.inf
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def fits(value: Scalar, dtype: str) -> bool:
    return _is_inside(value_range(value), dtype)


def may_overflow(value: Scalar) -> bool:
    return value_range(value) == type_range(value.dtype)


@lru_cache(maxsize=1024)
def value_range(value: Scalar) -> Interval:
    """NaN is left aside."""
    known: dict[Term, Interval] = {}
    for term in walk([value], lambda term: isinstance(term, Apply)):
        assert isinstance(term, Scalar)
        found = (term.value, term.value) if isinstance(term, Constant) else None
        if isinstance(term, Passed):
            found = term.low, term.high
        elif isinstance(term, Apply):
            found = _of_operation(term, [known[each] for each in term.operands])
            if found and (bound := floor_of(term)):
                found = known[bound][0], found[1]
        known[term] = found if found and _is_inside(found, term.dtype) else type_range(term.dtype)
    return known[value]


def floor_of(term: Term) -> Scalar | None:
    """The `low` of `x if low < x else low`, which is a maximum that replaces NaN too."""
    if not isinstance(term, Apply) or term.op != "select":
        return None
    test, x, low = term.operands
    above = apply("lt", low, x)
    as_tvm_writes_it = apply("lt", constant(0, "int64"), cast(above, "int64"))
    return low if test in (above, as_tvm_writes_it) else None


def _of_operation(term: Apply, operands: Sequence[Interval]) -> Interval | None:
    if term.op == "cast" and not is_float(term.dtype):
        low, high = operands[0]
        return (
            (math.trunc(low), math.trunc(high))
            if math.isfinite(high - low) and term.dtype != "bool"
            else None
        )
    if term.op == "nearbyint" and math.isfinite(operands[0][1] - operands[0][0]):
        return round(operands[0][0]), round(operands[0][1])
    if len(operands) < 2:
        return None
    (a, b), (c, d) = operands[-2:]
    if term.op in ("select", "min", "max"):
        return {"select": (min(a, c), max(b, d)), "min": (min(a, c), min(b, d))}.get(
            term.op, (max(a, c), max(b, d))
        )
    if is_float(term.dtype):
        return None
    if term.op == "mul":
        return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
    if term.op == "bitwise_and" and c >= 0:
        return 0, d
    return {"add": (a + c, b + d), "sub": (a - d, b - c)}.get(term.op)


def _is_inside(values: Interval, dtype: str) -> bool:
    low, high = type_range(dtype)
    return low <= values[0] and values[1] <= high


def recast(value: Scalar, dtype: str) -> Scalar:
    """`cast`, without the casts before it that change nothing."""
    while isinstance(value, Apply) and value.op == "cast" and not is_float(value.dtype):
        (source,) = value.operands
        truncates = is_float(source.dtype) and (is_float(dtype) or not fits(source, dtype))
        if truncates or "bool" in (value.dtype, dtype) or not fits(source, value.dtype):
            break
        value = source
    return cast(value, dtype)


def without_idle_casts(term: Term) -> Term:
    """For `rewrite`. A value that is quantized and dequantized at once then never leaves its 32-bit lanes."""
    if not isinstance(term, Apply) or term.op != "cast":
        return term
    return recast(term.operands[0], term.dtype)
