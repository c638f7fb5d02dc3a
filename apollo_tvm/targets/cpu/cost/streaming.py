"""When a stream pays on a CPU. It decides rounding, so nothing in here depends on the machine."""

from __future__ import annotations

from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.mdh.streaming.skipping import can_skip, masks_of
from apollo_tvm.schedule.stream import StreamShape
from relay_passes.expr.index import product

ROWS, KEYS = 64, 64
FILLS_LANES, KEYS_FOR_FEW_ROWS = 8, 128
FEW_TILES, MANY_TILES, PART = 4, 32, 2048
LONG = 2048  # what an open length is taken to be where the scores grow with its square
CACHED_BYTES = 512 << 10
# Shares of the two products' time, measured on a Zen 4.
RESCALING, LOOKING, SPILLING = 0.03, 0.1, 0.1


def stream_shape(stream: Streamed) -> StreamShape | None:
    """Whole rows spill from the cache when they are long, and do all the work that a mask throws away."""
    rows, keys = stream.row.extent, stream.key.extent
    if rows.value is None or rows.value >= FILLS_LANES:
        sides = min(-(-(rows.value or ROWS) // 16) * 16, ROWS), KEYS
    else:
        sides = rows.value, KEYS_FOR_FEW_ROWS
    skips = can_skip(stream, sides) and any(stream.row in mask.varies_with for mask in masks_of(stream))
    length = max(keys.hint, LONG) if keys.value is None and rows.value is None else keys.hint
    held = length * ((stream.depth.extent + stream.column.extent).hint + sides[0]) * 4
    whole = 1 + SPILLING * (held > CACHED_BYTES)
    share = min(0.5 + KEYS / length + LOOKING, 1) if skips and length > 2 * KEYS else 1
    tiles = (product(axis.extent for axis in stream.batch) * rows.ceildiv(sides[0])).value
    if sides[0] < FILLS_LANES and (tiles or MANY_TILES) < MANY_TILES and (keys.value or LONG) >= LONG:
        return StreamShape(sides, KEYS_FOR_FEW_ROWS)  # one new token: all cores read keys, and each key once
    if share * (1 + RESCALING) >= whole:
        return None
    return StreamShape(
        sides, PART if tiles is not None and tiles < FEW_TILES and length >= 4 * PART else None
    )
