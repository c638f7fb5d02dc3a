"""Layer II: merge the tile loops of producers and consumers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.codegen.threads import SHARED, barrier
from apollo_tvm.tir_passes.tile_loops import (
    Touch,
    drop_rows,
    stitching_pass,
    thread_loop,
    tile_body,
    tile_loop_like,
    tile_loops,
    touches,
)
from relay_passes.expr.index import Axis, Index
from relay_passes.expr.parse import Parser, Unreadable, parse_size
from relay_passes.expr.scalar import bytes_of
from relay_passes.refusal import Refusal


def StitchMemory(capacity: int) -> tvm.transform.Pass:
    """Keep intermediates in tile-sized buffers, of at most `capacity` bytes in all.

    Before:                                   After:
        e = alloc([tiles, n])                     parallel t:
        parallel t:  e[t, :] = exp(x[t, :])           e = alloc([n])
        parallel t:  y[t] = sum(e[t, :])              e[:] = exp(x[t, :]);  y[t] = sum(e[:])

    The pass proves that each tile touches only its own row of each intermediate, and that the
    rows fit once those that are never live together share memory.

    Where a tile has threads, a row is shared memory, and stages that meet in it get a barrier between
    them. A buffer `[tiles, threads, n]` of which each thread touches only its own part becomes registers.
    """
    return stitching_pass("StitchMemory", lambda function: _stitch(function, capacity))


@dataclass
class _Slot:
    dtype: str
    size: Index
    extent: Any
    free_after: int
    buffers: list[Any]


def _stitch(function: tirx.PrimFunc, capacity: int) -> tirx.PrimFunc | Refusal:
    found = tile_loops(function)
    if isinstance(found, Refusal):
        return found
    intermediates, loops = found
    if len({parse_size(loop.extent) for loop in loops}) > 1:
        return Refusal("no-common-tile", "the loops have different numbers of tiles")
    touched = [touches(loop.body) for loop in loops]
    if refusal := _crosses_tiles(loops, touched, intermediates):
        return refusal
    has_threads = thread_loop(loops[0]) is not None
    slots = _share_by_liveness([buffer for buffer in intermediates if len(buffer.shape) == 2], touched)
    if has_threads and any(slot.size.value is None for slot in slots):
        return Refusal("footprint", "the size of a tile's intermediates is known only at run time")
    footprint = sum(slot.size.hint * bytes_of(slot.dtype) for slot in slots)
    if footprint > capacity:
        return Refusal(
            "footprint", f"a tile needs {footprint // 1024} KiB; fast memory holds {capacity // 1024} KiB"
        )

    scope = SHARED if has_threads else "local"
    shared = [declare(f"tile{n}", slot.dtype, [slot.extent], scope, 64) for n, slot in enumerate(slots)]
    in_tile = {buffer: new for slot, new in zip(slots, shared, strict=True) for buffer in slot.buffers}
    private = {
        buffer: declare(buffer.name, str(buffer.dtype), [buffer.shape[2]], "local")
        for buffer in intermediates
        if len(buffer.shape) == 3
    }
    barriers = _barriers(touched, in_tile) if has_threads else set()

    def body(tile: tirx.Var, thread: tirx.Var) -> tirx.Stmt:
        statements = [tirx.AllocBuffer(buffer) for buffer in (*shared, *private.values())]
        for n, loop in enumerate(loops):
            stage = drop_rows(tile_body(loop, thread), in_tile | private)
            statements += [barrier()] * (n in barriers)
            # A loop of one iteration scopes the stage's own buffers and its tile variable.
            statements.append(
                tirx.For(loop.loop_var, tile, tirx.IntImm(tile.ty, 1), tirx.ForKind.SERIAL, stage)
            )
        return tirx.stmt_seq(*statements)

    return function.with_body(tile_loop_like(loops[0], loops[0].extent, body))


def _barriers(touched: Sequence[list[Touch]], slots: Mapping[Any, Any]) -> set[int]:
    """The stages that must wait: they touch a slot that was written, or write one that was read."""
    waiting, read, written = set(), set[Any](), set[Any]()
    for n, each in enumerate(touched):
        reads, writes = (
            {slots[t.buffer] for t in each if t.buffer in slots and t.writes is w} for w in (False, True)
        )
        if written & (reads | writes) or read & writes:
            waiting.add(n)
            read, written = set(), set()
        read, written = read | reads, written | writes
    return waiting


def _crosses_tiles(
    loops: Sequence[tirx.For], touched: Sequence[list[Touch]], intermediates: list[Any]
) -> Refusal | None:
    local = set(intermediates)
    writers = {touch.buffer: n for n, each in enumerate(touched) for touch in each if touch.writes}
    for n, (loop, each) in enumerate(zip(loops, touched, strict=True)):
        for touch in each:
            crosses = touch.buffer in local or writers.get(touch.buffer, n) != n
            if crosses and not _is_own_part(list(touch.indices)[:-1], loop):
                verb = "writes" if touch.writes else "reads"
                return Refusal(
                    "neighbour", f"a tile {verb} a part of {touch.buffer.name} that may be another tile's"
                )
    return None


def _is_own_part(place: Sequence[Any], loop: tirx.For) -> bool:
    threads = thread_loop(loop)
    own_thread = len(place) == 2 and threads is not None and place[1].same_as(threads.loop_var)
    return (len(place) == 1 or own_thread) and _is_own_row(place[0], loop)


def _is_own_row(row: Any, loop: tirx.For) -> bool:
    if row.same_as(loop.loop_var):
        return True
    tile = Axis("tile", parse_size(loop.extent))
    try:
        return (Parser({loop.loop_var: tile.index}, {}).index(row) - tile.index).interval == (0, 0)
    except Unreadable:
        return False


def _share_by_liveness(intermediates: Sequence[Any], touched: Sequence[list[Touch]]) -> list[_Slot]:
    used = [{touch.buffer for touch in each} for each in touched]
    lives = {buffer: [n for n, buffers in enumerate(used) if buffer in buffers] for buffer in intermediates}
    slots: list[_Slot] = []
    for buffer in sorted((b for b in intermediates if lives[b]), key=lambda buffer: lives[buffer][0]):
        size, life = parse_size(buffer.shape[1]), lives[buffer]
        free = [slot for slot in slots if slot.dtype == str(buffer.dtype) and slot.free_after < life[0]]
        free = [
            slot for slot in free if (slot.size - size).never_negative or (size - slot.size).never_negative
        ]
        slot = min(free, key=lambda slot: abs(slot.size.hint - size.hint), default=None)
        if slot is None or slot.size.hint > 8 * size.hint:  # a large slot is kept for a large buffer
            slots.append(slot := _Slot(str(buffer.dtype), size, buffer.shape[1], 0, []))
        if not (slot.size - size).never_negative:
            slot.size, slot.extent = size, buffer.shape[1]
        slot.free_after = life[-1]
        slot.buffers.append(buffer)
    return slots
