"""Window tiles: every output from a few neighbouring inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import Form, form_of, memory_order, slides, transposed_loads
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.mdh.window import unrolled
from apollo_tvm.schedule.tile_loop import nest
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import blocks, emit, fold_values, vectors, width_for
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise, without_unit_axes
from relay_passes.expr.index import ONE, Axis, Index, product
from relay_passes.expr.scalar import Load, load
from relay_passes.expr.term import find, substitute

ROWS_TOGETHER, TAPS_TOGETHER = 4, 9
MOST_TAPS = 200  # more, with their weights, would not stay in the first cache
MOST_UNROLLED = 16  # points; the shared loads of more would not fit the registers


def scheduled_form(mdh: Mdh) -> Form:
    """Large windows that slide keep their totals in registers too, and not in a row of the cache."""
    form = form_of(mdh)
    is_plain = form is Form.Y_REDUCE and not mdh.swept_stores and mdh.block is None
    fits = 0 < (product(axis.extent for axis in mdh.reduced).value or 0) <= MOST_TAPS
    is_window = is_plain and fits and memory_order(mdh)[-1] is mdh.kept[-1] and slides(mdh)
    return Form.WINDOW if is_window else form


def window(writer: Writer, mdh: Mdh, cpu: Cpu) -> None:
    """The few reduced points are unrolled, which leaves a pointwise tile.

    Where the windows of neighbouring rows overlap, several rows go together and share their loads.
    """
    if product(axis.extent for axis in mdh.reduced).hint > MOST_UNROLLED and not mdh.swept_stores:
        _by_rows_of_taps(writer, mdh, cpu)
        return
    mdh = without_unit_axes(unrolled(mdh, fold_values))
    if len(mdh.kept) < 2 or transposed_loads(mdh):
        pointwise(writer, mdh, cpu, cpu.lanes)
        return
    *outer, down, along = mdh.kept
    below = find(substitute(mdh.stores, {down: down.index + 1}), Load)
    overlap = any(read in below and down in read.varies_with for read in mdh.loads)
    with nest(writer, outer) as point:
        for rows in _rows(writer, down, ROWS_TOGETHER if overlap else 1):
            stores = (substitute(mdh.stores, point | {down: row}) for row in rows)
            pointwise(writer, Mdh((along,), (), tuple(itertools.chain(*stores))), cpu, cpu.lanes)


def _by_rows_of_taps(writer: Writer, mdh: Mdh, cpu: Cpu) -> None:
    """for a few rows and vectors:  for all taps but one axis:  totals += f(x[…, unrolled taps])"""
    mdh = without_unit_axes(mdh)
    *outer, down, along = Axis("unit1", ONE), Axis("unit2", ONE), *mdh.kept
    # The taps that move as the rows do are unrolled, since neighbouring rows then share their loads.
    moving = [each.offset for each in find(mdh.folds, Load) if down in each.varies_with]
    *slow, fast = sorted(
        mdh.reduced, key=lambda axis: any(at.stride(axis) is at.stride(down) for at in moving)
    )
    width = width_for(along.extent, cpu)
    with nest(writer, outer) as point:
        for rows in _rows(writer, down, ROWS_TOGETHER):
            for group in vectors(writer, along.extent, width, 2):
                lane = group[0].lane.index
                cells = [(vector, point | {down: row}) for row in rows for vector in group]
                totals = [{f: writer.scratch("total", f.dtype, width) for f in mdh.folds} for _ in cells]
                writer.assign([store(b, lane, f.identity) for own in totals for f, b in own.items()])
                with nest(writer, slow) as taps:
                    for first, count in blocks(writer, fast.extent, TAPS_TOGETHER):
                        steps = []
                        for (vector, here), own in zip(cells, totals, strict=True):
                            places = [here | taps | {fast: first + n} for n in range(count.hint)]
                            for fold, total in own.items():
                                values = [vector.of(fold.operand, along, place) for place in places]
                                steps.append(
                                    store(total, lane, fold_values(fold.op, values, load(total, lane)))
                                )
                        emit(writer, steps, cpu)
                for (vector, here), own in zip(cells, totals, strict=True):
                    finished = substitute(mdh.stores, {fold: load(b, lane) for fold, b in own.items()})
                    # A mask on the totals would force them into memory.
                    plain = {load(b, lane, vector.mask): load(b, lane) for b in own.values()}
                    emit(writer, substitute(vector.stores(finished, along, here), plain), cpu)


def _rows(writer: Writer, axis: Axis, together: int) -> Iterator[list[Index]]:
    for top, height in blocks(writer, axis.extent, together):
        with writer.loop(ONE if height.value else height) as row:
            yield [top + row + n for n in range(height.value or 1)]
