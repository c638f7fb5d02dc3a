"""Layer II: merge the tile loops of producers and consumers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.tir_passes.tile_loops import Touch, drop_rows, stitching_pass, tile_loops, touches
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
    slots = _share_by_liveness(intermediates, touched)
    footprint = sum(slot.size.hint * bytes_of(slot.dtype) for slot in slots)
    if footprint > capacity:
        return Refusal(
            "footprint", f"a tile needs {footprint // 1024} KiB; fast memory holds {capacity // 1024} KiB"
        )
    shared = [declare(f"tile{n}", slot.dtype, [slot.extent], "local", 64) for n, slot in enumerate(slots)]
    replacements = {buffer: new for slot, new in zip(slots, shared, strict=True) for buffer in slot.buffers}
    tile = tirx.Var("tile", loops[0].loop_var.ty)
    body = [tirx.AllocBuffer(buffer) for buffer in shared]
    for loop in loops:  # a loop of one iteration scopes the stage's own buffers and its tile variable
        one = tirx.IntImm(tile.ty, 1)
        body.append(
            tirx.For(loop.loop_var, tile, one, tirx.ForKind.SERIAL, drop_rows(loop.body, replacements))
        )
    return function.with_body(
        tirx.For(tile, loops[0].min, loops[0].extent, tirx.ForKind.PARALLEL, tirx.stmt_seq(*body))
    )


def _crosses_tiles(
    loops: Sequence[tirx.For], touched: Sequence[list[Touch]], intermediates: list[Any]
) -> Refusal | None:
    local = set(intermediates)
    writers = {touch.buffer: n for n, each in enumerate(touched) for touch in each if touch.writes}
    for n, (loop, each) in enumerate(zip(loops, touched, strict=True)):
        for touch in each:
            crosses = touch.buffer in local or writers.get(touch.buffer, n) != n
            if crosses and not (len(touch.indices) == 2 and _is_own_row(touch.indices[0], loop)):
                verb = "writes" if touch.writes else "reads"
                return Refusal(
                    "neighbour", f"a tile {verb} a part of {touch.buffer.name} that may be another tile's"
                )
    return None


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
