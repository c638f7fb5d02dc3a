"""What one tile costs a CPU core: instructions, and bytes from each level of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.cost.traffic import bytes_touched, live_bytes, run_bytes
from apollo_tvm.mdh.canonical import Form, form_of, memory_order, step
from apollo_tvm.mdh.contraction import Contraction, find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup, tile_extents
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import blocking_of
from relay_passes.expr.index import Axis
from relay_passes.expr.scalar import Buffer, Load, Scalar, Weight, work

STAGE_CYCLES = 60  # to enter a stage's loops
ROW_CYCLES = 12  # to combine a row's lanes
FAR_PACKING = 8  # more cycles for a vector of a learned weight, which each tile packs anew
EXPOSED = 0.3  # the share of the loading of weights and shared operands that is not hidden
WRITE_COST = 1.5  # a line is read before it is written
SUSTAINED = 0.4  # the share of the second cache's peak rate at which weights reach the FMAs
RUN_BYTES = 256  # what starting another contiguous run of far memory costs


@dataclass(frozen=True)
class TileCost:
    compute_cycles: float
    cache_cycles: float
    """For what passes between stages, once it outgrows the first cache."""
    memory_cycles: float
    streamed_bytes: int
    live_bytes: int
    weight_bytes: float

    @property
    def cycles(self) -> float:
        return self.compute_cycles + self.cache_cycles + self.memory_cycles


@lru_cache(maxsize=4096)
def tile_cost(group: TileGroup, cpu: Cpu) -> TileCost:
    tuned = replace(cpu, parameters=Parameters(group.parameters.vectors))
    compute = sum(compute_cycles(stage, tuned) for stage in group.stages)
    return replace(_traffic_cost(replace(group, parameters=Parameters()), cpu), compute_cycles=compute)


@lru_cache(maxsize=4096)
def _traffic_cost(group: TileGroup, cpu: Cpu) -> TileCost:
    runs: dict[Buffer, list[float]] = {}
    streamed = near = 0
    for stage in group.stages:
        extents = tile_extents(stage)
        for access in stage.mdh.accesses:
            buffer, size = access.buffer, bytes_touched(access, extents)
            near += size
            if buffer in group.inputs or (buffer in group.outputs and isinstance(access, Store)):
                streamed += size * (buffer not in runs and not isinstance(buffer, Weight))
                runs.setdefault(buffer, []).append(size * (1 + RUN_BYTES / far_run_bytes(access, stage)))
    live = live_bytes(group)
    weights = sum(max(sizes) for buffer, sizes in runs.items() if isinstance(buffer, Weight))
    held = streamed + live
    memory = sum(_far_cycles(group, buffer, sizes, held, weights, cpu) for buffer, sizes in runs.items())
    pressure = 1 + min(held / cpu.l2_bytes, 1) if held > cpu.l1_bytes / 2 else 0
    cache = (near - streamed) / (2 * cpu.l2_bytes_per_cycle) * pressure
    return TileCost(0, cache, memory, streamed, live, weights)


def _far_cycles(
    group: TileGroup, buffer: Buffer, sizes: Sequence[float], held: int, weights: float, cpu: Cpu
) -> float:
    """For one buffer, of which each of the tile's accesses takes `sizes` bytes."""
    far = max(sizes) + (0 if held <= cpu.tile_bytes else (sum(sizes) - max(sizes)) / 2)
    tiles_per_core = max(group.tiles.hint / cpu.cores, 1)
    fresh = min(far, max(2 * buffer.byte_count / cpu.cores, far) / tiles_per_core)
    packed = isinstance(buffer, Weight)
    exposed = fresh * (EXPOSED if packed else 1)
    if held + weights > cpu.l2_bytes:  # what neighbouring tiles share is no longer cached
        exposed += (far - fresh) * (EXPOSED if packed or far <= 2 * cpu.l2_bytes else 1)
    return exposed / cpu.memory_bytes_per_cycle * (WRITE_COST if buffer in group.outputs else 1)


def far_run_bytes(access: Load | Store, stage: TiledStage) -> int:
    """A core takes consecutive tiles, so a run goes on through the last cut."""
    mdh, extents = stage.mdh, tile_extents(replace(stage, cuts=stage.cuts[:-1]))
    if stage.cuts and abs(step(access.offset, stage.cuts[-1].axis)) == 1 and len(mdh.axes) > len(stage.cuts):
        extents = tile_extents(stage)  # but not across the rows of a strip of columns
    if isinstance(access, Load) and is_weight(access):
        return 1 << 20  # laid out to suit
    return run_bytes(access, mdh, extents)


@lru_cache(maxsize=1024)
def stage_profile(mdh: Mdh) -> tuple[Contraction | None, Axis | None, float]:
    """The stage's roles if it is a contraction, its vectorised axis, and its cycles per vector."""
    form = form_of(mdh)
    order = memory_order(mdh) if form in (Form.X_REDUCE, Form.Y_REDUCE, Form.ALL_REDUCE) else mdh.kept
    values = [*mdh.folds, *(store.value for store in mdh.swept_stores)] or [
        store.value for store in mdh.stores
    ]
    return find_contraction(mdh), order[-1] if order else None, 0.75 * work(values) + len(mdh.stores) + 1


def compute_cycles(stage: TiledStage, cpu: Cpu) -> float:
    extents = tile_extents(stage)
    roles, along, per_vector = stage_profile(stage.mdh)
    iterations, per_lane = math.prod(extents.values()), 2 / cpu.flops_per_cycle
    if roles is None:
        run = max(extents[along], 1) if along else 1
        padded = iterations // run * -(-run // cpu.lanes) * cpu.lanes
        return STAGE_CYCLES + padded * per_lane * per_vector + iterations // run * ROW_CYCLES
    tile = blocking_of(stage, roles, cpu)
    efficiency = tile.efficiency

    def points(value: Scalar) -> int:
        return math.prod(n for axis, n in extents.items() if axis in value.varies_with)

    columns = math.prod(extents[axis] for axis in roles.columns)
    packing = points(roles.left) * (0 if tile.left_run is not None else 3 + work([roles.left]))
    multiplying = max(
        iterations / max(efficiency, 0.01), _weight_cycles(roles, points(roles.right), cpu) / per_lane
    )
    if not is_weight(roles.right):
        far = any(isinstance(b, Buffer) and b.byte_count > cpu.l2_bytes for b in roles.right.varies_with)
        shared = far and roles.right.varies_with.isdisjoint(roles.batch)
        packing += points(roles.right) * (4 + FAR_PACKING * shared + work([roles.right]))
    results = math.prod(extents[axis] for axis in stage.mdh.kept)
    epilogue = results * (3 + work([store.value for store in stage.mdh.stores]))
    # The left block is read again for every panel, from far memory once it outgrows the cache.
    left_bytes = 4 * points(roles.left) / math.prod(extents[axis] for axis in roles.batch)
    panels = columns / (tile.width * tile.panels)
    spill = 4 * points(roles.left) * panels / cpu.memory_bytes_per_cycle * (left_bytes > cpu.l2_bytes / 2)
    return STAGE_CYCLES + (multiplying + packing + epilogue) * per_lane + spill


def _weight_cycles(roles: Contraction, count: int, cpu: Cpu) -> float:
    """To bring `count` weights to the FMAs. A tile of few rows waits for them."""
    if not is_weight(roles.right) or 4 * count <= cpu.l1_bytes / 2:
        return 0
    far = any(isinstance(b, Buffer) and b.byte_count > 2 * cpu.l2_bytes for b in roles.right.varies_with)
    return 4 * count / (cpu.memory_bytes_per_cycle if far else SUSTAINED * cpu.l2_bytes_per_cycle)
