"""What the polynomials are made of."""

from __future__ import annotations

from collections.abc import Sequence

from relay_passes.expr.scalar import Scalar, apply, constant, fma


def horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def at_most(x: Scalar, bound: float) -> Scalar:
    return apply("min", x, constant(bound, x.dtype))


def at_least(x: Scalar, bound: float) -> Scalar:
    return apply("max", x, constant(bound, x.dtype))


def magnitude(x: Scalar) -> Scalar:
    return apply("fabs", x)


def with_sign_of(x: Scalar, size: Scalar) -> Scalar:
    return apply("copysign", size, x)


def seen_as(x: Scalar, dtype: str) -> Scalar:
    return apply("reinterpret", x, dtype=dtype)


def shifted(op: str, x: Scalar, places: int) -> Scalar:
    return apply(op, x, constant(places, x.dtype))
