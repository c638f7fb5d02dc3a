"""Trigonometric functions and their inverses, in float32."""

from __future__ import annotations

import math

from apollo_tvm.targets.cpu.codegen.functions.single import ROUNDER
from apollo_tvm.targets.cpu.codegen.functions.steps import horner, magnitude, seen_as, shifted, with_sign_of
from apollo_tvm.targets.cpu.codegen.lanes import Patched
from relay_passes.expr.scalar import Scalar, apply, constant, fma, select

# fmt: off
# (sin(x) - x) / x³ in powers of x², for |x| < 1.62
_SIN = (-0.16666658, 0.008333025, -0.00019806193, 2.5976926e-06)
# (atan(x) - x) / x³ in powers of x², for |x| < 1
_ATAN = (
    -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598,
)
# (asin(x) - x) / x³ in powers of x², for |x| < 1/2
_ASIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)
# fmt: on
_PI_PARTS = (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15)
_FAR = 2.0**18  # past this, three parts of π are too few


def sin(x: Scalar) -> Scalar:
    return Patched(magnitude(x) > _FAR, _sine(x), "sin", (x,))


def cos(x: Scalar) -> Scalar:
    return Patched(magnitude(x) > _FAR, _wave(magnitude(x), 0.5), "cos", (x,))


def tan(x: Scalar) -> Scalar:
    return Patched(magnitude(x) > _FAR, _sine(x) / _wave(magnitude(x), 0.5), "tan", (x,))


def _sine(x: Scalar) -> Scalar:
    sign = apply("bitwise_and", seen_as(x, "uint32"), constant(1 << 31, "uint32"))
    return _flipped(_wave(magnitude(x), 0), sign)


def _wave(x: Scalar, phase: float) -> Scalar:
    """`sin(x + phase π)`, which is `±sin(r)` for `x + phase π = n π + r`."""
    rounded = fma(x, 1 / math.pi, phase) + ROUNDER if phase else fma(x, 1 / math.pi, ROUNDER)
    turns, r = rounded - ROUNDER - phase if phase else rounded - ROUNDER, x
    for part in _PI_PARTS:
        r = fma(turns, -part, r)
    return _flipped(_odd(r, _SIN), shifted("shift_left", seen_as(rounded, "uint32"), 31))


def _flipped(x: Scalar, sign: Scalar) -> Scalar:
    return seen_as(apply("bitwise_xor", seen_as(x, "uint32"), sign), "float32")


def _odd(x: Scalar, coefficients: tuple[float, ...]) -> Scalar:
    return fma(x * x * x, horner(x * x, coefficients), x)


def atan(x: Scalar) -> Scalar:
    size = magnitude(x)
    angle = _odd(select(size > 1, 1 / size, size), _ATAN)
    return with_sign_of(x, select(size > 1, math.pi / 2 - angle, angle))


def _small_asin(x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether |x| < 1/2; and then asin(|x|), or else half of acos(|x|)."""
    size = magnitude(x)
    small, square = size < 0.5, fma(size, -0.5, 0.5)
    root, square = select(small, size, apply("sqrt", square)), select(small, x * x, square)
    return small, fma(root * square, horner(square, _ASIN), root)


def asin(x: Scalar) -> Scalar:
    small, angle = _small_asin(x)
    return with_sign_of(x, select(small, angle, fma(angle, -2, math.pi / 2)))


def acos(x: Scalar) -> Scalar:
    small, angle = _small_asin(x)
    large = select(x < 0, fma(angle, -2, math.pi), angle + angle)
    return select(small, math.pi / 2 - with_sign_of(x, angle), large)
