"""Lower a tile loop to what TVM's LLVM code generator and thread pool run correctly."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.buffers import ON_STACK
from apollo_tvm.codegen.instructions import divide_size, llvm_intrinsic
from apollo_tvm.targets.cpu.codegen.vector_writer import LASTING
from relay_passes.expr.scalar import EXACT_FUNCTIONS, bytes_of

STACK_BYTES = 16 * 1024  # larger buffers come from TVM's per-thread workspace pool


def LowerCpuTiles() -> tvm.transform.Pass:
    """Keep small buffers on the stack, run a single tile without threads, and defer errors.

    TVM's thread pool drops an error that a task raises when there is one thread, and races on
    it when there are more. So a failed assertion sets a flag, which is raised after the loop.
    """

    def lower(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        failed = tirx.decl_buffer((1,), "int32", "failed", scope="local", layout=None)
        errors: dict[tuple[str, str], int] = {}
        lasting: list[tirx.Stmt] = []

        def defer(assertion: tirx.AssertStmt) -> tirx.Stmt:
            error = assertion.error_kind.value, assertion.message_parts[0].value
            noted = tirx.BufferStore(failed, errors.setdefault(error, len(errors) + 1), [0])
            return tirx.IfThenElse(tirx.Not(assertion.condition), noted, None)

        def allocate(allocation: tirx.AllocBuffer) -> tirx.Stmt:
            """Scratch that lasts is allocated where a thread starts on its range of tiles."""
            if LASTING not in (annotations := allocation.annotations):
                return allocation if annotations else _on_stack(allocation.buffer)
            lasting.extend(
                [_on_stack(allocation.buffer), tirx.BufferStore(allocation.buffer, annotations[LASTING], [0])]
            )
            return tirx.Evaluate(0)

        def launch(loop: tirx.For) -> tirx.Stmt:
            if loop.kind != tirx.ForKind.PARALLEL:
                return loop
            before, lasting[:] = lasting[:], []
            if isinstance(loop.extent, tirx.IntImm) and loop.extent.value <= 1:
                return tirx.stmt_seq(
                    *before, tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
                )
            return (
                tirx.AttrStmt(0, "pragma_parallel_launch_point", 1, tirx.stmt_seq(*before, loop))
                if before
                else loop
            )

        changes = [
            (tirx.AssertStmt, defer),
            (tirx.AllocBuffer, allocate),
            (tirx.For, launch),
            (tirx.FloorDiv, divide_size),
            (tvm.ir.Call, _llvm_intrinsic),
        ]
        body = tvm_ffi.structural_map(function.body, changes)
        if not errors:
            return function.with_body(body)
        start = [_on_stack(failed), tirx.BufferStore(failed, 0, [0])]
        throws = (tirx.IfThenElse(failed[0] == n, _throw(*error), None) for error, n in errors.items())
        return function.with_body(tirx.stmt_seq(*start, body, *throws))

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="LowerCpuTiles")


def _throw(kind: str, message: str) -> tirx.Stmt:
    report = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", *map(tvm.ir.StringImm, (kind, message)))
    return tirx.SeqStmt([tirx.Evaluate(report), tirx.Evaluate(tirx.tvm_throw_last_error())])


def _llvm_intrinsic(call: tvm.ir.Call) -> tvm.ir.Call:
    """TVM's LowerIntrin does this too, but its analyzer crashes on some vector conditions."""
    name = call.op.name.rpartition(".")[2]
    if name not in EXACT_FUNCTIONS or name == "isnan":
        return call
    return llvm_intrinsic("llvm.fmuladd" if name == "fma" else f"llvm.{name}", call.ty, *call.args)


def _on_stack(buffer: Any) -> tirx.Stmt:
    """The allocation of a buffer: on the stack if it is small and of a fixed size."""
    static = len(buffer.shape) == 1 and isinstance(buffer.shape[0], tirx.IntImm)
    if static and buffer.shape[0].value * bytes_of(str(buffer.dtype)) <= STACK_BYTES:
        return tirx.AllocBuffer(buffer, ON_STACK)
    return tirx.AllocBuffer(buffer)
