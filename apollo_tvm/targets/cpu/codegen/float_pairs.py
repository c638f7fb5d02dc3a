"""The dot product of bfloat16 pairs. TVM cannot name that type to LLVM, so a wrapper takes their bits."""

from __future__ import annotations

from functools import reduce

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.instructions import (
    Expr,
    Name,
    from_storage,
    lanes,
    reinterpret,
    split_type,
    spread,
    upper_half,
    vector_type,
)
from apollo_tvm.targets.cpu.dots import BFLOAT16_PAIRS, Dot

_WRAPPER = "apollo_bfloat16_pairs"
_DEFINITION = f"""
define <16 x float> @{_WRAPPER}(<16 x float> %total, <32 x i16> %left, <32 x i16> %right) alwaysinline {{
  %a = bitcast <32 x i16> %left to <32 x bfloat>
  %b = bitcast <32 x i16> %right to <32 x bfloat>
  %c = call <16 x float> @{BFLOAT16_PAIRS.intrinsic}(<16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %c
}}
"""


def float_pairs(dot: Dot, total: Expr, left: Expr, right: Expr, name: Name) -> Expr:
    """The operands come widened, which LLVM cancels against the narrowing here."""
    width = split_type(total)[1]
    word = reinterpret(upper_half(spread(left, 2)), "int32", 1)
    words = reinterpret(tirx.Broadcast(word, width), "uint16", 2 * width)
    pairs = words, upper_half(right)
    if dot.intrinsic:
        return tirx.call_pure_extern(vector_type(dot.total, width), _WRAPPER, total, *pairs)
    products = name(tirx.Mul(*(from_storage(each, dot.left) for each in pairs)))
    return reduce(tirx.Add, (lanes(products, range(n, 2 * width, 2)) for n in (1, 0)), total)


def DefineFloatPairs() -> tvm.transform.Pass:
    def define(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        texts: set[str] = set()
        tvm_ffi.structural_walk(function.body, (tvm.ir.StringImm, lambda text: texts.add(text.value)))
        if _WRAPPER not in texts:
            return function
        return function.with_body(
            tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_DEFINITION), function.body)
        )

    return tirx.transform.prim_func_pass(define, opt_level=0, name="DefineFloatPairs")
