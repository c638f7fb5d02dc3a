"""exp and its kin, in float32."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from apollo_tvm.targets.cpu.codegen.functions.steps import (
    at_least,
    at_most,
    horner,
    magnitude,
    seen_as,
    shifted,
    with_sign_of,
)
from apollo_tvm.targets.cpu.codegen.lanes import Table, width_of
from relay_passes.expr.bounds import VANISHES
from relay_passes.expr.ranges import floor_of, value_range
from relay_passes.expr.scalar import Apply, Scalar, apply, cast, constant, fma, select
from relay_passes.expr.term import Term, substitute

# fmt: off
# (e^r - 1) / r, for |r| < ln(2) / 2
_EXPM1 = (0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)
# (e^r - 1 - r) / r², likewise
_EXPM1_TAIL = (0.49999997, 0.16666546, 0.04166743, 0.008366263, 0.00138711)
# (log(1 + r) - r) / r², for |r| < 1/3
_LOG1P = (-0.49999937, 0.33333197, -0.2500782, 0.20011169, -0.16415961, 0.13995807, -0.1538854, 0.14026357)
# erf(x) / x in powers of x², for |x| < 1
_ERF = (1.1283791, -0.37612325, 0.112801805, -0.026711317, 0.004917558, -0.00056314445)
# erfc(x)^(-1/8), for 1 < x < 4
_ERFC_ROOT = (
    0.99648696, 0.15921056, 0.049417157, 0.07373616, -0.033030998, 0.017750738, -0.0040021613, 0.0005436673,
)
# fmt: on
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # the first has 9 bits, so n times it is exact
_ERF_STEP = 17 / 64
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_BIAS = 127
_HEADROOM = 25  # 2^n is taken so many places higher, so that it is normal wherever the result is not 0


def exp(x: Scalar, avx512: bool) -> Scalar:
    rounded, n, r = _reduced(at_most(x, 89), 2 * _BIAS)
    mantissa = horner(r, (1, *_EXPM1))
    if avx512 and width_of(x) == 16:
        return apply("scalef", mantissa, n)
    # Two factors, because 2^n alone may be subnormal or infinite when the product is not.
    bits = seen_as(rounded, "uint32")
    first = shifted("shift_left", shifted("shift_right", bits, 1), 23)
    return mantissa * seen_as(first, "float32") * seen_as(shifted("shift_left", bits, 23) - first, "float32")


def decay(x: Scalar) -> Scalar:
    """`exp`, to the bit and in two thirds of the instructions, of an x that is not positive."""
    rounded, _, r = _reduced(x, _BIAS + _HEADROOM)
    return horner(r, [c * 2.0**-_HEADROOM for c in (1, *_EXPM1)]) * _power_of_two(rounded)


def _reduced(x: Scalar, bias: int) -> tuple[Scalar, Scalar, Scalar]:
    """For `x = n ln(2) + r`: a number whose low bits are `n + bias`, n, and r. The bias must be even."""
    x = at_least(x, VANISHES)  # there the power of two is 0, so a masked score makes no slow subnormal
    rounded = fma(x, 1 / math.log(2), ROUNDER + bias)
    n = rounded - (ROUNDER + bias)
    return rounded, n, fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _power_of_two(rounded: Scalar) -> Scalar:
    return seen_as(shifted("shift_left", seen_as(rounded, "uint32"), 23), "float32")


def tanh(x: Scalar) -> Scalar:
    """`m / (m + 2)`, where `m = e^(2|x|) - 1`. The powers of 2 are taken out of the coefficients."""
    size = at_most(magnitude(x), 10)
    rounded = fma(size, 2 / math.log(2), ROUNDER + _BIAS)
    r = fma(rounded - (ROUNDER + _BIAS), -math.log(2) / 2, size)
    half = fma(r * r, horner(r, [c * 2 ** (n + 1) for n, c in enumerate(_EXPM1_TAIL)]), r)
    scale = _power_of_two(rounded)
    half = fma(half, scale, fma(scale, 0.5, -0.5))
    return with_sign_of(x, half / (half + 1))


def sigmoid(x: Scalar) -> Scalar:
    small = decay(-magnitude(x))
    return select(x < 0, small, constant(1, "float32")) / (small + 1)


def log(x: Scalar) -> Scalar:
    """`n ln(2) + log(1 + r)`, where `x = 2^n (1 + r)` and `1 + r` lies in [2/3, 4/3]."""
    subnormal = x < 2.0**-126
    bits = seen_as(select(subnormal, x * 2.0**23, x), "uint32")
    exponent = apply("bitwise_and", bits - 0x3F2AAAAB, constant(0xFF800000, "uint32"))
    r = seen_as(bits - exponent, "float32") - 1
    n = cast(shifted("shift_right", seen_as(exponent, "int32"), 23), "float32")
    n = select(subnormal, n - 23, n)
    finite = fma(n, math.log(2), fma(r * r, horner(r, _LOG1P), r))
    at_most_zero = select(x < 0, constant(math.nan, "float32"), constant(-math.inf, "float32"))
    return select(x <= 0, at_most_zero, select(x < math.inf, finite, x))


def erf(x: Scalar) -> Scalar:
    power = horner(at_most(apply("fabs", x), 4), _ERFC_ROOT)
    for _ in range(3):
        power *= power
    large = apply("copysign", 1 - 1 / power, x)
    return select(x * x < 1, x * horner(x * x, _ERF), large)


def piecewise_erf(x: Scalar) -> Scalar:
    """A quintic around the nearest of 16 points. At the last one, erf rounds to 1."""
    size = at_most(apply("fabs", x), 15 * _ERF_STEP)
    rounded = fma(size, 1 / _ERF_STEP, ROUNDER)
    distance = fma(rounded - ROUNDER, -_ERF_STEP, size)
    result, *lower = (Table(entries, seen_as(rounded, "int32")) for entries in reversed(_erf_tables()))
    value: Scalar = result
    for coefficient in lower:
        value = fma(value, distance, coefficient)
    return apply("copysign", value, x)


@cache
def _erf_tables() -> list[tuple[float, ...]]:
    """For each power, its coefficient in each piece, by interpolation at Chebyshev's nodes."""
    nodes = np.polynomial.chebyshev.chebpts1(6) * _ERF_STEP / 2
    values = [[math.erf(piece * _ERF_STEP + node) for piece in range(16)] for node in nodes]
    coefficients = np.polynomial.polynomial.polyfit(nodes, values, 5)
    coefficients[::2, 0] = 0  # erf is odd
    return [tuple(row) for row in coefficients.tolist()]


def small_rounding(term: Term) -> Term:
    """For `rewrite`. An addition rounds as quantizing does, and leaves the integer in the low bits."""
    whole = (
        term.operands[0] if isinstance(term, Apply) and (term.op, term.dtype) == ("cast", "int32") else None
    )
    if not isinstance(whole, Apply) or (whole.op, whole.dtype) != ("nearbyint", "float32"):
        return term
    if max(map(abs, value_range(whole))) >= 2**22:
        return term
    rounded = seen_as(_rescaled_at_once(whole.operands[0]) + 1.5 * 2**23, "int32")
    return rounded - int(np.float32(1.5 * 2**23).view(np.int32))


def _rescaled_at_once(steps: Scalar) -> Scalar:
    """An integer sum that is quantized again takes its scale and its bias in one FMA."""
    floored = steps.operands[0] if isinstance(steps, Apply) and steps.op == "min" else None
    match scaled := floored.operands[1] if isinstance(floored, Apply) and floor_of(floored) else None:
        case Apply(op="add", operands=(Apply(op="mul", operands=(Apply(op="cast") as total, scale)), bias)):
            return substitute([steps], {scaled: fma(total, scale, bias)})[0]
    return steps
