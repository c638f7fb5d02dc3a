"""All-, x- and y-reduce tiles. The loops follow the input's memory, whatever the axes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import memory_order
from apollo_tvm.mdh.form import Mdh, Store, store
from apollo_tvm.mdh.split import LONGEST_CHAIN
from apollo_tvm.schedule.tile_loop import nest
from apollo_tvm.targets.cpu.codegen.lanes import AcrossLanes, Permute, lane_axis
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import (
    Point,
    Vector,
    blocks,
    emit,
    exchanges,
    fold_values,
    unroll_for,
    vector_at,
    vectors,
    width_for,
)
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise, without_unit_axes
from relay_passes.expr.index import ONE, Axis, Index, as_index, flatten, least, product
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Fold,
    Scalar,
    apply,
    is_float,
    load,
    not_negative,
    select,
    work,
)
from relay_passes.expr.term import substitute

Totals = Mapping[Fold, Buffer]
SHORT_ROW = 128  # points, beside which folding the lanes takes long
CARRY_STEPS = 256  # additions into a running total of an open length


def reduce(writer: Writer, mdh: Mdh, cpu: Cpu) -> None:
    mdh = without_unit_axes(mdh)
    order = memory_order(mdh)
    order.sort(key=lambda axis: axis.extent is not ONE)
    outer = list(itertools.takewhile(lambda axis: axis in mdh.kept, order))
    inner = order[len(outer) :]
    if inner[-1] in mdh.kept:
        _y_reduce(writer, mdh, outer, inner, cpu)
        return
    interleaved = [axis for axis in inner if axis in mdh.kept]
    if product(axis.extent for axis in interleaved).interval[1] * cpu.lanes * 4 > cpu.l1_bytes / 2:
        outer, inner = outer + interleaved, [axis for axis in inner if axis in mdh.reduced]
    is_short = set(inner) <= set(mdh.reduced) and inner[-1].extent.interval[1] <= SHORT_ROW
    is_short &= product(axis.extent for axis in inner).interval[1] <= LONGEST_CHAIN
    if is_short and outer and outer[-1].extent.hint >= cpu.lanes and not cpu.brief:
        _short_rows(writer, mdh, outer, inner, cpu)
    else:
        _x_reduce(writer, mdh, outer, inner, cpu)


def _short_rows(writer: Writer, mdh: Mdh, outer: Sequence[Axis], inner: Sequence[Axis], cpu: Cpu) -> None:
    """As `_x_reduce`, but as many rows as there are lanes fold theirs together, in a third of the steps."""
    along, down = inner[-1], outer[-1]
    width = width_for(along.extent, cpu)
    lane = lane_axis(width).index
    with nest(writer, outer[:-1]) as plane, writer.loop(down.extent.ceildiv(width)) as block:
        top, totals = block * width, _totals(writer, mdh.folds, as_index(width * width))
        with writer.loop(least(width, down.extent - top)) as row:
            slot, point = row * width + lane, plane | {down: top + row}
            own = _totals(writer, mdh.folds, as_index(width))
            emit(writer, _clear(own, lane), cpu)
            with nest(writer, inner[:-1]) as taps:
                for group in vectors(writer, along.extent, width, _unroll(mdh, cpu)):
                    parts = [(vector, point | taps) for vector in group]
                    emit(writer, _accumulate(mdh, own, lane, along, parts), cpu)
            writer.assign([store(totals[fold], slot, load(buffer, lane)) for fold, buffer in own.items()])
        results = {}
        for fold, buffer in totals.items():
            rows = [load(buffer, n * width + lane) for n in range(width)]
            while size := len(rows) // 2:
                pairs = zip(rows[:size], rows[size:], strict=True)
                rows = [
                    apply(fold.op, *(Permute(a, b, each) for each in exchanges(width, size)))
                    for a, b in pairs
                ]
            writer.assign([store(buffer, lane, rows[0])])
            results[fold] = load(buffer, lane)
        vector = vector_at(top, down.extent - top, width)
        emit(writer, vector.stores(substitute(mdh.final_stores, results), down, plane), cpu)


def _x_reduce(writer: Writer, mdh: Mdh, outer: Sequence[Axis], inner: Sequence[Axis], cpu: Cpu) -> None:
    """for row:  for vectors:  lanes += f(x[row, vector])
              out[row] = g(sum(lanes))

    Kept axes that lie between reduced ones each have lanes of their own.
    """
    along, width = inner[-1], width_for(inner[-1].extent, cpu)
    between = [axis for axis in inner if axis in mdh.kept]
    slot = _slot(between) * width + lane_axis(width).index
    with nest(writer, outer) as row:
        size = product(axis.extent for axis in between) * width
        totals, carried = _totals(writer, mdh.folds, size), _totals(writer, _open_sums(mdh, along), size)
        with nest(writer, between) as point:
            emit(writer, substitute(_clear(totals, slot) + _clear(carried, slot), point), cpu)
        with nest(writer, inner[:-1]) as point:
            point |= row
            for group in vectors(writer, along.extent, width, _unroll(mdh, cpu)):
                parts = [(vector, point) for vector in group]
                emit(writer, _accumulate(mdh, totals, substitute([slot], point)[0], along, parts), cpu)
                if carried:
                    start = group[0].position - group[0].lane.index
                    with writer.when(_chain_ends(start, width * _unroll(mdh, cpu))):
                        emit(writer, substitute(_carry(totals, carried, slot), point), cpu)
        with nest(writer, between) as point:
            results = {f: AcrossLanes(f.op, value) for f, value in _results(totals, carried, slot).items()}
            emit(writer, substitute(substitute(mdh.final_stores, results), row | point), cpu)


def _y_reduce(writer: Writer, mdh: Mdh, outer: Sequence[Axis], inner: Sequence[Axis], cpu: Cpu) -> None:
    """for a few rows at a time:  for vectors:  totals[vector] += f(x[rows, vector])
    out[:] = g(totals[:])
    """
    along, width = inner[-1], width_for(inner[-1].extent, cpu)
    columns = tuple(axis for axis in inner if axis in mdh.kept)
    down = [axis for axis in inner if axis in mdh.reduced][-1]
    above, below = inner[: inner.index(down)], inner[inner.index(down) + 1 : -1]
    slot = _slot(columns)
    with nest(writer, outer) as plane:
        size = product(axis.extent for axis in columns)
        totals, carried = _totals(writer, mdh.folds, size), _totals(writer, _open_sums(mdh, down), size)
        pointwise(writer, Mdh(columns, (), (*_clear(totals, slot), *_clear(carried, slot))), cpu)
        with nest(writer, above) as point:
            for top, height in blocks(writer, down.extent, _unroll(mdh, cpu)):
                with writer.loop(ONE if height.value else height) as row, nest(writer, below) as middle:
                    here = plane | point | middle
                    for (vector,) in vectors(writer, along.extent, width, 1):
                        parts = [(vector, here | {down: top + row + n}) for n in range(height.value or 1)]
                        at = substitute([slot], here | {along: vector.position})[0]
                        emit(writer, _accumulate(mdh, totals, at, along, parts, masked=True), cpu)
                if carried:
                    with writer.when(_chain_ends(top, _unroll(mdh, cpu))):
                        pointwise(writer, Mdh(columns, (), tuple(_carry(totals, carried, slot))), cpu)
        finish = Mdh(tuple(axis for axis in mdh.kept if axis in columns), (), tuple(mdh.final_stores))
        pointwise(writer, finish.substituted(_results(totals, carried, slot)).substituted(plane), cpu)


def _accumulate(
    mdh: Mdh,
    totals: Totals,
    slot: Index,
    along: Axis,
    parts: Sequence[tuple[Vector, Point]],
    masked: bool = False,
) -> list[Store]:
    """One step for several vectors. `masked` says that the totals end where the axis does."""
    stores = [s for vector, point in parts for s in vector.stores(mdh.swept_stores, along, point)]
    for fold, buffer in totals.items():
        values: list[Scalar] = []
        for vector, point in parts:
            value = vector.of(fold.operand, along, point)
            values.append(value if masked else select(vector.mask, value, fold.identity))
        mask = parts[0][0].mask if masked else TRUE
        stores.append(Store(buffer, slot, fold_values(fold.op, values, load(buffer, slot, mask)), mask))
    return stores


def _slot(axes: Sequence[Axis]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])


def _totals(writer: Writer, folds: Sequence[Fold], size: Index) -> Totals:
    return {fold: writer.scratch("total", fold.dtype, size) for fold in folds}


def _clear(totals: Totals, slot: Index) -> list[Store]:
    return [store(buffer, slot, fold.identity) for fold, buffer in totals.items()]


def _open_sums(mdh: Mdh, axis: Axis) -> list[Fold]:
    """Sums that may be too long for one total, since no split was planned for an open length."""
    is_open = axis.extent.interval[1] > LONGEST_CHAIN and axis.extent.value is None
    return [fold for fold in mdh.folds if is_open and fold.op == "add" and is_float(fold.dtype)]


def _chain_ends(start: Index, step: int) -> Scalar:
    return not_negative(start % (CARRY_STEPS * step) - (CARRY_STEPS - 1) * step)


def _carry(totals: Totals, carried: Totals, slot: Index) -> list[Store]:
    """Move the running totals into those of a second level."""
    sums = _results(totals, carried, slot)
    moved = [store(buffer, slot, sums[fold]) for fold, buffer in carried.items()]
    return moved + _clear({fold: totals[fold] for fold in carried}, slot)


def _results(totals: Totals, carried: Totals, slot: Index) -> dict[Fold, Scalar]:
    running = {fold: load(buffer, slot) for fold, buffer in totals.items()}
    return running | {fold: running[fold] + load(buffer, slot) for fold, buffer in carried.items()}


def _unroll(mdh: Mdh, cpu: Cpu) -> int:
    return unroll_for(work([*mdh.folds, *(store.value for store in mdh.swept_stores)]), cpu)
