"""Functions of float64, by their series, and those of float32 that need its digits."""

from __future__ import annotations

import math

from apollo_tvm.targets.cpu.codegen.functions.steps import (
    at_least,
    at_most,
    horner,
    magnitude,
    seen_as,
    shifted,
    with_sign_of,
)
from apollo_tvm.targets.cpu.codegen.lanes import Patched
from relay_passes.expr.scalar import Scalar, apply, cast, constant, fma, select

_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_BIAS = 1023
_HEADROOM = 53  # as in float32's exp
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # n times the first is exact
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_TERMS, _TERMS_FOR_SINGLES = 13, 8


def exp(x: Scalar) -> Scalar:
    return Patched(x > 670, _small_exp(x), "exp", (x,))


def _small_exp(x: Scalar, terms: int = _TERMS) -> Scalar:
    scale, r = _reduced(at_least(x, -745.8), _HEADROOM)
    return horner(r, [2.0**-_HEADROOM / math.factorial(n) for n in range(terms + 1)]) * scale


def _reduced(x: Scalar, headroom: int) -> tuple[Scalar, Scalar]:
    """For `x = n ln(2) + r`: 2^(n + headroom), and r."""
    offset = _ROUNDER + _BIAS + headroom
    rounded = fma(x, 1 / math.log(2), offset)
    n = rounded - offset
    scale = seen_as(shifted("shift_left", seen_as(rounded, "uint64"), 52), "float64")
    return scale, fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def tanh(x: Scalar) -> Scalar:
    scale, r = _reduced(at_most(magnitude(x), 20) * 2, 0)
    expm1 = fma(r * r, horner(r, [1 / math.factorial(n) for n in range(2, _TERMS + 1)]), r)
    expm1 = fma(expm1, scale, scale - 1)
    return with_sign_of(x, expm1 / (expm1 + 2))


def sigmoid(x: Scalar) -> Scalar:
    small = _small_exp(-magnitude(x))
    return select(x < 0, small, constant(1, "float64")) / (small + 1)


def log(x: Scalar) -> Scalar:
    return Patched(~((x >= 2.0**-1022) & (x < math.inf)), _normal_log(x, 10), "log", (x,))


def _normal_log(x: Scalar, terms: int) -> Scalar:
    """`n ln(2) + 2 atanh(s)`, where `x = 2^n (1 + s) / (1 - s)`."""
    bits = seen_as(x, "uint64") + ((_BIAS << 52) - _ROOT_OF_HALF)
    biased = apply(
        "bitwise_or", shifted("shift_right", bits, 52), seen_as(constant(2.0**52, "float64"), "uint64")
    )
    n = seen_as(biased, "float64") - (2.0**52 + _BIAS)
    r = seen_as(apply("bitwise_and", bits, constant((1 << 52) - 1, "uint64")) + _ROOT_OF_HALF, "float64") - 1
    s = r / (r + 2)
    rest = s * s * horner(s * s, [2 / (2 * k + 3) for k in range(terms)]) - r
    return fma(n, _LN2_HIGH, fma(s, rest, fma(n, _LN2_LOW, r)))


def power_of_singles(x: Scalar, y: Scalar) -> Scalar:
    size = cast(x, "float64")
    exponent = at_most(cast(y, "float64") * _normal_log(size, 6), 100)
    usual = cast(_small_exp(exponent, _TERMS_FOR_SINGLES), "float32")
    return Patched(~((x > 0) & (x < math.inf) & (magnitude(y) < math.inf)), usual, "pow", (x, y))


def remainder_of_singles(x: Scalar, y: Scalar) -> Scalar:
    """Up to a quotient of 2^24, float64 holds every step exactly."""
    a, b = cast(x, "float64"), cast(y, "float64")
    quotient = a / b
    usual = with_sign_of(x, cast(a - apply("trunc", quotient) * b, "float32"))
    return Patched(~((magnitude(quotient) < 2.0**24) & (magnitude(y) < math.inf)), usual, "fmod", (x, y))
