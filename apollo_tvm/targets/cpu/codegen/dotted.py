"""TIR for an instruction that sums groups of narrow products."""

from __future__ import annotations

from functools import reduce

from tvm import tirx

from apollo_tvm.codegen.instructions import (
    Expr,
    Name,
    convert,
    lanes,
    number,
    reinterpret,
    rounded,
    split_type,
    spread,
    vector_type,
)
from apollo_tvm.targets.cpu.dots import Dot


def dotted(dot: Dot, total: Expr, left: Expr, right: Expr, name: Name) -> Expr:
    """The group of `left` is one 32-bit word, so a load broadcasts it."""
    width = split_type(total)[1]
    wide, right = width * dot.group, spread(right, width * dot.group)
    word = tirx.call_intrin("int32", "tirx.reinterpret", left)
    left = tirx.call_intrin(vector_type(dot.left, wide), "tirx.reinterpret", tirx.Broadcast(word, width))
    if dot.intrinsic is None:
        products = name(tirx.Mul(convert(left, dot.total), convert(right, dot.total)))
        return reduce(tirx.Add, (lanes(products, range(n, wide, dot.group)) for n in range(dot.group)), total)
    if dot.accumulates:
        return _call(dot.intrinsic, dot.total, width, total, left, right)
    if dot.pairs_first:
        left, right = _call(dot.pairs_first, "int16", 2 * width, left, right), number(1, "int16", 2 * width)
    # The fence keeps LLVM from regrouping the sums of an unrolled loop, which spills registers.
    added = tirx.Add(total, _call(dot.intrinsic, dot.total, width, left, right))
    return reinterpret(rounded(reinterpret(added, "float32")), dot.total)


def _call(intrinsic: str, dtype: str, width: int, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, width), intrinsic, *operands)
