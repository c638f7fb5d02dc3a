"""TIR that mends the rare lanes of a vector by calling the C library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from apollo_tvm.codegen import instructions as ins
from apollo_tvm.codegen.buffers import ON_STACK
from apollo_tvm.codegen.instructions import Expr, number
from relay_passes.expr.parse import dtype_of


def patched(rare: Expr, usual: Expr, op: str, operands: Sequence[Expr], statements: list[tirx.Stmt]) -> Expr:
    """A loop over the lanes keeps the code short, and LLVM takes an `else` to be unlikely."""
    dtype, width = ins.split_type(usual)
    every = tirx.Ramp(number(0, "int64"), number(1, "int64"), width) if width > 1 else number(0, "int64")
    mending: list[tirx.Stmt] = []

    def stored(value: Expr, element: str, count: int, at: Expr, into: list[tirx.Stmt]) -> Any:
        buffer = tirx.decl_buffer((count,), element, "lanes", scope="local", layout=None)
        into += [tirx.AllocBuffer(buffer, ON_STACK), tirx.BufferStore(buffer, value, [at])]
        return buffer

    result = stored(usual, dtype_of(usual), 1, 0, statements)
    flags, values, *given = (
        stored(each, ins.split_type(each)[0], width, every, mending)
        for each in (ins.convert(rare, "int32"), usual, *operands)
    )
    lane = tirx.Var("lane", "int64")
    exact = ins.instruction(op, dtype, [tirx.BufferLoad(each, [lane]) for each in given], lambda expr: expr)
    mend = tirx.IfThenElse(
        ins.convert(tirx.BufferLoad(flags, [lane]), "bool"), tirx.BufferStore(values, exact, [lane]), None
    )
    mending.append(tirx.For(lane, number(0, "int64"), number(width, "int64"), tirx.ForKind.SERIAL, mend))
    mending.append(tirx.BufferStore(result, tirx.BufferLoad(values, [every]), [0]))
    some = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", rare) if width > 1 else rare
    statements.append(tirx.IfThenElse(tirx.Not(some), tirx.Evaluate(0), tirx.SeqStmt(mending)))
    return tirx.BufferLoad(result, [0])
