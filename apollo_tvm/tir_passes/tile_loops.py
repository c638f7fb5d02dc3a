"""Read a PrimFunc as a sequence of tile loops, and find what each one touches."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.codegen.instructions import split_type, spread
from apollo_tvm.codegen.threads import ATOMIC_ADD
from relay_passes.refusal import Refusal

REFUSAL = "apollo.refusal"
_PREFETCH = tvm.target.codegen.llvm_lookup_intrinsic_id("llvm.prefetch")
_SIDE_BY_SIDE = (tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING)
_MASKED_INDEX = {"tirx.masked_load": 1, "tirx.masked_store": 2}  # where the indices start


class Touch(NamedTuple):
    buffer: Any
    indices: Sequence[Any]
    writes: bool


def tile_loops(function: tirx.PrimFunc) -> tuple[list[Any], list[tirx.For]] | Refusal:
    """The buffers that the function allocates, and the loops that follow."""
    statements = list(tirx.stmt_list(function.body))
    loops = [s for s in statements if isinstance(s, tirx.For) and s.kind in _SIDE_BY_SIDE]
    buffers = [s.buffer for s in statements if isinstance(s, tirx.AllocBuffer)]
    if not loops or len(loops) + len(buffers) < len(statements):
        return Refusal("no-tile-loop", "the body is not a sequence of parallel loops")
    if not all(isinstance(loop.min, tirx.IntImm) and loop.min.value == 0 for loop in loops):
        return Refusal("no-tile-loop", "a tile loop does not start at zero")
    if len({threads and int(threads.extent) for threads in map(thread_loop, loops)}) > 1:
        return Refusal("block-size", "the loops have different numbers of threads")
    return buffers, loops


def thread_loop(loop: tirx.For) -> tirx.For | None:
    """On CUDA, a tile loop's body is a loop over the threads of a block."""
    return loop.body if loop.kind == tirx.ForKind.THREAD_BINDING else None


def tile_body(loop: tirx.For, thread: tirx.Var) -> tirx.Stmt:
    """What one tile does; on CUDA, what its thread `thread` does."""
    threads = thread_loop(loop)
    return loop.body if threads is None else tirx.stmt_seq(tirx.Bind(threads.loop_var, thread), threads.body)


def tile_loop_like(model: tirx.For, count: Any, body: Callable[[tirx.Var, tirx.Var], tirx.Stmt]) -> tirx.Stmt:
    """A loop of `model`'s kind over `count` tiles. `body` takes the tile and the thread."""
    threads = thread_loop(model)
    tile, thread = tirx.Var("tile", model.loop_var.ty), tirx.Var("thread", (threads or model).loop_var.ty)
    inside = body(tile, thread)
    if threads is not None:
        inside = tirx.For(thread, threads.min, threads.extent, threads.kind, inside, threads.thread_binding)
    return tirx.For(tile, model.min, count, model.kind, inside, model.thread_binding)


def touches(statement: tirx.Stmt) -> list[Touch]:
    found: list[Touch] = []

    def call(node: tvm.ir.Call) -> Any:
        if start := _MASKED_INDEX.get(node.op.name):
            found.append(Touch(node.args[0], list(node.args)[start:-1], start == 2))
        if node.op.name == "tirx.call_extern" and node.args[0].value == ATOMIC_ADD:
            place = node.args[1].args[0]
            found.append(Touch(place.source, list(place.indices), True))
        is_prefetch = node.op.name == "tirx.call_llvm_intrin" and node.args[0].value == _PREFETCH
        return tvm_ffi.WalkResult.SKIP if is_prefetch else None

    tvm_ffi.structural_walk(
        statement,
        [
            (tvm.ir.TensorLoad, lambda node: found.append(Touch(node.source, node.indices, False))),
            (tirx.BufferStore, lambda node: found.append(Touch(node.buffer, node.indices, True))),
            (tvm.ir.Call, call),
        ],
        order="pre",
    )
    return found


def drop_rows(statement: tirx.Stmt, replacements: Mapping[Any, Any]) -> tirx.Stmt:
    """Turn `buffer[row, i]` and `buffer[row, thread, i]` into `replacement[i]`."""
    return _reindexed(statement, replacements, lambda _, indices: indices[-1])


def flatten_rows(statement: tirx.Stmt) -> tirx.Stmt:
    """Turn the intermediates `buffer[row, i]` into `buffer[row * n + i]`, as code generators need them."""
    parts = list(tirx.stmt_list(statement))
    rows = [s.buffer for s in parts if isinstance(s, tirx.AllocBuffer) and len(s.buffer.shape) == 2]
    flat = {b: declare(b.name, str(b.dtype), [b.shape[0] * b.shape[1]]) for b in rows}

    def index(buffer: Any, indices: Sequence[Any]) -> Any:
        return _shifted(indices[1], indices[0] * buffer.shape[1])

    rest = (s for s in parts if not (isinstance(s, tirx.AllocBuffer) and s.buffer in flat))
    return tirx.stmt_seq(*map(tirx.AllocBuffer, flat.values()), *(_reindexed(s, flat, index) for s in rest))


def moved(statement: tirx.Stmt, places: Mapping[Any, tuple[Any, Any]]) -> tirx.Stmt:
    """Each of some buffers becomes a part of another, from a given element on."""
    wholes = {buffer: whole for buffer, (whole, _) in places.items()}
    return _reindexed(statement, wholes, lambda buffer, indices: _shifted(indices[0], places[buffer][1]))


def _shifted(at: Any, start: Any) -> Any:
    if isinstance(at, tirx.Ramp):
        return tirx.Ramp(start + at.base, at.stride, at.lanes)
    return tirx.Add(spread(start, split_type(at)[1]), at)


def _reindexed(
    statement: tirx.Stmt, replacements: Mapping[Any, Any], index: Callable[[Any, Sequence[Any]], Any]
) -> tirx.Stmt:
    def load(node: tvm.ir.TensorLoad) -> Any:
        new = replacements.get(node.source)
        return node if new is None else tirx.BufferLoad(new, [index(node.source, list(node.indices))])

    def store(node: tirx.BufferStore) -> Any:
        new = replacements.get(node.buffer)
        return (
            node
            if new is None
            else tirx.BufferStore(new, node.value, [index(node.buffer, list(node.indices))])
        )

    def call(node: tvm.ir.Call) -> Any:
        start = _MASKED_INDEX.get(node.op.name)
        if start is None or node.args[0] not in replacements:
            return node
        buffer, *_, mask = arguments = list(node.args)
        place = index(buffer, arguments[start:-1])
        return tirx.call_intrin(node.ty, node.op, replacements[buffer], *arguments[1:start], place, mask)

    return tvm_ffi.structural_map(
        statement, [(tvm.ir.TensorLoad, load), (tirx.BufferStore, store), (tvm.ir.Call, call)]
    )


def stitching_pass(
    name: str, stitch: Callable[[tirx.PrimFunc], tirx.PrimFunc | Refusal]
) -> tvm.transform.Pass:
    """A refused function keeps its body, and gains the reason as an attribute."""

    def run(
        function: tirx.PrimFunc, _module: tvm.IRModule, _context: tvm.transform.PassContext
    ) -> tirx.PrimFunc:
        result = stitch(function)
        return with_refusal(function, result) if isinstance(result, Refusal) else result

    return tirx.transform.prim_func_pass(run, opt_level=0, name=name)


def with_refusal(function: tirx.PrimFunc, refusal: Refusal) -> tirx.PrimFunc:
    return function.with_attr(REFUSAL, json.dumps([refusal.code, refusal.detail]))


def refusal_of(function: tirx.PrimFunc) -> Refusal | None:
    return Refusal(*json.loads(function.attrs[REFUSAL])) if REFUSAL in function.attrs else None
