"""Let TVM's own code take NumPy's arrays, which lack the 64-byte alignment that it assumes."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx


def AcceptAnyAlignment() -> tvm.transform.Pass:
    return tirx.transform.prim_func_pass(_accept_any_alignment, opt_level=0, name="AcceptAnyAlignment")


def _accept_any_alignment(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    relaxed = {buffer: _unaligned(buffer) for buffer in function.params if tirx.is_buffer_var(buffer)}
    body = tvm_ffi.structural_map(function.body, (tirx.Var, lambda old: relaxed.get(old, old)), order="pre")
    body = tvm_ffi.structural_map(body, (tirx.AttrStmt, _without_unknown_pragma))
    return tirx.PrimFunc(
        [relaxed.get(p, p) for p in function.params], body, function.ret_type, function.attrs
    )


def _without_unknown_pragma(marked: tirx.AttrStmt) -> tirx.Stmt:
    """TVM's scatter writes one that its own code generator warns of."""
    return marked.body if marked.attr_key == "pragma_scope" else marked


def _unaligned(buffer: Any) -> Any:
    ty = buffer.ty
    return tirx.decl_buffer(
        ty.shape,
        buffer.dtype,
        buffer.name,
        None,
        ty.strides,
        ty.elem_offset,
        ty.storage_scope,
        1,
        ty.offset_factor,
        layout=ty.layout,
    )
