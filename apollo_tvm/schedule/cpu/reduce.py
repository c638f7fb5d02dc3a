"""All-, x- and y-reduce tiles. The loops follow the input's memory, whatever the axes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from apollo_tvm.codegen.lanes import AcrossLanes, lane_axis
from apollo_tvm.codegen.writer import Writer
from apollo_tvm.hardware import Cpu
from apollo_tvm.mdh.canonical import memory_order
from apollo_tvm.mdh.form import Mdh, Store, store
from apollo_tvm.schedule.cpu.loops import (
    Point,
    Vector,
    blocks,
    emit,
    fold_values,
    unroll_for,
    vectors,
    width_for,
)
from apollo_tvm.schedule.cpu.pointwise import pointwise, without_unit_axes
from apollo_tvm.schedule.tile_loop import nest
from relay_passes.expr.index import ONE, Axis, Index, flatten, product
from relay_passes.expr.scalar import TRUE, Buffer, Fold, Scalar, load, select, work
from relay_passes.expr.term import substitute

Totals = Mapping[Fold, Buffer]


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
    _x_reduce(writer, mdh, outer, inner, cpu)


def _x_reduce(writer: Writer, mdh: Mdh, outer: Sequence[Axis], inner: Sequence[Axis], cpu: Cpu) -> None:
    """for row:  for vectors:  lanes += f(x[row, vector])
              out[row] = g(sum(lanes))

    Kept axes that lie between reduced ones each have lanes of their own.
    """
    along, width = inner[-1], width_for(inner[-1].extent, cpu)
    between = [axis for axis in inner if axis in mdh.kept]
    slot = _slot(between) * width + lane_axis(width).index
    with nest(writer, outer) as row:
        totals = _totals(writer, mdh, product(axis.extent for axis in between) * width)
        with nest(writer, between) as point:
            emit(
                writer, substitute([store(b, slot, fold.identity) for fold, b in totals.items()], point), cpu
            )
        with nest(writer, inner[:-1]) as point:
            point |= row
            for group in vectors(writer, along.extent, width, _unroll(mdh, cpu)):
                parts = [(vector, point) for vector in group]
                emit(writer, _accumulate(mdh, totals, substitute([slot], point)[0], along, parts), cpu)
        with nest(writer, between) as point:
            results = {fold: AcrossLanes(fold.op, load(b, slot)) for fold, b in totals.items()}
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
        totals = _totals(writer, mdh, product(axis.extent for axis in columns))
        pointwise(writer, Mdh(columns, (), tuple(store(b, slot, f.identity) for f, b in totals.items())), cpu)
        with nest(writer, above) as point:
            for top, height in blocks(writer, down.extent, _unroll(mdh, cpu)):
                with writer.loop(ONE if height.value else height) as row, nest(writer, below) as middle:
                    here = plane | point | middle
                    for (vector,) in vectors(writer, along.extent, width, 1):
                        parts = [(vector, here | {down: top + row + n}) for n in range(height.value or 1)]
                        at = substitute([slot], here | {along: vector.position})[0]
                        emit(writer, _accumulate(mdh, totals, at, along, parts, masked=True), cpu)
        finish = Mdh(tuple(axis for axis in mdh.kept if axis in columns), (), tuple(mdh.final_stores))
        pointwise(
            writer, finish.substituted({f: load(b, slot) for f, b in totals.items()}).substituted(plane), cpu
        )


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


def _totals(writer: Writer, mdh: Mdh, size: Index) -> Totals:
    return {fold: writer.scratch("total", fold.dtype, size) for fold in mdh.folds}


def _unroll(mdh: Mdh, cpu: Cpu) -> int:
    return unroll_for(work([*mdh.folds, *(store.value for store in mdh.swept_stores)]), cpu)
