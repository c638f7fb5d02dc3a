"""Interval arithmetic whose ends are expressions, to be computed as a model runs. NaN stands for no bound."""

from __future__ import annotations

import math
from collections.abc import Sequence

from relay_passes.expr.scalar import (
    Apply,
    IndexValue,
    Scalar,
    apply,
    cast,
    combine,
    constant,
    is_float,
    select,
)

Bounds = tuple[Scalar, Scalar]
"""The least and the greatest value. Of a condition: whether it holds everywhere, and whether it may hold."""

NAN = constant(math.nan, "float32")
VANISHES = -105.4  # the exp of anything lower is 0 in float32
_RISING = ("tanh", "sigmoid", "erf", "atan", "exp", "round_float16", "round_bfloat16")


def poisoned(low: Scalar, high: Scalar) -> Bounds:
    """+inf may meet -inf later, so it counts as NaN."""
    sound = (high < math.inf) & (low <= high)
    return select(sound, low, cast(NAN, low.dtype)), select(sound, high, cast(NAN, low.dtype))


def bounds_of(term: Apply, operands: Sequence[Bounds]) -> Bounds | None:
    """The bounds of an operation from those of its operands, or None if there is no rule for it."""
    op, (low, high) = term.op, operands[0]
    if op in ("and", "or"):
        return apply(op, low, operands[1][0]), apply(op, high, operands[1][1])
    if op == "not":
        return ~high, ~low
    if op == "cast" and term.dtype == "float32" and _is_bounded(term.operands[0]):
        return cast(low, term.dtype), cast(high, term.dtype)
    if term.dtype != "float32":
        return None
    if op == "select":
        first, second = (
            select(low, a, select(high, apply(extreme, a, b), b))
            for extreme, a, b in zip(("min", "max"), *operands[1:], strict=True)
        )
        return first, second
    if op in _RISING:
        return poisoned(term.rebuild([low]), term.rebuild([high]))  # type: ignore[arg-type]
    if op == "fabs":
        return poisoned(combine("max", [low, -high, constant(0, "float32")]), apply("max", -low, high))
    if op in ("add", "sub", "mul", "min", "max") or (op == "div" and operands[1][0] is operands[1][1]):
        corners = list(dict.fromkeys(apply(op, a, b) for a in operands[0] for b in operands[1]))
        return poisoned(combine("min", corners), combine("max", corners))
    return None


def _is_bounded(term: Scalar) -> bool:
    """Other integers have no NaN to say that they lack a bound."""
    return term.dtype == "bool" or is_float(term.dtype) or isinstance(term, IndexValue)
