"""TIR for an instruction that sums groups of narrow products."""

from __future__ import annotations

from functools import reduce

from tvm import tirx

from apollo_tvm.codegen.instructions import (
    Expr,
    Name,
    convert,
    fenced,
    lanes,
    llvm_intrinsic,
    number,
    reinterpret,
    split_type,
    spread,
    vector_type,
)
from apollo_tvm.targets.cpu.codegen.float_pairs import float_pairs
from apollo_tvm.targets.cpu.dots import Dot


def dotted(dot: Dot, total: Expr, left: Expr, right: Expr, name: Name) -> Expr:
    """The group of `left` is one 32-bit word, so a load broadcasts it."""
    width = split_type(total)[1]
    if dot.in_lanes:
        repeated = tirx.Shuffle([left] * (width // dot.group), list(range(width)))
        return _call("llvm.fmuladd", dot.total, width, repeated, right, total)
    if dot.left == "bfloat16":
        return float_pairs(dot, total, left, spread(right, 2 * width), name)
    wide, right = width * dot.group, spread(right, width * dot.group)
    left = reinterpret(tirx.Broadcast(reinterpret(left, "int32", 1), width), dot.left, wide)
    if dot.intrinsic is None:
        products = name(tirx.Mul(convert(left, dot.total), convert(right, dot.total)))
        return reduce(tirx.Add, (lanes(products, range(n, wide, dot.group)) for n in range(dot.group)), total)
    left, right = (right, left) if dot.swapped else (left, right)
    if dot.accumulates:
        return _call(dot.intrinsic, dot.total, width, total, left, right)
    if not dot.pairs_first:
        return _kept_apart(tirx.Add(total, _call(dot.intrinsic, dot.total, width, left, right)), width)
    pairs = _call(dot.pairs_first, "int16", 2 * width, left, right)
    if dot.in_halves:
        return _kept_apart(tirx.Add(reinterpret(total, "int16", 2 * width), pairs), width)
    return _kept_apart(tirx.Add(total, halves_added(dot, pairs, width)), width)


def halves_added(dot: Dot, halves: Expr, width: int) -> Expr:
    assert dot.intrinsic
    return _call(
        dot.intrinsic,
        dot.total,
        width,
        reinterpret(halves, "int16", 2 * width),
        number(1, "int16", 2 * width),
    )


def _kept_apart(total: Expr, width: int) -> Expr:
    """A fence keeps LLVM from regrouping the sums of an unrolled loop, which spills registers."""
    return reinterpret(fenced(total), "int32", width)


def _call(intrinsic: str, dtype: str, width: int, *operands: Expr) -> Expr:
    return llvm_intrinsic(intrinsic, vector_type(dtype, width), *operands)
