"""The few named parameters of the CPU schedules, and their untuned values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from apollo_tvm.mdh.canonical import Form, form_of, memory_order, step, transposed_loads
from apollo_tvm.mdh.contraction import Contraction, as_matrices, find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.plan.batches import BATCH_TILE, batch_rows, takes_any_batch
from apollo_tvm.plan.sizes import BATCH_HINT
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup, tile_extents
from apollo_tvm.schedule.tiles import Cut, cut_outermost, even_length, fixed_first
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import (
    BATCH_ROWS,
    SHARED_WIDTH,
    WIDEST_BLOCK,
    dot_for,
    lanes_for,
    register_tile,
    suits_lines,
)
from apollo_tvm.targets.cpu.schedule.window import scheduled_form
from relay_passes.expr.index import Axis, product

LINE, MANY_LINES = 16, 128  # elements of a cache line, and rows of a tile
FETCHING_ROWS = 48  # a weight arrives during its first tile, so a short text waits for it if that has fewer
LONGEST_LINE = 960  # rows of one tile
WINDOWS_TOGETHER = 16  # along the axis before the last, so that they share their loads and their masks


def parameter_choices(group: TileGroup, cpu: Cpu) -> list[Parameters]:
    """Those that may change this group's code, the default first."""
    forms = {form_of(stage.mdh) for stage in group.stages}
    multiplies = Form.CONTRACTION in forms
    sweeps = not forms.isdisjoint([Form.ELEMENTWISE, Form.BROADCAST, Form.WINDOW])
    vectors = ((0, 2, 3, 4, 6) if cpu.registers > 16 else (0, 2, 3)) if multiplies else (0,)
    unrolls = (0, 1, 2, 8) if sweeps and not multiplies else (0,)
    prefetches = (True, False) if multiplies or len(group.stages) > 1 else (True,)
    panels = (0, 1, 4) if multiplies else (0,)
    return list(itertools.starmap(Parameters, itertools.product(vectors, unrolls, prefetches, panels)))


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


def keeps_panels_whole(stage: TiledStage) -> bool:
    """A tile that starts inside a panel needs a copy of the weight that no other plan can read."""
    roles = find_contraction(stage.mdh)
    last = roles.columns[-1] if roles and is_weight(roles.right) else None
    return all(cut.length % SHARED_WIDTH == 0 for cut in stage.cuts if cut.axis is last)


def fills_vectors(stage: TiledStage, cpu: Cpu) -> bool:
    """Where a product waits for its weight, the cost model sees no harm in a tile of half a vector."""
    roles = find_contraction(stage.mdh)
    if roles is None or not is_weight(roles.right):
        return True
    cuts = (cut for cut in stage.cuts if cut.axis is roles.columns[-1] and cut.count.hint > 1)
    return all(cut.length >= lanes_for(roles, cpu) for cut in cuts)


def keeps_batches_together(stage: TiledStage) -> bool:
    rows = batch_rows(stage.mdh)
    return all(cut.length >= BATCH_TILE for cut in stage.cuts if cut.axis in rows)


def splits_lines(stage: TiledStage) -> bool:
    """Whether a product's tiles would each write a part of many cache lines, which cores then share."""
    if (roles := find_contraction(stage.mdh)) is None:
        return False
    written, extents = stage.mdh.final_stores[0], tile_extents(stage)
    runs = (
        step(written.offset, cut.axis) * cut.length
        for cut in stage.cuts
        if cut.axis not in roles.rows and cut.count.hint > 1
    )
    return math.prod(extents[axis] for axis in roles.rows) >= MANY_LINES and any(
        0 < run < LINE for run in runs
    )


def _memory_bound_cuts(mdh: Mdh, cpu: Cpu) -> Sequence[Cut]:
    form, wanted = scheduled_form(mdh), cpu.tile_elements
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
    if form is Form.WINDOW:
        wanted = max(wanted, folded * WINDOWS_TOGETHER * min(mdh.kept[-1].extent.hint, wanted // 2))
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
    if suits_lines(roles) and product(axis.extent for axis in roles.columns).hint <= WIDEST_BLOCK:
        *outer, lines, line = *_apart(roles, cpu), *roles.rows
        for count in (1, 2, 4, 8):
            cuts = [*(Cut(axis, 1) for axis in outer), Cut(lines, count)]
            yield TiledStage(
                roles.mdh,
                fixed_first(
                    cuts
                    + [Cut(line, LONGEST_LINE)]
                    * (
                        line.extent.hint > LONGEST_LINE
                        or (line.extent.value is None and lines.extent.hint <= BATCH_HINT)
                    )
                ),
            )
        return
    m = as_matrices(roles.mdh, roles, merge_depth=False)
    rows, columns = m.row.extent.hint, m.column.extent.hint
    rows, lanes = BATCH_ROWS if takes_any_batch(roles) else rows, lanes_for(roles, cpu)
    tile_rows, vectors, _ = register_tile(rows, columns, lanes, cpu, dot_for(roles, cpu))
    batch = [Cut(axis, 1) for axis in _apart(roles, cpu)]
    heights = [BATCH_TILE] if takes_any_batch(roles) else _lengths(rows, tile_rows) if roles.rows else [1]
    if (m.row.extent.value or 0) >= 4 * tile_rows * cpu.cores:
        heights = sorted({*heights, -(-rows // cpu.cores)})
    may_be_short = is_weight(roles.right) and m.row.extent.value is None
    for height in heights:
        for width in sorted({*_lengths(columns, vectors * lanes), *_even_shares(columns, lanes, cpu)}):
            if may_be_short and columns >= width * cpu.cores and height < min(FETCHING_ROWS, heights[-1]):
                continue
            cuts = [Cut(m.row, height)] * bool(roles.rows) + [Cut(m.column, width)]
            needed = (cut for cut in cuts if cut.length < cut.axis.extent.interval[1])
            yield TiledStage(m.mdh, fixed_first([*batch, *needed]))


def _apart(roles: Contraction, cpu: Cpu) -> list[Axis]:
    """The batch's axes that tiles may share out. Narrow groups of channels lie in the same cache lines."""
    written = roles.mdh.final_stores[0].offset
    return [
        axis
        for axis in roles.batch
        if not (roles.rows and is_weight(roles.right) and step(written, axis) < cpu.lanes)
    ]


def _even_shares(columns: int, lanes: int, cpu: Cpu) -> list[int]:
    """One for each core, if that is a few whole vectors. The widest register tile may not divide it."""
    share = columns // cpu.cores
    return [share] * (columns % (cpu.cores * max(lanes, SHARED_WIDTH)) == 0 and share >= 4 * lanes)


def _lengths(extent: int, multiple: int) -> list[int]:
    """Multiples that cut an extent into 1, 2, 3, 4, 6, 8, … nearly equal parts."""
    units = max(-(-extent // multiple), 1)
    parts = (factor << power for power in range(units.bit_length() + 1) for factor in (1, 3))
    return sorted({-(-units // count) * multiple for count in parts})
