"""The few named parameters of the CPU schedules, and their untuned values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from apollo_tvm.mdh.canonical import Form, form_of, memory_order, step, transposed_loads
from apollo_tvm.mdh.contraction import Contraction, as_matrices, find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup, tile_extents
from apollo_tvm.schedule.tiles import Cut, cut_outermost, even_length, fixed_first
from apollo_tvm.targets.cpu.hardware import Cpu
from relay_passes.expr.index import Axis, as_index, product
from relay_passes.expr.scalar import TRUE, Load, Scalar
from relay_passes.expr.term import substitute

MOST_ROWS = 12
DEPTH_UNROLL = 4
DEPTH = 512  # fixed, because it decides the order of the additions


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    vectors: int
    depth: int
    """Reduced iterations between two passes over the rows."""


@lru_cache(maxsize=4096)
def register_tile(rows: int, columns: int, cpu: Cpu) -> tuple[RegisterTile, float]:
    """The best register tile for a block of results, and the share of peak that it can reach."""
    rows, vectors = max(rows, 1), max(-(-columns // cpu.lanes), 1)

    def pieces(total: int, size: int) -> list[tuple[int, int]]:
        return [(size, total // size), (total % size, int(total % size > 0))]

    def slots(height: int, width: int) -> float:
        """An FMA takes one; so does a load, on other ports; eight in flight hide the latency."""
        return sum(
            n * m * (max(h * w, h + w, 8) + 0.25 * h + 0.5 * w)
            for h, n in pieces(rows, height)
            for w, m in pieces(vectors, width)
        )

    shapes = [(h, w) for h in range(1, MOST_ROWS + 1) for w in range(1, 9) if h * w + w + 1 <= cpu.registers]
    if cpu.parameters.vectors:
        shapes = [shape for shape in shapes if shape[1] == min(cpu.parameters.vectors, vectors)] or shapes
    height, width = min(shapes, key=lambda shape: slots(*shape))
    useful = rows * columns / cpu.lanes
    return RegisterTile(height, width, DEPTH), min(1.15 * max(useful, 1) / slots(height, width), 1)


def is_wide(columns: int, cpu: Cpu) -> bool:
    return columns > 2 * cpu.lanes


def reads_in_place(left: Scalar, depth: Axis, wide: bool) -> bool:
    """A convolution's taps cost divisions in every step, so with many columns it pays to copy them once."""
    if not isinstance(left, Load) or left.guard is not TRUE or left.buffer.dtype != left.dtype:
        return False
    if wide:
        return left.offset.stride(depth) is not None
    turn, within = Axis("turn", depth.extent), Axis("within", as_index(DEPTH_UNROLL))
    return (
        substitute([left.offset], {depth: turn.index * DEPTH_UNROLL + within.index})[0].stride(within)
        is not None
    )


def along_left(roles: Contraction) -> Contraction:
    """A weight is laid out to suit, so the depth runs as the other operand lies in memory."""
    if not is_weight(roles.right) or not isinstance(left := roles.left, Load):
        return roles
    reduced = sorted(roles.mdh.reduced, key=lambda axis: -step(left.offset, axis))
    return replace(roles, mdh=replace(roles.mdh, reduced=tuple(reduced)))


def register_tile_of(stage: TiledStage, roles: Contraction, cpu: Cpu) -> tuple[RegisterTile, float]:
    extents = tile_extents(stage)
    return register_tile(*(math.prod(extents[a] for a in axes) for axes in (roles.rows, roles.columns)), cpu)


def parameter_choices(group: TileGroup, cpu: Cpu) -> list[Parameters]:
    """Those that may change this group's code, the default first."""
    forms = {form_of(stage.mdh) for stage in group.stages}
    multiplies = Form.CONTRACTION in forms
    sweeps = not forms.isdisjoint([Form.ELEMENTWISE, Form.BROADCAST, Form.WINDOW])
    vectors = ((0, 2, 3, 4, 6) if cpu.registers > 16 else (0, 2, 3)) if multiplies else (0,)
    unrolls = (0, 1, 2, 8) if sweeps and not multiplies else (0,)
    prefetches = (True, False) if multiplies or len(group.stages) > 1 else (True,)
    return list(itertools.starmap(Parameters, itertools.product(vectors, unrolls, prefetches)))


def tilings_alone(mdh: Mdh, cpu: Cpu, every: bool = False) -> Iterator[TiledStage]:
    """Ways to tile a stage that has a kernel to itself. `every` adds larger tiles of a sweep."""
    roles = find_contraction(mdh)
    if roles is not None:
        yield from _contraction_tilings(roles, cpu)
    else:
        sizes = [cpu.tile_elements, *([cpu.tile_elements << n for n in (2, 4, 6)] if every else [])]
        cuts = (tuple(_memory_bound_cuts(mdh, replace(cpu, tile_elements=size))) for size in sizes)
        yield from (TiledStage(mdh, each) for each in dict.fromkeys(cuts))
    if mdh.block is None and all(axis.extent.value is not None for axis in mdh.axes):
        yield TiledStage(mdh, ())


def _memory_bound_cuts(mdh: Mdh, cpu: Cpu) -> Sequence[Cut]:
    form, wanted = form_of(mdh), cpu.tile_elements
    if mdh.block is not None:
        order = memory_order(mdh)
        outer = [axis for axis in order[: order.index(mdh.block[0])] if axis in mdh.kept]
        return [*(Cut(axis, 1) for axis in outer), Cut(*mdh.block)]
    if form is Form.TRANSPOSE:
        down, across = next(iter(transposed_loads(mdh))), mdh.kept[-1]
        rest = [Cut(axis, 1) for axis in mdh.kept[:-1] if axis is not down]
        sides = [Cut(axis, even_length(axis, 64, cpu.lanes)) for axis in (down, across)]
        return [*rest, *(cut for cut in sides if cut.axis.extent.interval[1] > cut.length)]
    folded = max(product(axis.extent for axis in mdh.reduced).hint, 1)
    if form is Form.Y_REDUCE:  # narrower strips of columns would defeat the hardware's prefetch
        wanted = max(wanted, folded * 256)
    kept = (
        mdh.kept
        if form in (Form.WINDOW, Form.ELEMENTWISE, Form.BROADCAST)
        else [a for a in memory_order(mdh) if a in mdh.kept]
    )
    if (
        form is Form.X_REDUCE
        and kept
        and memory_order(mdh).index(kept[-1]) > memory_order(mdh).index(mdh.reduced[0])
    ):
        wanted = max(wanted, folded * 32)
    return cut_outermost(kept, folded, wanted, 1 if form is Form.X_REDUCE else 4 * cpu.lanes)


def _contraction_tilings(roles: Contraction, cpu: Cpu) -> Iterator[TiledStage]:
    m = as_matrices(roles.mdh, roles, merge_depth=False)
    rows, columns = m.row.extent.hint, m.column.extent.hint
    tile, _ = register_tile(rows, columns, cpu)
    batch = [Cut(axis, 1) for axis in m.batch]
    for height in _lengths(rows, tile.rows) if roles.rows else [1]:
        for width in _lengths(columns, tile.vectors * cpu.lanes):
            cuts = [Cut(m.row, height)] * bool(roles.rows) + [Cut(m.column, width)]
            needed = (cut for cut in cuts if cut.length < cut.axis.extent.interval[1])
            yield TiledStage(m.mdh, fixed_first([*batch, *needed]))


def _lengths(extent: int, multiple: int) -> list[int]:
    """Multiples that cut an extent into 1, 2, 3, 4, 6, 8, … nearly equal parts."""
    units = max(-(-extent // multiple), 1)
    parts = (factor << power for power in range(units.bit_length() + 1) for factor in (1, 3))
    return sorted({-(-units // count) * multiple for count in parts})
