"""The bytes that a tile loop touches and keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache

from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.schedule.layout import TiledStage, TileGroup, tile_extents
from relay_passes.expr.index import Axis
from relay_passes.expr.scalar import Buffer, Load, bytes_of


def live_bytes(group: TileGroup) -> int:
    """The most that one tile holds in intermediates at any stage."""
    sizes = {}
    for stage in group.stages:
        for store in stage.mdh.stores:
            if store.buffer in group.intermediates:
                sizes[store.buffer] = bytes_touched(store, tile_extents(stage))
    first = {buffer: n for n, stage in enumerate(group.stages) for buffer in stage.mdh.outputs}
    last = {buffer: n for n, stage in enumerate(group.stages) for buffer in stage.mdh.inputs}
    return max(
        sum(size for b, size in sizes.items() if first[b] <= n <= last[b]) for n in range(len(group.stages))
    )


def bytes_moved(group: TileGroup) -> int:
    """What the loop must read from and write to memory, counting each element once."""
    touched: dict[Buffer, int] = {}
    for stage in group.stages:
        whole = tile_extents(TiledStage(stage.mdh, ()))
        for read in stage.mdh.loads:
            touched[read.buffer] = touched.get(read.buffer, 0) + bytes_touched(read, whole)
    reads = sum(min(touched.get(buffer, 0), buffer.byte_count) for buffer in group.inputs)
    return reads + sum(buffer.byte_count for buffer in group.outputs)


def bytes_touched(access: Load | Store, extents: Mapping[Axis, int]) -> int:
    count = math.prod(n for axis, n in extents.items() if axis in access.offset.varies_with)
    return min(count * bytes_of(access.buffer.dtype), access.buffer.byte_count)


def run_bytes(access: Load | Store, mdh: Mdh, extents: Mapping[Axis, int]) -> int:
    """The length of the contiguous runs that an access makes over these extents."""
    run = 1
    for stride, axis in _strides(access, mdh.axes):
        if stride > run:
            break
        run = max(run, stride * extents[axis])
    return max(run * bytes_of(access.buffer.dtype), 64)


@lru_cache(maxsize=4096)
def _strides(access: Load | Store, axes: tuple[Axis, ...]) -> list[tuple[int, Axis]]:
    moving = [(step(access.offset, axis), axis) for axis in axes if axis in access.offset.varies_with]
    return sorted(moving, key=lambda pair: pair[0])
