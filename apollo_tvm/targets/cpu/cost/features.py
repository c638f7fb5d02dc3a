"""What the learned model sees of a tile loop. All is read from its MDHs, parameters and target.

Times are shares of the roofline's, and sizes are in units of a cache, so that one model serves every CPU.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import lru_cache

import numpy as np

from apollo_tvm.mdh.contraction import is_weight
from apollo_tvm.schedule.layout import TileGroup, tile_extents
from apollo_tvm.targets.cpu.cost.instructions import slots_of, stage_profile
from apollo_tvm.targets.cpu.cost.tile_cost import slot_seconds, tile_cost, with_blocking
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import blocking_of
from relay_passes.expr.scalar import bytes_of, work


@dataclass(frozen=True)
class _Loop:
    """Counts and sizes are base-2 logarithms."""

    multiplying: float
    packing: float
    sweeping: float
    entering: float
    l2: float
    l3: float
    memory: float
    stages: float
    tiles_per_core: float
    covered: float
    """The share of the tiles' points that lie inside the stage."""
    slots: float
    held_in_l1: float
    held_in_l2: float
    live: float
    read: float
    written: float
    weights: float
    tensors_in_l2: float
    shortest_read: float
    shortest_write: float
    unroll: float
    prefetch: float


@dataclass(frozen=True)
class _Stage:
    """Of the stage that computes longest. One that is no contraction has rows and columns too."""

    share: float
    rows: float
    vectors: float
    depth: float
    work: float
    efficiency: float = 0
    registers: float = 0
    """The share that holds results."""
    loads_per_product: float = 0
    panels: float = 0
    block_in_l2: float = 0
    left_in_l2: float = 0
    left_run: float = 0
    packs_right: float = 0
    right_is_weight: float = 0
    depth_alignment: float = 0
    """Rows that lie a large power of two apart compete for the same sets of a cache."""


NAMES = [field.name for field in (*fields(_Loop), *fields(_Stage))]


@lru_cache(maxsize=4096)
def features_of(group: TileGroup, cpu: Cpu) -> tuple[float, ...]:
    cost, tuned = tile_cost(group, cpu), with_blocking(group, cpu)
    seconds, size = cost.seconds, cost.footprint
    terms = (cost.multiplying, cost.packing, cost.sweeping, cost.entering, cost.l2, cost.l3, cost.memory)
    read = {load.buffer for stage in group.stages for load in stage.mdh.loads}.intersection(group.inputs)
    tensors = sum(buffer.byte_count for buffer in (*read, *group.outputs))
    loop = _Loop(  # type: ignore[misc]
        *(term / seconds for term in terms),
        stages=len(group.stages),
        tiles_per_core=_log(group.tiles.hint / cpu.cores),
        covered=math.prod(c.axis.extent.hint / max(c.count.hint * c.length, 1) for c in group.stages[0].cuts),
        slots=_log(seconds / slot_seconds(cpu)),
        held_in_l1=_log(size.held / cpu.l1_bytes),
        held_in_l2=_log(size.held / cpu.l2_bytes),
        live=_log(size.live / cpu.l2_bytes),
        read=_log(size.read / cpu.l2_bytes),
        written=_log(size.written / cpu.l2_bytes),
        weights=_log(size.weights / cpu.l2_bytes),
        tensors_in_l2=_log(tensors / cpu.l2_bytes / cpu.cores),
        shortest_read=_log(size.shortest_read),
        shortest_write=_log(size.shortest_write),
        unroll=group.parameters.unroll,
        prefetch=group.parameters.prefetch,
    )
    return tuple(np.round([*vars(loop).values(), *vars(_longest(group, tuned)).values()], 2).tolist())


def _longest(group: TileGroup, cpu: Cpu) -> _Stage:
    slots = [slots_of(stage, cpu).total for stage in group.stages]
    stage, share = group.stages[slots.index(max(slots))], max(slots) / sum(slots)
    extents, (roles, along) = tile_extents(stage), stage_profile(stage.mdh)
    depth = math.prod(extents[axis] for axis in stage.mdh.reduced)
    effort = _log(work([store.value for store in stage.mdh.stores]))
    if roles is None:
        columns = max(extents[along], 1) if along else 1
        return _Stage(
            share, _log(math.prod(extents.values()) / columns), _log(columns / cpu.lanes), _log(depth), effort
        )
    rows, columns = (math.prod(extents[axis] for axis in axes) for axes in (roles.rows, roles.columns))
    blocking = blocking_of(stage, roles, cpu)
    height = min(blocking.rows, max(rows, 1))
    element = bytes_of(blocking.dot.left)
    return _Stage(
        share,
        _log(rows / blocking.rows),
        _log(columns / blocking.lanes),
        _log(depth),
        effort,
        efficiency=blocking.efficiency,
        registers=height * blocking.vectors / cpu.registers,
        loads_per_product=1 / height + 1 / blocking.vectors,
        panels=_log(blocking.panels),
        block_in_l2=_log(
            blocking.panels * blocking.width * min(depth, blocking.depth) * element / cpu.l2_bytes
        ),
        left_in_l2=_log(rows * depth * element / cpu.l2_bytes),
        left_run=-1 if blocking.left_run is None else _log(blocking.left_run or 1024),
        packs_right=blocking.packs_right,
        right_is_weight=is_weight(roles.right),
        depth_alignment=_log(depth & -depth),
    )


def _log(value: float) -> float:
    return math.log2(max(value, 2**-12))
