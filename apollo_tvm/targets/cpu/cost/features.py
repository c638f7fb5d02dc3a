"""What the learned model sees of a tile loop. All is read from its MDHs, parameters and target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import lru_cache

from apollo_tvm.cost.traffic import bytes_moved
from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.schedule.layout import Parameters, TileGroup, tile_extents
from apollo_tvm.targets.cpu.cost.tile_cost import compute_cycles, far_run_bytes, stage_profile, tile_cost
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import blocking_of
from relay_passes.expr.scalar import Load, work


@dataclass(frozen=True)
class _Loop:
    """Counts and sizes are base-2 logarithms; sizes are in units of a cache."""

    stages: float
    tiles_per_core: float
    balance: float
    tile_cycles: float
    cache_share: float
    memory_share: float
    multiplying_share: float
    reducing_share: float
    held_in_l1: float
    held_in_l2: float
    streamed: float
    weights: float
    moved: float
    shortest_run: float
    unroll: float
    prefetch: float


@dataclass(frozen=True)
class _Stage:
    """Of the stage that computes longest. One that is no contraction has rows and columns too."""

    rows: float
    columns: float
    depth: float
    work: float
    register_rows: float = 0
    register_vectors: float = 0
    efficiency: float = 0
    left_is_packed: float = 0
    right_is_weight: float = 0
    depth_alignment: float = 0
    """Rows that lie a large power of two apart compete for the same sets of a cache."""


_OF_THE_SCHEDULE = (
    "unroll prefetch work register_rows register_vectors efficiency left_is_packed right_is_weight "
    "depth depth_alignment"
).split()
OF_THE_TILE = [field.name not in _OF_THE_SCHEDULE for field in (*fields(_Loop), *fields(_Stage))]


@lru_cache(maxsize=4096)
def features_of(group: TileGroup, cpu: Cpu) -> tuple[float, ...]:
    cost, tiles = tile_cost(group, cpu), max(group.tiles.hint, 1)
    tuned = replace(cpu, parameters=Parameters(group.parameters.vectors))
    cycles = [compute_cycles(stage, tuned) for stage in group.stages]
    multiplies = [stage_profile(stage.mdh)[0] is not None for stage in group.stages]
    reduces = [bool(s.mdh.reduced) and not m for s, m in zip(group.stages, multiplies, strict=True)]
    held = cost.streamed_bytes + cost.live_bytes
    moved, shortest_run = _traffic(replace(group, parameters=Parameters()))
    loop = _Loop(
        stages=len(group.stages),
        tiles_per_core=_log(tiles / cpu.cores),
        balance=_covered(group) * tiles / (math.ceil(tiles / cpu.cores) * cpu.cores),
        tile_cycles=_log(cost.cycles),
        cache_share=cost.cache_cycles / cost.cycles,
        memory_share=cost.memory_cycles / cost.cycles,
        multiplying_share=sum(n * each for n, each in zip(cycles, multiplies, strict=True)) / cost.cycles,
        reducing_share=sum(n * each for n, each in zip(cycles, reduces, strict=True)) / cost.cycles,
        held_in_l1=_log(held / cpu.l1_bytes),
        held_in_l2=_log((held + cost.weight_bytes) / cpu.l2_bytes),
        streamed=_log(cost.streamed_bytes / cpu.l2_bytes),
        weights=_log(cost.weight_bytes / cpu.l2_bytes),
        moved=_log(moved / cpu.l2_bytes),
        shortest_run=_log(shortest_run),
        unroll=group.parameters.unroll,
        prefetch=group.parameters.prefetch,
    )
    longest = _stage(group, cycles.index(max(cycles)), tuned)
    return tuple(round(float(value), 2) for value in (*astuple(loop), *astuple(longest)))


def shares_of(features: Sequence[float]) -> list[float]:
    """How the prior's cycles divide among the caches, memory, matmuls, reductions and all else."""
    loop = _Loop(*features[: len(fields(_Loop))])
    named = [loop.cache_share, loop.memory_share, loop.multiplying_share, loop.reducing_share]
    return [*named, max(1 - sum(named), 0)]


def _stage(group: TileGroup, number: int, cpu: Cpu) -> _Stage:
    stage = group.stages[number]
    extents, (roles, along, _) = tile_extents(stage), stage_profile(stage.mdh)
    depth = math.prod(extents[axis] for axis in stage.mdh.reduced)
    effort = _log(work([store.value for store in stage.mdh.stores]))
    if roles is None:
        columns = max(extents[along], 1) if along else 1
        return _Stage(_log(math.prod(extents.values()) / columns), _log(columns), _log(depth), effort)
    rows, columns = (math.prod(extents[axis] for axis in axes) for axes in (roles.rows, roles.columns))
    tile = blocking_of(stage, roles, cpu)
    efficiency = tile.efficiency
    return _Stage(
        _log(rows),
        _log(columns),
        _log(depth),
        effort,
        tile.rows,
        tile.vectors,
        efficiency,
        not isinstance(roles.left, Load),
        is_weight(roles.right),
        _log(depth & -depth),
    )


@lru_cache(maxsize=4096)
def _traffic(group: TileGroup) -> tuple[int, int]:
    far = [
        (a, s) for s in group.stages for a in s.mdh.accesses if a.buffer in (*group.inputs, *group.outputs)
    ]
    largest = max(access.buffer.byte_count for access, _ in far)
    return bytes_moved(group), min(far_run_bytes(a, s) for a, s in far if 8 * a.buffer.byte_count >= largest)


def _covered(group: TileGroup) -> float:
    """The share of the tiles' points that lie inside the stage."""
    cuts = group.stages[0].cuts
    return math.prod(cut.axis.extent.hint / max(cut.count.hint * cut.length, 1) for cut in cuts)


def _log(value: float) -> float:
    return math.log2(max(value, 2**-12))
