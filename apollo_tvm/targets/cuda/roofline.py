"""A roofline for GPUs: issue slots, bytes, the latency that resident blocks cannot hide, and launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from apollo_tvm.cost.model import Times
from apollo_tvm.cost.traffic import bytes_moved, bytes_touched, live_bytes, run_bytes
from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import Store
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.schedule.layout import TiledStage, TileGroup, tile_extents
from apollo_tvm.targets.cuda.hardware import Gpu
from apollo_tvm.targets.cuda.schedule.open_rows import is_unbounded, with_open_rows_recomputed
from apollo_tvm.targets.cuda.schedule.parameters import (
    block_threads,
    matrix_roles,
    panel_of,
    reduction_roles,
    shape_of,
    sweep_roles,
    widest_vector,
)
from apollo_tvm.targets.cuda.schedule.runs import vector_of
from apollo_tvm.targets.cuda.schedule.spread import Spread, spread_of
from apollo_tvm.targets.cuda.tensor_cores import GROUP_ROWS
from relay_passes.expr.index import SIZE_HINT, Size, as_index
from relay_passes.expr.scalar import work
from relay_passes.expr.term import find, substitute

BLOCK_INSTRUCTIONS = 40  # for a thread to find its place
BARRIER_CYCLES = 40
SHUFFLE_CYCLES = 30
SHARED_LOAD_SLOTS = 8  # issue slots that the shared memory needs for 128 bits to each thread
TENSOR_CORE_GAIN = 16  # products in the time of one FMA
PARTIAL_LINE_BYTES = 32  # what starting another contiguous run costs
# Small tiles save a short product microseconds, but made one of 4096³ take 30 times as long on an H100.
OPEN_PRODUCT_LENGTH = 2048
EXPOSED = 0.2  # the share of the smaller terms that the largest does not hide


@dataclass(frozen=True)
class _Block:
    """What one tile asks of a multiprocessor."""

    instructions: float = 0
    waiting_cycles: float = 0
    registers: int = 32
    shared_bytes: float = 0


@dataclass(frozen=True)
class GpuRoofline:
    gpu: Gpu
    name = "roofline"
    ranks_parameters = False

    def for_stitching(self, together: TileGroup, parts: Sequence[TileGroup]) -> Times:
        return self.seconds([together]), [self.seconds([each]) for each in parts]

    def best(self, groups: Sequence[TileGroup]) -> TileGroup:
        return min(groups, key=lambda group: self._seconds([group], [_tiles_at_length(group)]))

    def seconds(self, branches: Sequence[TileGroup]) -> float:
        return self._seconds(branches, [max(branch.tiles.hint, 1) for branch in branches])

    def _seconds(self, branches: Sequence[TileGroup], counts: Sequence[int]) -> float:
        gpu = self.gpu
        if isinstance(stream := branches[0].stages[0].mdh, Streamed):
            busy = min(counts[0], gpu.multiprocessors)
            return gpu.launch_seconds + 2 * stream.iterations / (busy * gpu.lanes * gpu.cycles_per_second)
        blocks = [_block(branch, gpu) for branch in branches]
        threads = max(map(block_threads, branches))
        resident = min(
            gpu.resident_threads // threads,
            gpu.registers // (threads * max(block.registers for block in blocks)),
            gpu.shared_bytes // max(*(block.shared_bytes for block in blocks), 1),
        )
        turns = math.ceil(sum(counts) / gpu.multiprocessors)  # of the busiest multiprocessor

        def mean(values: Sequence[float]) -> float:
            return sum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)

        cycles = (
            turns * mean([block.instructions for block in blocks]) / gpu.lanes,
            turns * mean([_fetched_bytes(branch) for branch in branches]) / gpu.l2_bytes_per_cycle,
            math.ceil(turns / max(resident, 1)) * max(block.waiting_cycles for block in blocks),
        )
        terms = [each / gpu.cycles_per_second for each in cycles]
        terms.append(sum(map(bytes_moved, branches)) / gpu.memory_bytes_per_second)
        exposed = EXPOSED * (1 + 1 / max(min(resident, turns), 1))  # a lone block loads and computes in turn
        return gpu.launch_seconds + max(terms) + exposed * (sum(terms) - max(terms))

    def footprint(self, group: TileGroup) -> float:
        return _block(group, self.gpu).shared_bytes

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        gpu = self.gpu
        saved = bytes_saved / gpu.memory_bytes_per_second + gpu.launch_seconds
        return instructions / (gpu.multiprocessors * gpu.lanes * gpu.cycles_per_second) <= saved


def _tiles_at_length(group: TileGroup) -> int:
    """How many there are, if a product's open lengths are long."""
    sizes = find([group.tiles], Size) if any(matrix_roles(stage.mdh) for stage in group.stages) else []
    long = {size: as_index(OPEN_PRODUCT_LENGTH) for size in sizes if size.hint == SIZE_HINT}
    return max(substitute([group.tiles], long)[0].hint, 1)


@lru_cache(maxsize=4096)
def _fetched_bytes(group: TileGroup) -> float:
    """What one tile takes from and gives to the L2 cache."""
    sizes: dict[object, float] = {}
    for stage in group.stages:
        for access in stage.mdh.accesses:
            if access.buffer in (group.outputs if isinstance(access, Store) else group.inputs):
                size = bytes_touched(access, tile_extents(stage))
                waste = 1 + PARTIAL_LINE_BYTES / run_bytes(access, stage.mdh, tile_extents(stage))
                sizes[access.buffer] = max(sizes.get(access.buffer, 0), size * waste)
    return sum(sizes.values())


@lru_cache(maxsize=4096)
def _block(group: TileGroup, gpu: Gpu) -> _Block:
    group = with_open_rows_recomputed(group)
    threads, widest = block_threads(group), widest_vector(group.stages)
    parts, spreads = [], []
    for stage in group.stages:
        if matrices := matrix_roles(stage.mdh):
            parts.append(_contraction(stage, matrices, threads, gpu))
        else:
            roles = sweep_roles(stage, group.stages)
            spreads.append(
                spread_of(*shape_of(stage, roles), threads, min(vector_of(stage, roles.columns), widest))
            )
            far = any(buffer in group.inputs for buffer in stage.mdh.inputs)
            parts.append(_sweep(stage, spreads[-1], gpu.memory_latency_cycles if far else SHUFFLE_CYCLES))
    kept = _kept_bytes(group)
    # An estimate: StitchMemory proves what really stays in registers, and ptxas reports spills.
    private = len(spreads) == len(parts) and len(set(spreads)) == 1 and spreads[0].unrolled
    registers = max(part.registers for part in parts) + (int(kept) // 4 // threads if private else 0)
    private = private and registers <= min(gpu.registers // threads, 255)
    return _Block(
        sum(part.instructions for part in parts) + threads * BLOCK_INSTRUCTIONS,
        sum(part.waiting_cycles for part in parts),
        registers,
        max(part.shared_bytes for part in parts) + (0 if private else kept),
    )


def _kept_bytes(group: TileGroup) -> float:
    for stage in group.stages:
        if any(s.buffer in group.intermediates and is_unbounded(stage, s) for s in stage.mdh.stores):
            return math.inf
    return live_bytes(group)


def _sweep(stage: TiledStage, spread: Spread, latency: float) -> _Block:
    mdh, roles = stage.mdh, reduction_roles(stage.mdh)
    rows, columns = spread.row_steps.hint, spread.column_steps.hint
    per_point = work([store.value for store in mdh.stores]) + len(mdh.accesses) * (1 + 3 / spread.vector)
    if mdh.reduced and not roles:  # a window
        per_point *= math.prod(axis.extent.hint for axis in mdh.reduced)
    instructions = spread.points.hint * per_point
    waiting = latency * (1 if spread.unrolled else math.ceil(spread.points.hint / 16))
    if roles:
        folds_rows = not set(roles.rows).isdisjoint(mdh.reduced)
        rounds, sharers = (columns, spread.height) if folds_rows else (rows, spread.width)
        steps = math.log2(sharers)
        instructions += rounds * (3 * steps * (spread.vector if folds_rows else 1) + 8)
        waiting += steps * SHUFFLE_CYCLES + rounds * 2 * BARRIER_CYCLES * (folds_rows or sharers > 32)
        waiting += 0 if spread.unrolled else (rounds - 1) * latency
    return _Block(instructions * spread.threads, waiting, shared_bytes=spread.threads * 16 * bool(roles))


def _contraction(stage: TiledStage, roles: Contraction, threads: int, gpu: Gpu) -> _Block:
    extents, panel = tile_extents(stage), panel_of(stage, roles, gpu)
    batch, rows, columns, depth = (
        math.prod(extents[axis] for axis in axes)
        for axes in (roles.batch, roles.rows, roles.columns, stage.mdh.reduced)
    )
    panels = batch * math.ceil(rows / panel.rows) * math.ceil(columns / panel.columns)
    passes, results = math.ceil(depth / panel.depth), panel.rows * panel.columns
    loads = SHARED_LOAD_SLOTS / 4 * (1 / panel.unit_rows + 1 / panel.unit_columns)
    if panel.by_groups:  # a group reads each operand once for all its warps, and no register holds them
        loads = SHARED_LOAD_SLOTS / 4 * (1 / GROUP_ROWS + 1 / panel.unit_columns)
    per_product = max(1 / TENSOR_CORE_GAIN, loads) if panel.mma else 1 + loads / 2
    staging = panel.rows * (5 + work([roles.left])) + panel.columns * (5 + work([roles.right]))
    epilogue = results * (4 + work([store.value for store in stage.mdh.stores]))
    instructions = panels * (passes * panel.depth * (results * per_product + staging) + epilogue)
    waiting = panels * ((passes / panel.ahead + 1) * gpu.memory_latency_cycles + passes * 2 * BARRIER_CYCLES)
    return _Block(instructions, waiting, 64 + results // threads, panel.shared_bytes)
