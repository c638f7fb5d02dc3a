"""Lower a tile loop to what TVM's code generators and thread pool run correctly."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.buffers import ON_STACK
from relay_passes.expr.scalar import EXACT_FUNCTIONS, bytes_of

STACK_BYTES = 16 * 1024  # larger buffers come from TVM's per-thread workspace pool


def LowerCpuTiles() -> tvm.transform.Pass:
    """Keep small buffers on the stack, run a single tile without threads, and defer errors.

    TVM's thread pool drops an error that a task raises when there is one thread, and races on
    it when there are more. So a failed assertion sets a flag, which is raised after the loop.
    """

    def lower(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        failed = tirx.decl_buffer((1,), "int32", "failed", scope="local", layout=None)
        assertions = []

        def defer(assertion: tirx.AssertStmt) -> tirx.Stmt:
            assertions.append(assertion)
            return tirx.IfThenElse(tirx.Not(assertion.condition), tirx.BufferStore(failed, 1, [0]), None)

        changes = [
            (tirx.AssertStmt, defer),
            (tirx.AllocBuffer, _on_stack),
            (tirx.For, _serial_if_single),
            (tirx.FloorDiv, _divide_size),
            (tvm.ir.Call, _llvm_intrinsic),
        ]
        body = tvm_ffi.structural_map(function.body, changes)
        if not assertions:
            return function.with_body(body)
        kind, message = assertions[0].error_kind, assertions[0].message_parts[0]
        report = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", kind, message)
        throw = tirx.SeqStmt([tirx.Evaluate(report), tirx.Evaluate(tirx.tvm_throw_last_error())])
        start = [_on_stack(tirx.AllocBuffer(failed)), tirx.BufferStore(failed, 0, [0])]
        return function.with_body(tirx.stmt_seq(*start, body, tirx.IfThenElse(failed[0] > 0, throw, None)))

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="LowerCpuTiles")


def LowerCudaTiles() -> tvm.transform.Pass:
    """Bind loops to the grid, and trap on a failed assertion."""

    def bind(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.THREAD_BINDING:
            return loop
        tag = loop.thread_binding.thread_tag
        thread = tirx.IterVar(
            tvm.ir.Range(loop.min, loop.extent), loop.loop_var, tirx.IterVar.ThreadIndex, tag
        )
        launch = tirx.AttrStmt(thread, "thread_extent", loop.extent, loop.body)
        return (
            launch if isinstance(loop.extent, tirx.IntImm) else tirx.IfThenElse(loop.extent > 0, launch, None)
        )

    def trap(assertion: tirx.AssertStmt) -> tirx.Stmt:
        return tirx.IfThenElse(
            tirx.Not(assertion.condition), tirx.Evaluate(tirx.call_extern("void", "__trap")), None
        )

    def lower(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return function.with_body(
            tvm_ffi.structural_map(function.body, [(tirx.For, bind), (tirx.AssertStmt, trap)])
        )

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="LowerCudaTiles")


def _llvm_intrinsic(call: tvm.ir.Call) -> tvm.ir.Call:
    """TVM's LowerIntrin does this too, but its analyzer crashes on some vector conditions."""
    name = call.op.name.removeprefix("tirx.")
    if name not in EXACT_FUNCTIONS or name == "isnan":
        return call
    return tirx.call_llvm_pure_intrin(
        call.ty, "llvm.fmuladd" if name == "fma" else f"llvm.{name}", *call.args
    )


def _divide_size(division: tirx.FloorDiv) -> tirx.Div:
    """Only sizes still have a floor division, and their divisor is never negative."""
    a, b = division.a, tirx.max(division.b, 1)
    return tirx.Div(tirx.Select(a < 0, a - b + 1, a), b)


def _on_stack(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    buffer = allocation.buffer
    if allocation.annotations:
        return allocation
    static = len(buffer.shape) == 1 and isinstance(buffer.shape[0], tirx.IntImm)
    if static and buffer.shape[0].value * bytes_of(str(buffer.dtype)) <= STACK_BYTES:
        return tirx.AllocBuffer(buffer, ON_STACK)
    return allocation


def _serial_if_single(loop: tirx.For) -> tirx.Stmt:
    if loop.kind == tirx.ForKind.PARALLEL and isinstance(loop.extent, tirx.IntImm) and loop.extent.value <= 1:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
    return loop
