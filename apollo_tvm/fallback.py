"""Prepare what we do not schedule to run on TVM's own code."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from apollo_tvm.codegen.build import KERNEL
from apollo_tvm.errors import FIX_SHAPES, ModelError
from relay_passes import Legalize
from relay_passes.bindings import all_bindings, entry_functions, known_shape, op_name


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


def LegalizeOrRefuse() -> tvm.transform.Pass:
    """Some of TVM's operators are written for fixed lengths only, and fail without saying so."""

    def fails_for_open_sizes(module: tvm.IRModule, call: relax.Expr) -> bool:
        if op_name(call) is None or call.op.get_attr("FLegalize") is None:
            return False
        if all(isinstance(n, tirx.IntImm) for each in call.args for n in known_shape(each) or ()):
            return False
        try:
            call.op.get_attr("FLegalize")(relax.BlockBuilder(module), call)
        except (ValueError, TypeError):
            return True
        return False

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        try:
            return Legalize()(module)
        except (ValueError, TypeError) as error:
            bindings = (
                each for _, function in entry_functions(module) for each in all_bindings(function.body)
            )
            failed = [
                f"{op_name(b.value)} {b.var.name!r}"
                for b in bindings
                if fails_for_open_sizes(module, b.value)
            ]
            if not failed:
                raise
            raise ModelError(
                f"TVM has no code for {', '.join(failed)} at open sizes; {FIX_SHAPES}"
            ) from error

    return tvm.transform.module_pass(run, 0, "LegalizeOrRefuse")
