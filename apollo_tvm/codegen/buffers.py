"""Declare TIR buffers, and write their sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.instructions import Expr, storage_type
from relay_passes.expr.scalar import bytes_of

ON_STACK = tvm_ffi.convert({"disable_lower_builtin": tirx.IntImm("bool", 1)})


def declare(name: str, dtype: str, shape: Sequence[Expr], scope: str = "global", alignment: int = 0) -> Any:
    """A buffer; by default aligned to its element only, as NumPy's arrays may be."""
    alignment = alignment or bytes_of(dtype)
    return tirx.decl_buffer(
        shape, storage_type(dtype), name, scope=scope, data_alignment=alignment, layout=None
    )
