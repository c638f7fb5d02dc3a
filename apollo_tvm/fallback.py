"""Prepare what we do not schedule to run on TVM's own code."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from apollo_tvm.codegen.build import KERNEL


def PrepareFallbacks(target: Target) -> tvm.transform.Pass:
    """On CPUs, stop assuming 64-byte alignment, which NumPy lacks. On GPUs, let dlight schedule."""
    if target.kind.name == "llvm":
        return tirx.transform.prim_func_pass(_accept_any_alignment, opt_level=0, name="PrepareFallbacks")
    from tvm.s_tir import dlight  # slow to import, and needed only here

    return dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())


def _accept_any_alignment(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    if KERNEL in function.attrs:
        return function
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
