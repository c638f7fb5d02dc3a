"""The few named parameters of the CUDA schedules, and the tiles worth costing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.mdh.canonical import Form, form_of, memory_order, transposed_loads
from apollo_tvm.mdh.contraction import Contraction, as_matrices, find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.schedule.layout import TileBuffer, TiledStage, TileGroup, tile_extents
from apollo_tvm.schedule.tiles import Cut, even_length
from apollo_tvm.targets.cuda.codegen.writer import WARP
from apollo_tvm.targets.cuda.hardware import KIB, Gpu
from apollo_tvm.targets.cuda.schedule.open_rows import with_open_rows_recomputed
from apollo_tvm.targets.cuda.schedule.runs import tile_lengths
from apollo_tvm.targets.cuda.schedule.spread import UNROLLED_POINTS, power_above
from apollo_tvm.targets.cuda.tensor_cores import FRAGMENT, GROUP_ROWS, Mma, instruction_for
from relay_passes.expr.index import Axis, Index, product
from relay_passes.expr.ranges import recast
from relay_passes.expr.scalar import Load, bytes_of, work

USUAL_THREADS, MOST_THREADS = 256, 1024
STAGING_BYTES = 36 * KIB  # for a transpose
TRANSPOSED_SIDE = 64
FETCHED_BYTES = 80  # of the next block of a matmul, in the registers of one thread
PANEL_SIDES = (16, 32, 64, 128)
GROUP_COLUMNS = 256  # the most that a warp group multiplies at once
BANKS_BYTES = 128  # one line of shared memory


@dataclass(frozen=True)
class Roles:
    """A stage's axes as rows and columns. The columns are contiguous in memory."""

    rows: Sequence[Axis]
    columns: Sequence[Axis]


@dataclass(frozen=True)
class Panel:
    """The block of a contraction's results that is in registers at one time."""

    rows: int
    columns: int
    depth: int
    """Reduced iterations that are in shared memory at one time."""
    unit_rows: int
    unit_columns: int
    """What one thread holds; on tensor cores, one warp."""
    slices: int
    """Groups of threads that share the depth, where the results are too few for all."""
    dtype: str
    """Of the left operand in shared memory. The right one's is as wide."""
    mma: Mma | None
    stages: int
    """Blocks of the depth that have room in shared memory."""
    by_groups: bool = False

    @property
    def in_flight(self) -> int:
        """Blocks whose products may still be under way when the next one's start."""
        return int(self.by_groups and self.stages > 3)

    @property
    def ahead(self) -> int:
        """Blocks that travel while one is multiplied."""
        return max(self.stages - 1 - self.in_flight, 1)

    @property
    def shared_bytes(self) -> int:
        operands = self.stages * (self.rows + self.columns + (0 if self.mma else 8)) * self.depth
        exchanged = (self.slices > 1) * USUAL_THREADS * 16 * max(bytes_of(self.dtype), 4)
        return max(operands * bytes_of(self.dtype), exchanged)


@lru_cache(maxsize=4096)
def matrix_roles(mdh: Mdh) -> Contraction | None:
    """A product with a single row reuses nothing, and is scheduled as a reduction."""
    roles = find_contraction(mdh)
    return roles if roles and roles.rows else None


@lru_cache(maxsize=4096)
def reduction_roles(mdh: Mdh) -> Roles | None:
    if not mdh.reduced or matrix_roles(mdh) or form_of(mdh) is Form.WINDOW:
        return None
    order = memory_order(mdh)
    kept, reduced = ([axis for axis in order if axis in axes] for axes in (mdh.kept, mdh.reduced))
    return Roles(kept, reduced) if order[-1] in reduced else Roles(reduced, kept)


def sweep_roles(stage: TiledStage, neighbours: Sequence[TiledStage]) -> Roles:
    """A pointwise stage takes the rows of a reduction beside it, so that the two can share registers."""
    if roles := reduction_roles(stage.mdh):
        return roles
    kept = stage.mdh.kept
    shapes = [shape_of(each, roles) for each in neighbours if (roles := reduction_roles(each.mdh))]
    candidates = [Roles(kept[:at], kept[at:]) for at in range(len(kept) + 1)]
    return next((roles for roles in candidates if shape_of(stage, roles) in shapes), candidates[0])


def shape_of(stage: TiledStage, roles: Roles) -> tuple[Index, Index]:
    lengths = tile_lengths(stage)
    return product(lengths[axis] for axis in roles.rows), product(lengths[axis] for axis in roles.columns)


def widest_vector(stages: Sequence[TiledStage]) -> int:
    """Elements in 128 bits of the largest tensor."""
    buffers = [access.buffer for stage in stages for access in stage.mdh.accesses]
    largest = max(buffers, key=lambda buffer: (buffer.size.hint, -bytes_of(buffer.dtype)))
    return 8 if bytes_of(largest.dtype) <= 2 else 4


def block_threads(group: TileGroup) -> int:
    """More than usual where that keeps a reduction's tile in registers, or its long row in flight."""
    if group.is_stream:
        return USUAL_THREADS
    stages = with_open_rows_recomputed(group).stages
    if any(matrix_roles(stage.mdh) for stage in stages):
        return USUAL_THREADS
    points = [math.prod(tile_extents(s).values()) for s in stages if reduction_roles(s.mdh)]
    return min(max(power_above(max(points, default=1)) // UNROLLED_POINTS, USUAL_THREADS), MOST_THREADS)


def staged_loads(stage: TiledStage) -> dict[Axis, list[Load]]:
    """The transposed loads that go through shared memory: as many as fit."""
    lengths = tile_lengths(stage)
    points = product(lengths.values()).value
    staged: dict[Axis, list[Load]] = {}
    free: float = STAGING_BYTES
    for down, reads in transposed_loads(stage.mdh).items() if points and not stage.mdh.reduced else ():
        for read in (read for read in reads if not isinstance(read.buffer, TileBuffer)):
            free -= (points or 0) * (1 + 1 / lengths[down].hint) * bytes_of(read.dtype)
            if free >= 0 and lengths[down].hint > 1 and not any(read in each for each in staged.values()):
                staged.setdefault(down, []).append(read)
    return staged


def panel_of(stage: TiledStage, roles: Contraction, gpu: Gpu) -> Panel:
    extents = tile_extents(stage)
    rows, columns = (power_above(math.prod(extents[a] for a in axes)) for axes in (roles.rows, roles.columns))
    mma = instruction_for(roles.left, roles.right, gpu)
    needed = power_above(math.prod(extents[axis] for axis in stage.mdh.reduced))
    if mma and (panel := _panel_for_groups(rows, columns, needed, mma, gpu)):
        return panel
    dtype = mma.left if mma else roles.left.dtype
    units, side = (USUAL_THREADS // WARP, FRAGMENT) if mma else (USUAL_THREADS, 4)
    most = USUAL_THREADS * 64 * 4 // bytes_of(roles.left.dtype)  # 64 registers of sums for each thread
    rows = min(max(rows, side), 128)
    columns = min(max(columns, side), 256, most // rows)
    unit_rows = unit_columns = side
    while (rows // unit_rows) * (columns // unit_columns) > units:
        if unit_rows < unit_columns and unit_rows < rows or unit_columns == columns:
            unit_rows *= 2
        else:
            unit_columns *= 2
    slices = units // ((rows // unit_rows) * (columns // unit_columns))
    # As deep as the registers that hold the next block allow: each block costs two barriers and a wait.
    affordable = power_above(FETCHED_BYTES * USUAL_THREADS // bytes_of(dtype) // (rows + columns) + 1) // 2
    is_copied = gpu.copies_asynchronously and not work([recast(roles.left, dtype)])
    if is_copied and mma:
        affordable = max(affordable, BANKS_BYTES // bytes_of(dtype))
    shallowest = max(slices * (mma.depth if mma else 1), 4)
    depth = max(min(affordable, needed), shallowest)
    stages = 3 if is_copied and needed > 2 * depth else 2 if mma or (is_copied and needed > depth) else 1
    panel = Panel(rows, columns, depth, unit_rows, unit_columns, slices, dtype, mma, stages)
    # Threads gain little from deep stages, and a stitched tile needs the room.
    room = gpu.shared_bytes // (1 if mma or stages == 1 else 3)
    while panel.shared_bytes > room and panel.depth > shallowest:
        panel = replace(panel, depth=panel.depth // 2)
    return panel


def _panel_for_groups(rows: int, columns: int, needed: int, mma: Mma, gpu: Gpu) -> Panel | None:
    """The block's two warp groups lie one above the other, or else side by side."""
    rows, columns, depth = (
        min(rows, 2 * GROUP_ROWS),
        min(columns, GROUP_COLUMNS),
        BANKS_BYTES // bytes_of(mma.left),
    )
    each = columns * rows // (2 * GROUP_ROWS)
    if not gpu.has_warp_groups or rows < GROUP_ROWS or each < GROUP_ROWS or needed < depth:
        return None
    # With the widest, a block is alone on its multiprocessor, and no other fills its pauses.
    stages = min(4 if each == GROUP_COLUMNS else 3, max(needed // depth, 2))
    panel = Panel(rows, columns, depth, FRAGMENT, each, 1, mma.left, mma, stages, by_groups=True)
    return panel if panel.shared_bytes <= gpu.shared_bytes else None


def panel_shapes(mma: Mma | None, gpu: Gpu) -> list[tuple[int, ...]]:
    widest = [(2 * GROUP_ROWS, GROUP_COLUMNS)] * bool(mma and gpu.has_warp_groups)
    return [*itertools.product(PANEL_SIDES, repeat=2), *widest]


def tilings_alone(mdh: Mdh, gpu: Gpu) -> Iterator[TiledStage]:
    """Ways to tile a stage that has a kernel to itself."""
    if mdh.iterations == 0:
        yield TiledStage(mdh, tuple(Cut(axis, 1) for axis in mdh.kept))
    elif matrices := matrix_roles(mdh):
        m = as_matrices(mdh, matrices, merge_depth=False)
        for sides in panel_shapes(instruction_for(matrices.left, matrices.right, gpu), gpu):
            cuts = [Cut(axis, side) for axis, side in zip((m.row, m.column), sides, strict=True)]
            needed = (cut for cut in cuts if cut.length < cut.axis.extent.interval[1])
            yield TiledStage(m.mdh, (*(Cut(axis, 1) for axis in m.batch), *needed))
    elif reduction_roles(mdh):
        kept = [axis for axis in memory_order(mdh) if axis in mdh.kept]
        for power in range(11):
            yield TiledStage(mdh, (*([Cut(*mdh.block)] if mdh.block else []), *_cuts(kept, 1 << power)))
    elif not mdh.reduced and (transposed := transposed_loads(mdh)):
        down, across = next(iter(transposed)), mdh.kept[-1]
        order = [*(axis for axis in mdh.kept[:-1] if axis is not down), down, across]
        for side in (TRANSPOSED_SIDE // 2, TRANSPOSED_SIDE):
            yield TiledStage(mdh, _cuts(order, side * side, {across: side}))
    else:
        for vectors in (1, 2, 4):
            yield TiledStage(mdh, _cuts(mdh.kept, USUAL_THREADS * 4 * vectors))


def _cuts(axes: Sequence[Axis], wanted: int, longest: Mapping[Axis, int] | None = None) -> tuple[Cut, ...]:
    """Cuts that leave about `wanted` points in a tile, taken from the last axes first."""
    cuts: list[Cut] = []
    for axis in reversed(axes):
        length = min(max(wanted, 1), (longest or {}).get(axis, wanted) or 1)
        if axis.extent.value is None:  # it may be short, so leave some of the tile to the axes outside it
            length = length if axis is axes[0] else min(length, power_above(axis.extent.hint))
        elif axis.extent.value <= length:
            length = axis.extent.value
        else:
            length = even_length(axis, length, min(power_above(length + 1) // 2, 8) if not cuts else 1)
        if length < axis.extent.interval[1]:
            cuts.append(Cut(axis, length))
        wanted //= length
    return tuple(reversed(cuts))
