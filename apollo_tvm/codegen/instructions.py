"""TIR for each scalar operation, on scalars or vectors.

Nodes are built with TIR's constructors, not its operators, which fold `x * 0` to 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.errors import BAD_INDEX
from relay_passes.expr.index import Quotient
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import MATH_FUNCTIONS, bytes_of, is_float

Expr = Any
Name = Callable[[Expr], Expr]
"""Binds an expression to a variable, so that it can be used twice."""

_NODES = {
    "add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div,
    "lt": tirx.LT, "le": tirx.LE, "eq": tirx.EQ, "and": tirx.And, "or": tirx.Or, "not": tirx.Not,
    "min": tirx.Min, "max": tirx.Max, "select": tirx.Select,
    "bitwise_and": tirx.BitwiseAnd, "bitwise_or": tirx.BitwiseOr, "bitwise_xor": tirx.BitwiseXor,
    "bitwise_not": tirx.BitwiseNot, "shift_left": tirx.LShift, "shift_right": tirx.RShift,
    # `clamp_low(bound, x)` is one instruction, and keeps a NaN only in `x`.
    "clamp_low": tirx.Max, "clamp_high": tirx.Min,
}  # fmt: skip
_ON_BOOL = {
    "add": "or", "max": "or", "bitwise_or": "or", "mul": "and", "min": "and", "bitwise_and": "and",
}  # fmt: skip


def vector_type(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"{dtype}x{width}"


def split_type(expr: Expr) -> tuple[str, int]:
    dtype, _, width = dtype_of(expr).partition("x")
    return dtype, int(width or 1)


def spread(expr: Expr, width: int) -> Expr:
    return expr if split_type(expr)[1] == width else tirx.Broadcast(expr, width)


def number(value: Any, dtype: str, width: int = 1) -> Expr:
    if is_float(dtype):
        return spread(tirx.FloatImm(dtype, value), width)
    if value >= 2**63:
        return spread(tirx.reinterpret(dtype, tirx.IntImm("int64", value - 2**64)), width)
    return _integer(int(value), dtype, width)


@lru_cache(maxsize=4096)
def _integer(value: int, dtype: str, width: int) -> Expr:
    return spread(tirx.IntImm(dtype, value), width)


def lanes(vector: Expr, picks: Sequence[int]) -> Expr:
    return tirx.Shuffle([vector], list(picks))


def convert(value: Expr, dtype: str) -> Expr:
    source, width = split_type(value)
    if dtype == "bool" and source != dtype:
        return tirx.Not(tirx.EQ(value, number(0, source, width)))
    if source == "bool":
        return tirx.Select(value, number(1, dtype, width), number(0, dtype, width))
    return value if source == dtype else tirx.Cast(vector_type(dtype, width), value)


def singles_from_int64(vector: Expr, name: Name) -> Expr:
    """Before AVX-512, such lanes are converted one by one. Most are positions or counts, and fit 32 bits."""
    raised = _wrapping("add", "uint64", [vector, number(1 << 31, "int64", split_type(vector)[1])])
    all_fit = tirx.LT(llvm_intrinsic("llvm.vector.reduce.or", "uint64", raised), number(1 << 32, "uint64"))
    return tirx.if_then_else(
        all_fit, convert(convert(vector, "int32"), "float32"), convert(vector, "float32")
    )


def reinterpret(value: Expr, dtype: str, width: int | None = None) -> Expr:
    """`width` is for a result with other lanes than the value's."""
    return tirx.call_intrin(vector_type(dtype, width or split_type(value)[1]), "tirx.reinterpret", value)


def storage_type(dtype: str) -> str:
    return {"bool": "uint8", "bfloat16": "uint16"}.get(dtype, dtype)


def from_storage(value: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":
        wide = tirx.LShift(convert(value, "uint32"), number(16, "uint32", split_type(value)[1]))
        return reinterpret(wide, "float32")
    return convert(value, "float32" if dtype == "float16" else dtype)


def upper_half(value: Expr) -> Expr:
    """The bfloat16 bits of a float32 that needs no rounding."""
    whole = reinterpret(value, "uint32")
    return convert(tirx.RShift(whole, number(16, "uint32", split_type(value)[1])), "uint16")


def to_storage(value: Expr, dtype: str) -> Expr:
    if dtype != "bfloat16":
        return convert(value, storage_type(dtype))

    def bits(value_: int) -> Expr:
        return number(value_, "uint32", split_type(value)[1])

    whole = reinterpret(value, "uint32")
    to_even = tirx.Add(tirx.BitwiseAnd(tirx.RShift(whole, bits(16)), bits(1)), bits(0x7FFF))
    rounded = tirx.Select(_is_nan(value), bits(0x7FC0), tirx.RShift(tirx.Add(whole, to_even), bits(16)))
    return convert(rounded, "uint16")


def instruction(op: str, dtype: str, operands: Sequence[Expr], name: Name, wraps: bool = True) -> Expr:
    """`op` on operands that are all variables or constants of one width."""
    first = operands[0]
    source, width = split_type(first)
    if source == "bool" and op in _ON_BOOL:
        op = _ON_BOOL[op]
    elif source == "bool" and op in ("lt", "le", "eq"):
        operands = [convert(operand, "uint8") for operand in operands]
    if op in ("min", "max") and is_float(dtype):
        return tirx.Select(_is_nan(first), first, _NODES[op](*operands))
    if op in ("div", "mod", "floordiv", "floormod") and not is_float(dtype):
        return _integer_division(op, operands[0], operands[1], name)
    if wraps and op in ("add", "sub", "mul") and dtype in ("int32", "uint32", "int64", "uint64"):
        return _wrapping(op, dtype, operands)
    if op in _NODES:
        return _NODES[op](*operands)
    if op in ("cast", "reinterpret"):
        return (convert if op == "cast" else reinterpret)(first, dtype)
    if op.startswith("round_"):
        half = op.removeprefix("round_")
        return from_storage(to_storage(first, half), half)
    if op == "scalef":
        extra = first, tirx.IntImm("int16", -1), tirx.IntImm("int32", 4)
        return llvm_intrinsic("llvm.x86.avx512.mask.scalef.ps.512", "float32x16", *operands, *extra)
    if op == "sigmoid":
        one, exp = (
            number(1, dtype, width),
            _library_call("exp", [name(tirx.Mul(first, number(-1, dtype, width)))]),
        )
        return tirx.Div(one, tirx.Add(one, exp))
    if op in MATH_FUNCTIONS or op == "mod":
        return _library_call("fmod" if op == "mod" else op, operands)
    family = "prim" if op == "ceil" else "tirx"
    return tirx.call_intrin(vector_type(dtype, width), f"{family}.{op}", *operands)


def llvm_intrinsic(name: str, dtype: Any, *operands: Expr) -> Expr:
    """A call of one of LLVM's intrinsics that have no side effects."""
    callee, number = _intrinsic(name)
    return tvm.ir.Call(callee, [number, *operands], ret_ty=dtype)


@cache
def _intrinsic(name: str) -> tuple[tvm.ir.Op, Expr]:
    call = tirx.call_llvm_pure_intrin("int32", name)
    return call.op, call.args[0]


def rounded(product: Expr) -> Expr:
    """Keeps LLVM from making it part of an FMA, which it would do in one kernel and not in another."""
    return llvm_intrinsic("llvm.arithmetic.fence", dtype_of(product), product)


def fenced(integers: Expr) -> Expr:
    """Hides from LLVM how they were computed. Its fence takes floats, so they must fill whole words."""
    dtype, width = split_type(integers)
    words = reinterpret(integers, "float32", width * bytes_of(dtype) // 4)
    return reinterpret(rounded(words), dtype, width)


def across_lanes(op: str, vector: Expr, name: Name) -> Expr:
    dtype, width = split_type(vector)
    if op == "or" and width > 1:
        return llvm_intrinsic("llvm.vector.reduce.or", "bool", vector)
    if op in ("max", "min") and is_float(dtype):
        quick = across_lanes("clamp_low" if op == "max" else "clamp_high", vector, name)
        bits = llvm_intrinsic("llvm.vector.reduce.or", "bool", _is_nan(vector))
        return tirx.Select(bits, number(math.nan, dtype), quick)
    while width > 1:
        width //= 2
        halves = [name(lanes(vector, range(start, start + width))) for start in (0, width)]
        vector = name(instruction(op, dtype, halves, name))
    return vector


def table_entry(entries: Sequence[float], numbers: Expr) -> Expr:
    table = tirx.Shuffle([number(entry, "float32") for entry in entries], list(range(len(entries))))
    width = split_type(numbers)[1]
    full = (
        spread(numbers, 16) if width in (1, 16) else tirx.Shuffle([numbers] * (16 // width), list(range(16)))
    )
    found = llvm_intrinsic("llvm.x86.avx512.permvar.sf.512", "float32x16", table, full)
    return found if width == 16 else lanes(found, range(width))


def floor_divide(term: Quotient, numerator: Expr, denominator: Expr) -> Expr:
    dtype, width = split_type(numerator)
    one = number(1, dtype, width)
    if term.denominator.value is None:  # a size may be 0, and then nothing uses the result
        denominator = tirx.Max(denominator, one)
    if term.numerator.never_negative:
        return convert(tirx.Div(convert(numerator, "u" + dtype), convert(denominator, "u" + dtype)), dtype)
    negative = tirx.LT(numerator, number(0, dtype, width))
    return tirx.Div(
        tirx.Select(negative, tirx.Add(tirx.Sub(numerator, denominator), one), numerator), denominator
    )


def divide_by_reciprocal(term: Quotient, numerator: Expr, denominator: Expr) -> Expr:
    """The reciprocal of a size leaves the loops, and a product is several times as fast as a division.

    With a half added, the quotient is further from a whole number than two roundings can move it.
    """
    reciprocal = number(1, "float64") / convert(tirx.Max(denominator, number(1, "int64")), "float64")
    quick = tirx.Cast("int64", (convert(numerator, "float64") + number(0.5, "float64")) * reciprocal)
    is_exact = tirx.LT(convert(numerator, "uint64"), number(1 << 48, "uint64"))
    return tirx.if_then_else(is_exact, quick, floor_divide(term, numerator, denominator))


def divide_size(division: tirx.FloorDiv) -> tirx.Div:
    """Only sizes still have a floor division, and their divisor is never negative."""
    a, b = division.a, tirx.max(division.b, 1)
    return tirx.Div(tirx.Select(a < 0, a - b + 1, a), b)


def index_error(unless: Expr) -> tirx.Stmt:
    return error_unless(unless, BAD_INDEX, "IndexError")


def error_unless(fine: Expr, message: str, kind: str = "InputError") -> tirx.Stmt:
    # The condition comes first, whatever the Python signature says.
    return tirx.AssertStmt(fine, tvm.ir.StringImm(kind), [tvm.ir.StringImm(message)])


def _is_nan(value: Expr) -> Expr:
    return tirx.call_intrin(vector_type("bool", split_type(value)[1]), "tirx.isnan", value)


def _library_call(function: str, operands: Sequence[Expr]) -> Expr:
    """TVM would expand some of these into formulas that overflow or cancel."""
    dtype, width = split_type(operands[0])
    if width > 1:
        calls = [_library_call(function, [lanes(operand, [n]) for operand in operands]) for n in range(width)]
        return tirx.Shuffle(calls, list(range(width)))
    return tirx.call_pure_extern(dtype, function + "f" * (dtype == "float32"), *operands)


def _wrapping(op: str, dtype: str, operands: Sequence[Expr]) -> Expr:
    """TVM promises LLVM that these never overflow. At twice the width they do not, and LLVM narrows them."""
    signed, wide = dtype.removeprefix("u"), "int64" if dtype.endswith("32") else "int128"
    return convert(_NODES[op](*(convert(convert(operand, signed), wide) for operand in operands)), dtype)


def _integer_division(op: str, a: Expr, b: Expr, name: Name) -> Expr:
    """Never traps, since a check reports a divisor of 0 only later. The lowest integer over -1 wraps."""
    dtype, width = split_type(a)
    zero, one = number(0, dtype, width), number(1, dtype, width)
    by_zero = name(tirx.EQ(b, zero))
    signed = not dtype.startswith("u")
    by_minus_one = name(tirx.EQ(b, number(-1, dtype, width))) if signed else by_zero
    divisor = name(tirx.Select(tirx.Or(by_zero, by_minus_one), one, b))
    if width > 1 and not dtype.endswith(
        "64"
    ):  # vectors cannot divide integers, and float64 is exact for these
        quotient = name(convert(tirx.Div(convert(a, "float64"), convert(divisor, "float64")), dtype))
        remainder = name(tirx.Sub(a, tirx.Mul(quotient, divisor)))
    else:
        quotient, remainder = name(tirx.Div(a, divisor)), name(tirx.Mod(a, divisor))
    if op.startswith("floor") and signed:
        opposite = tirx.And(tirx.LT(tirx.BitwiseXor(remainder, b), zero), tirx.NE(remainder, zero))
        quotient = tirx.Select(opposite, tirx.Sub(quotient, one), quotient)
        remainder = tirx.Select(opposite, tirx.Add(remainder, b), remainder)
    if op.endswith("mod"):
        return remainder
    negated = tirx.Add(tirx.BitwiseNot(a), one)
    return tirx.Select(by_zero, zero, tirx.Select(by_minus_one, negated, quotient))
