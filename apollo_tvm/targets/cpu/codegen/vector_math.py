"""float32 exp, log, tanh, erf and sigmoid as polynomials, within 4 ulp of the true value.

LLVM would call the C library once per lane. The coefficients are minimax fits, lowest
power first, of the function and on the interval that each name's comment gives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from apollo_tvm.targets.cpu.codegen.lanes import Table, width_of
from relay_passes.expr.scalar import Apply, Scalar, apply, cast, constant, fma, select
from relay_passes.expr.term import Term

# fmt: off
# (e^r - 1) / r, for |r| < ln(2) / 2
_EXPM1 = (0.9999997, 0.49999148, 0.16667637, 0.041898098, 0.008290283)
# (log(1 + r) - r) / r², for |r| < 1/3
_LOG1P = (-0.49999937, 0.33333197, -0.2500782, 0.20011169, -0.16415961, 0.13995807, -0.1538854, 0.14026357)
# (tanh(x) - x) / x³ in powers of x², for |x| < 5/8
_TANH = (-0.3333328, 0.13331442, -0.053739715, 0.020639088, -0.0057049873)
# erf(x) / x in powers of x², for |x| < 1
_ERF = (1.1283791, -0.37612325, 0.112801805, -0.026711317, 0.004917558, -0.00056314445)
# erfc(x)^(-1/8), for 1 < x < 4
_ERFC_ROOT = (
    0.99648696, 0.15921056, 0.049417157, 0.07373616, -0.033030998, 0.017750738, -0.0040021613, 0.0005436673,
)
# fmt: on
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # the first has 9 bits, so n times it is exact
_ERF_STEP = 17 / 64
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def polynomials(avx512: bool) -> Callable[[Term], Term]:
    """A rewrite that replaces calls by polynomials. On one CPU, vectors of every width give the same bits."""

    def exp(x: Scalar) -> Scalar:
        return _exp(_at_most(x, 89), avx512)

    def tanh(x: Scalar) -> Scalar:
        size = apply("fabs", x)
        large = 1 - 2 / (_exp(_at_most(size * 2, 40), avx512) + 1)
        small = fma(size, x * x * _horner(x * x, _TANH), size)
        return apply("copysign", select(size < 0.625, small, large), x)

    def sigmoid(x: Scalar) -> Scalar:
        small = _exp(-apply("fabs", x), avx512)
        return select(x < 0, small, constant(1, "float32")) / (small + 1)

    functions = {"exp": exp, "tanh": tanh, "sigmoid": sigmoid, "log": _log}
    functions["erf"] = _piecewise_erf if avx512 else _erf

    def replace(term: Term) -> Term:
        if isinstance(term, Apply) and term.dtype == "float32" and term.op in functions:
            return functions[term.op](term.operands[0])
        return term

    return replace


def _horner(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = constant(coefficients[-1], "float32")
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _at_most(x: Scalar, bound: float) -> Scalar:
    return apply("min", x, constant(bound, "float32"))


def _as(x: Scalar, dtype: str) -> Scalar:
    return apply("reinterpret", x, dtype=dtype)


def _shift(op: str, x: Scalar, places: int) -> Scalar:
    return apply(op, x, constant(places, x.dtype))


def _exp(x: Scalar, avx512: bool) -> Scalar:
    """For x <= 89: `e^r * 2^n`, where `x = n ln(2) + r`."""
    x = apply("max", x, constant(-104, "float32"))
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    mantissa = _horner(r, (1, *_EXPM1))
    if avx512 and width_of(x) == 16:
        return apply("scalef", mantissa, n)
    # Two factors, because 2^n alone may be subnormal or infinite when the product is not.
    biased = _as(rounded, "uint32") + (254 - 0x4B400000) % 2**32
    half = _shift("shift_right", biased, 1)
    first, second = (_as(_shift("shift_left", part, 23), "float32") for part in (half, biased - half))
    return mantissa * first * second


def _log(x: Scalar) -> Scalar:
    """`n ln(2) + log(1 + r)`, where `x = 2^n (1 + r)` and `1 + r` lies in [2/3, 4/3]."""
    subnormal = x < 2.0**-126
    bits = _as(select(subnormal, x * 2.0**23, x), "uint32")
    exponent = apply("bitwise_and", bits - 0x3F2AAAAB, constant(0xFF800000, "uint32"))
    r = _as(bits - exponent, "float32") - 1
    n = cast(_shift("shift_right", _as(exponent, "int32"), 23), "float32")
    n = select(subnormal, n - 23, n)
    finite = fma(n, math.log(2), fma(r * r, _horner(r, _LOG1P), r))
    at_most_zero = select(x < 0, constant(math.nan, "float32"), constant(-math.inf, "float32"))
    return select(x <= 0, at_most_zero, select(x < math.inf, finite, x))


def _erf(x: Scalar) -> Scalar:
    power = _horner(_at_most(apply("fabs", x), 4), _ERFC_ROOT)
    for _ in range(3):
        power *= power
    large = apply("copysign", 1 - 1 / power, x)
    return select(x * x < 1, x * _horner(x * x, _ERF), large)


def _piecewise_erf(x: Scalar) -> Scalar:
    """A quintic around the nearest of 16 points. At the last one, erf rounds to 1."""
    size = _at_most(apply("fabs", x), 15 * _ERF_STEP)
    rounded = fma(size, 1 / _ERF_STEP, _ROUNDER)
    distance = fma(rounded - _ROUNDER, -_ERF_STEP, size)
    result, *lower = (Table(entries, _as(rounded, "int32")) for entries in reversed(_erf_tables()))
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
