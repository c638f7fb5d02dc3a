"""The bytes that one tile takes from each level of memory.

A byte that is used again comes from the nearest level that holds all that was touched in between.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.cost.traffic import bytes_touched, live_bytes, run_bytes
from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.mdh.form import Store
from apollo_tvm.schedule.layout import TiledStage, TileGroup, tile_extents
from apollo_tvm.targets.cpu.cost.instructions import stage_profile
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import blocking_of
from relay_passes.expr.index import Axis
from relay_passes.expr.scalar import Buffer, Load, Weight, bytes_of

WRITE_COST = 1.5  # a line is read before it is written
RUN_BYTES = 128  # what starting another contiguous run of far memory costs
_UNBROKEN = 1 << 20


@dataclass(frozen=True)
class Transfers:
    l2: float = 0
    l3: float = 0
    memory: float = 0

    def __add__(self, other: Transfers) -> Transfers:
        return Transfers(self.l2 + other.l2, self.l3 + other.l3, self.memory + other.memory)


@dataclass(frozen=True)
class Footprint:
    """Of one tile, in bytes."""

    read: float
    written: float
    weights: float
    live: float
    shortest_read: float
    shortest_write: float
    """Contiguous runs, of the large tensors."""

    @property
    def held(self) -> float:
        return self.read + self.written + self.weights + self.live


@dataclass(frozen=True)
class _Part:
    """A tile's share of a buffer that lies outside it."""

    buffer: Buffer
    size: float
    run: float
    moves: tuple[bool, ...]
    """With each cut."""


@lru_cache(maxsize=4096)
def tile_transfers(group: TileGroup, cpu: Cpu) -> tuple[Transfers, Footprint]:
    """What passes between tiles and between stages. No parameter of a schedule changes it."""
    parts: dict[Buffer, _Part] = {}
    again = 0.0
    for stage in group.stages:
        extents, sizes = tile_extents(stage), dict[Buffer, float]()
        for access in stage.mdh.accesses:
            buffer, size = access.buffer, _bytes(access, stage, extents)
            outside = buffer in group.inputs or (buffer in group.outputs and isinstance(access, Store))
            if outside and buffer not in parts:
                moves = tuple(cut.axis in access.offset.varies_with for cut in stage.cuts)
                parts[buffer], sizes[buffer] = _Part(buffer, size, _far_run(access, stage), moves), 0
            sizes.setdefault(buffer, size)
        again += sum(sizes.values())
    footprint = _footprint(group, list(parts.values()))
    between = footprint.live + (footprint.read + footprint.written + footprint.weights) / len(group.stages)
    return _across_tiles(group, list(parts.values()), footprint.live, cpu) + _reused(
        again, between, cpu
    ), footprint


def operand_transfers(stage: TiledStage, cpu: Cpu) -> Transfers:
    """A contraction reads its left operand again for each block of columns."""
    if (roles := stage_profile(stage.mdh)[0]) is None:
        return Transfers()
    extents, blocking = tile_extents(stage), blocking_of(stage, roles, cpu)
    batch, rows, columns, depth = (
        math.prod(extents[axis] for axis in axes)
        for axes in (roles.batch, roles.rows, roles.columns, stage.mdh.reduced)
    )
    width, size = min(blocking.width * blocking.panels, columns), bytes_of(blocking.dot.left)
    in_place = blocking.left_run is not None and isinstance(roles.left, Load)
    left = _bytes(roles.left, stage, extents) / batch if in_place else rows * depth * size  # type: ignore[arg-type]
    blocks = math.ceil(columns / max(width, 1))
    return _reused(batch * left * max(blocks - 1, 0), left + 2 * depth * width * size, cpu)


def _across_tiles(group: TileGroup, parts: list[_Part], live: float, cpu: Cpu) -> Transfers:
    """A core takes consecutive tiles. Going outwards, a cut either brings new parts or repeats the last."""
    tiles = max(group.tiles.hint / cpu.cores, 1)
    distinct, covered, found = [1.0] * len(parts), 1.0, Transfers()
    for n, cut in reversed(list(enumerate(group.stages[0].cuts))):
        count = max(min(cut.count.hint, tiles / covered), 1)
        between = live + sum(part.size * times for part, times in zip(parts, distinct, strict=True))
        covered *= count
        for number, part in enumerate(parts):
            if part.moves[n]:
                distinct[number] *= count
            else:
                found += _reused(
                    _effort(part, group) * distinct[number] * (count - 1) / covered, between, cpu
                )
    # Weights come from memory, since a model's outgrow the caches. The rest was written not long ago. How
    # long is judged by the largest tensor: by their sum, stitching would seem to push them out of the cache.
    recent = (
        max((p.buffer.byte_count for p in parts if not isinstance(p.buffer, Weight)), default=0) / cpu.cores
    )
    for part, times in zip(parts, distinct, strict=True):
        first = _effort(part, group) * times / covered
        is_far = isinstance(part.buffer, Weight) and part.buffer.byte_count > cpu.l1_bytes / 2
        if not is_far:
            found += _reused(first, 2 * recent + cpu.l1_bytes, cpu)
        elif (rounds := part.size * times / part.buffer.byte_count) >= 2:  # a small table, gathered from
            found += Transfers(memory=first / rounds) + _reused(
                first - first / rounds, part.buffer.byte_count, cpu
            )
        else:
            found += Transfers(memory=first)
    return found


def _reused(count: float, between: float, cpu: Cpu) -> Transfers:
    """A cache starts to miss when it is half full."""
    l1, l2, l3 = (
        min(max(between / size - 0.5, 0), 1)
        for size in (cpu.l1_bytes, cpu.l2_bytes, cpu.l2_bytes + cpu.l3_bytes / cpu.cores)
    )
    return Transfers(count * (l1 - l2), count * (l2 - l3), count * l3)


def _effort(part: _Part, group: TileGroup) -> float:
    return part.size * (1 + RUN_BYTES / part.run) * (WRITE_COST if part.buffer in group.outputs else 1)


def _bytes(access: Load | Store, stage: TiledStage, extents: dict[Axis, int]) -> float:
    """A window's taps touch what its neighbours do."""
    touched = bytes_touched(access, extents)
    moving = [axis for axis in extents if axis in access.offset.varies_with]
    if len(moving) < 2 or any(access.offset.stride(axis) is None for axis in moving):
        return touched
    count, span = 1.0, 1
    for stride, extent in sorted((step(access.offset, axis), extents[axis]) for axis in moving):
        count *= extent if stride >= span else (span + stride * (extent - 1)) / span
        span += stride * (extent - 1)
    return min(touched, count * bytes_of(access.buffer.dtype))


def _far_run(access: Load | Store, stage: TiledStage) -> int:
    """A core takes consecutive tiles, so a run goes on through the last cut."""
    mdh, extents = stage.mdh, tile_extents(replace(stage, cuts=stage.cuts[:-1]))
    if stage.cuts and abs(step(access.offset, stage.cuts[-1].axis)) == 1 and len(mdh.axes) > len(stage.cuts):
        extents = tile_extents(stage)  # but not across the rows of a strip of columns
    if isinstance(access, Load) and is_weight(access):
        return _UNBROKEN  # laid out to suit
    return run_bytes(access, mdh, extents)


def _footprint(group: TileGroup, parts: list[_Part]) -> Footprint:
    weights = [part for part in parts if isinstance(part.buffer, Weight)]
    written = [part for part in parts if part.buffer in group.outputs]
    read = [part for part in parts if part not in weights and part not in written]
    large = max((part.buffer.byte_count for part in (*read, *written)), default=0) / 8
    sizes = (sum(part.size for part in each) for each in (read, written, weights))
    runs = (
        min((p.run for p in each if p.buffer.byte_count >= large), default=_UNBROKEN)
        for each in (read, written)
    )
    return Footprint(*sizes, live_bytes(group), *runs)  # type: ignore[call-arg]
