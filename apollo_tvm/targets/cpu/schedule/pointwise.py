"""Element-wise, broadcast and transpose tiles: every output from a few inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.canonical import transposed_loads
from apollo_tvm.mdh.form import Mdh, Store, store
from apollo_tvm.schedule.tile_loop import nest
from apollo_tvm.targets.cpu.codegen.lanes import Permute, Woven
from apollo_tvm.targets.cpu.codegen.vector_writer import Prefetch
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import (
    Point,
    blocks,
    emit,
    exchanges,
    unroll_for,
    vector_at,
    vectors,
    width_for,
)
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index
from relay_passes.expr.scalar import (
    TRUE,
    Load,
    NotNegative,
    Scalar,
    guarded,
    load,
    not_negative,
    work,
)
from relay_passes.expr.term import find, substitute

FEW_LOADS, MOST_TOGETHER = 4, 16
SHORTEST_ROW = 4  # up to here, vectors run along the axis before


def pointwise(writer: Writer, mdh: Mdh, cpu: Cpu, grain: int = 1) -> None:
    """for outer axes:  for vectors of the last axis:  out[…] = f(in[…])"""
    mdh = without_unit_axes(mdh)
    if not mdh.kept:
        emit(writer, mdh.stores, cpu)
    elif _weaves(mdh, cpu):
        _weave(writer, mdh, cpu)
    elif transposed := transposed_loads(mdh):
        _transpose(writer, mdh, *next(iter(transposed.items())), cpu)
    else:
        mdh = _with_shared_loads(mdh)
        with nest(writer, mdh.kept[:-1]) as point:
            for piece in _pieces(mdh, grain):
                _row(writer, piece, point, cpu)


def without_unit_axes(mdh: Mdh) -> Mdh:
    units = [axis for axis in mdh.kept if axis.extent is ONE]
    return mdh.substituted(dict.fromkeys(units, ZERO)).with_axes(dict.fromkeys(units, ()))


def _with_shared_loads(mdh: Mdh) -> Mdh:
    """Unroll the tiny outer axes if their points read the same elements, as in Winograd's transforms."""
    tiny = [axis for axis in mdh.kept[:-1] if (axis.extent.value or MOST_TOGETHER) <= SHORTEST_ROW]
    if not 1 < (count := math.prod(axis.extent.hint for axis in tiny)) <= MOST_TOGETHER or len(mdh.loads) < 4:
        return mdh
    points = itertools.product(*(map(as_index, range(axis.extent.hint)) for axis in tiny))
    stores = (
        each for point in points for each in substitute(mdh.stores, dict(zip(tiny, point, strict=True)))
    )
    unrolled = Mdh(tuple(axis for axis in mdh.kept if axis not in tiny), (), tuple(stores))
    return unrolled if 3 * len(unrolled.loads) <= 2 * count * len(mdh.loads) else mdh


def _row(writer: Writer, mdh: Mdh, point: Point, cpu: Cpu) -> None:
    axis = mdh.kept[-1]
    unroll = cpu.parameters.unroll or unroll_for(
        work([store.value for store in mdh.stores]) + len(mdh.loads), cpu
    )
    vector_loads = sum(axis in read.varies_with for read in mdh.loads)
    if vector_loads > FEW_LOADS and not cpu.parameters.unroll:  # they are all made first, so more would spill
        unroll = max(min(unroll, cpu.registers // vector_loads), 1)
    for group in vectors(writer, axis.extent, width_for(axis.extent, cpu, mdh.stores), unroll):
        emit(writer, [store for vector in group for store in vector.stores(mdh.stores, axis, point)], cpu)


def _weaves(mdh: Mdh, cpu: Cpu) -> bool:
    """Whether the last axis would leave most lanes empty, and the results go on along the one before."""
    if len(mdh.kept) < 2 or not 1 < (count := mdh.kept[-1].extent.value or 0) <= SHORTEST_ROW:
        return False
    along, short = mdh.kept[-2:]
    gathers = any(short in read.varies_with and read.offset.stride(short) is not ONE for read in mdh.loads)
    return (
        (gathers or count < SHORTEST_ROW)
        and along.extent.hint >= cpu.lanes
        and all(
            each.guard is TRUE
            and each.offset.stride(short) is ONE
            and each.offset.stride(along) is short.extent
            for each in mdh.stores
            if not isinstance(each, Prefetch)
        )
    )


def _weave(writer: Writer, mdh: Mdh, cpu: Cpu) -> None:
    """for vectors of the axis before the last:  out[vector, :] = interleave(f(in[vector, n]) for each n)"""
    *outer, along, short = mdh.kept
    count = short.extent.hint
    with nest(writer, outer) as point:
        for start, length in blocks(writer, along.extent, cpu.lanes):
            vector, woven = vector_at(start, length, cpu.lanes), []
            for each in (each for each in mdh.stores if not isinstance(each, Prefetch)):
                parts = (vector.of(each.value, along, {**point, short: as_index(n)}) for n in range(count))
                first = substitute([each.offset], {**point, along: start, short: ZERO})[0]
                whole = vector_at(first, length * count, cpu.lanes * count)
                woven.append(Store(each.buffer, whole.position, Woven(tuple(parts), cpu.lanes), whole.mask))
            emit(writer, woven, cpu)


def _pieces(mdh: Mdh, grain: int) -> list[Mdh]:
    """Cut the last axis where a concat or pad changes source, so that each piece needs no mask.

    A window has an edge for each tap, so it is cut only at multiples of `grain`, on both sides of each.
    """
    axis = mdh.kept[-1]
    if axis.extent.value is None:
        return [mdh]
    edges = {0}
    for condition in find(mdh.stores, NotNegative):
        stride = condition.index.coefficient(axis).value
        constant = (condition.index - axis.index * (stride or 0)).value
        if stride and constant is not None:
            edges.add(-(constant // stride) if stride > 0 else constant // -stride + 1)
    edges = {edge // grain * grain for edge in edges} | {-(-edge // grain) * grain for edge in edges}
    edges.add(axis.extent.value)
    pieces = []
    for start, end in itertools.pairwise(sorted(edge for edge in edges if 0 <= edge <= axis.extent.value)):
        part = Axis(axis.name, as_index(end - start))
        pieces.append(mdh.substituted({axis: part.index + start}).with_axes({axis: [part]}))
    return pieces


def _transpose(writer: Writer, mdh: Mdh, down: Axis, loads: Sequence[Load], cpu: Cpu) -> None:
    """for square blocks:  block = transpose(vectors of in);  for its rows:  out[…] = f(block[row])"""
    across, width = mdh.kept[-1], cpu.lanes
    with nest(writer, [axis for axis in mdh.kept[:-1] if axis is not down]) as point:
        for top, height in blocks(writer, down.extent, width):
            for left, length in blocks(writer, across.extent, width):
                row, column = Axis("row", height), Axis("column", length)
                staged: dict[Load, Scalar] = {}
                for read in loads:
                    block = writer.scratch("block", read.dtype, width * width)
                    columns = [
                        _column(read, {**point, across: left + n}, down, top, height, length - n, width)
                        for n in range(width)
                    ]
                    rows = enumerate(_transposed(columns))
                    emit(
                        writer,
                        [
                            store(block, vector_at(as_index(n * width), ONE, width).position, v)
                            for n, v in rows
                        ],
                        cpu,
                    )
                    staged[read] = load(block, row.index * width + column.index)
                corner = {**point, down: top + row.index, across: left + column.index}
                inside = replace(mdh.substituted(staged).substituted(corner), kept=(row, column))
                with nest(writer, [row]) as here:
                    emit(writer, vector_at(ZERO, length, width).stores(inside.stores, column, here), cpu)


def _column(
    read: Load, point: Point, down: Axis, top: Index, height: Index, remaining: Index, width: int
) -> Scalar:
    return guarded(vector_at(top, height, width).of(read, down, point), not_negative(remaining - 1))


def _transposed(rows: list[Scalar]) -> list[Scalar]:
    """Swap the off-diagonal 1×1 blocks, then the 2×2 ones, and so on."""
    width, size = len(rows), 1
    while size < width:
        upper, lower = exchanges(width, size)
        rows = [
            Permute(rows[n - size], rows[n], lower) if n & size else Permute(rows[n], rows[n + size], upper)
            for n in range(width)
        ]
        size *= 2
    return rows
