"""Declare TIR buffers, and write their sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from apollo_tvm.codegen.instructions import Expr, number, storage_type
from relay_passes.expr.index import Axis, Index, Least, Size
from relay_passes.expr.scalar import bytes_of
from relay_passes.expr.term import Term

ON_STACK = {"disable_lower_builtin": tirx.IntImm("bool", 1)}


def declare(name: str, dtype: str, shape: Sequence[Expr], scope: str = "global", alignment: int = 0) -> Any:
    """A buffer; by default aligned to its element only, as NumPy's arrays may be."""
    alignment = alignment or bytes_of(dtype)
    return tirx.decl_buffer(
        shape, storage_type(dtype), name, scope=scope, data_alignment=alignment, layout=None
    )


def size_expression(size: Index, variable: Callable[[Any], Expr]) -> Expr:
    """As one TVM expression. `variable` gives that of each size, and of each axis if there are any."""

    def atom(factor: Term) -> Expr:
        if isinstance(factor, Size | Axis):
            return variable(factor).astype("int64")
        a, b = (size_expression(child, variable) for child in factor.children)  # type: ignore[arg-type]
        return tirx.Min(a, b) if isinstance(factor, Least) else a // b

    terms = (math.prod(map(atom, atoms), start=number(c, "int64")) for atoms, c in size.terms)
    return sum(terms, number(0, "int64"))
