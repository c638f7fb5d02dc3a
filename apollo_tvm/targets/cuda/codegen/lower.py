"""Lower a tile loop to a launch that TVM's CUDA code generator prints correctly."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from apollo_tvm.codegen.instructions import Expr, divide_size, number, split_type
from apollo_tvm.codegen.threads import ATOMIC_ADD
from apollo_tvm.targets.cuda.codegen.limits import planned_blocks
from apollo_tvm.targets.cuda.codegen.shared_memory import in_one_array
from apollo_tvm.targets.cuda.codegen.writer import BLOCK, THREAD
from apollo_tvm.targets.cuda.hardware import Gpu
from relay_passes.expr.scalar import bytes_of

CLEARING_THREADS = 256


def LowerCudaTiles(gpu: Gpu) -> tvm.transform.Pass:
    """Bind loops to the grid, lay out shared memory, and trap on a failed assertion.

    A launch that adds atomically is preceded by one that clears those buffers.
    """

    def lower(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        body = tirx.stmt_seq(*map(_clearing, _added_to(function.body)), function.body)
        changes = [
            (tirx.For, lambda loop: _bind(loop, gpu)),
            (tirx.AssertStmt, _trap),
            (tirx.BufferStore, _wide_access),
        ]
        return function.with_body(tvm_ffi.structural_map(body, changes))

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="LowerCudaTiles")


def DivideSizes() -> tvm.transform.Pass:
    """For the host's code. Until here a grid keeps its plain quotients, and can be read as a formula."""

    def divide(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return function.with_body(tvm_ffi.structural_map(function.body, (tirx.FloorDiv, divide_size)))

    return tirx.transform.prim_func_pass(divide, opt_level=0, name="DivideSizes")


def _bind(loop: tirx.For, gpu: Gpu) -> tirx.Stmt:
    if loop.kind != tirx.ForKind.THREAD_BINDING:
        return loop
    tag, body = loop.thread_binding.thread_tag, loop.body
    if tag == THREAD:
        prelude = Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8")
        include = tirx.Evaluate(cuda_func_call("apollo::use_prelude", source_code=prelude))
        body = tirx.stmt_seq(
            include, in_one_array(tvm_ffi.structural_map(body, (tirx.FloorDiv, divide_size)))
        )
        if blocks := planned_blocks(loop, gpu):
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", number(blocks, "int32"), body)
    return _unless_empty(loop.extent, launch(loop.loop_var, loop.extent, tag, body))


def launch(variable: tirx.Var, extent: Expr, tag: str, body: tirx.Stmt) -> tirx.Stmt:
    span = tvm.ir.Range(number(0, split_type(variable)[0]), extent)
    return tirx.AttrStmt(
        tirx.IterVar(span, variable, tirx.IterVar.ThreadIndex, tag), "thread_extent", extent, body
    )


def _unless_empty(extent: Expr, launched: tirx.Stmt) -> tirx.Stmt:
    """TVM launches one block where none is asked for."""
    surely = isinstance(extent, tirx.IntImm) and extent.value > 0
    return (
        launched
        if surely
        else tirx.IfThenElse(tirx.GT(extent, number(0, split_type(extent)[0])), launched, None)
    )


def _trap(assertion: tirx.AssertStmt) -> tirx.Stmt:
    trap = tirx.Evaluate(tirx.call_extern("void", "__trap"))
    return tirx.IfThenElse(tirx.Not(assertion.condition), trap, None)


def _wide_access(store: tirx.BufferStore) -> tirx.Stmt:
    """TVM would split the access, since it cannot prove the alignment as the writer did."""
    dtype, count = split_type(store.value)
    if count == 1:
        return store
    size, addresses = count * bytes_of(dtype), [tirx.address_of(store.buffer[store.indices[0].base])]
    if isinstance(store.value, tirx.Broadcast):
        return tirx.Evaluate(tirx.call_extern("void", f"apollo::clear<{size}>", *addresses))
    addresses.append(tirx.address_of(store.value.source[store.value.indices[0].base]))
    return tirx.Evaluate(tirx.call_extern("void", f"apollo::copy<{size}>", *addresses))


def _added_to(body: tirx.Stmt) -> list[Any]:
    buffers: dict[Any, None] = {}

    def note(call: tvm.ir.Call) -> None:
        if call.op.name == "tirx.call_extern" and call.args[0].value == ATOMIC_ADD:
            buffers[call.args[1].args[0].source] = None

    tvm_ffi.structural_walk(body, (tvm.ir.Call, note))
    return list(buffers)


def _clearing(buffer: Any) -> tirx.Stmt:
    block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
    at, size = block * CLEARING_THREADS + thread, buffer.shape[0]
    body = tirx.IfThenElse(at < size, tirx.BufferStore(buffer, number(0, str(buffer.dtype)), [at]), None)
    threads = launch(thread, number(CLEARING_THREADS, "int64"), THREAD, body)
    return _unless_empty(size, launch(block, tirx.ceildiv(size, CLEARING_THREADS), BLOCK, threads))
