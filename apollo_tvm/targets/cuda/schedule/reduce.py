"""All-, x- and y-reduce tiles: each thread folds its own points, and then threads combine."""

from __future__ import annotations

import math
from collections.abc import Sequence

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.mdh.form import Store, store
from apollo_tvm.schedule.layout import ThreadBuffer
from apollo_tvm.targets.cuda.codegen.chunks import WIDEST_ACCESS
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter, Exchange
from apollo_tvm.targets.cuda.schedule.runs import under
from apollo_tvm.targets.cuda.schedule.sweep import Sweep
from relay_passes.expr.index import ZERO, Index, as_index
from relay_passes.expr.scalar import (
    Buffer,
    Fold,
    Scalar,
    apply,
    bytes_of,
    combine,
    guarded,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import find, substitute


def x_reduce(writer: CudaWriter, sweep: Sweep, thread: Index) -> None:
    """for a thread's rows:  for its vectors:  total += f(x[row, vector])
    out[row] = g(total of the row's threads)
    """
    spread, thread = sweep.spread, sweep.spread.thread(writer, thread)
    with spread.steps(writer, spread.row_steps, innermost=False) as row:
        totals, inside = _totals(writer, sweep, 1), sweep.row_holds(thread, row)
        with spread.steps(writer, spread.column_steps) as column:
            _accumulate(writer, sweep, totals, thread, row, column)
        folded = {f: across_threads(writer, f.op, b, thread, 1, spread.width)[0] for f, b in totals.items()}
        results = substitute(substitute(sweep.results, folded), sweep.vector(thread, row, ZERO)[0])
        first = inside & not_negative(-(thread % spread.width))
        private = [s for s in results if isinstance(s.buffer, ThreadBuffer)]
        writer.assign([*under(inside, private), *under(first, [s for s in results if s not in private])])


def y_reduce(writer: CudaWriter, sweep: Sweep, thread: Index) -> None:
    """for a thread's vectors:  for its rows:  totals[:] += f(x[row, vector])
    out[vector] = g(totals of the column's threads)
    """
    spread, thread = sweep.spread, sweep.spread.thread(writer, thread)
    with spread.steps(writer, spread.column_steps, innermost=False) as column:
        totals = _totals(writer, sweep, spread.vector)
        with spread.steps(writer, spread.row_steps) as row:
            _accumulate(writer, sweep, totals, thread, row, column)
        folded = {
            fold: across_threads(writer, fold.op, total, thread, spread.width, spread.height)
            for fold, total in totals.items()
        }
        results = []
        for lane, point in enumerate(sweep.vector(thread, ZERO, column)):
            results += substitute(substitute(sweep.results, {f: v[lane] for f, v in folded.items()}), point)
        with writer.when(not_negative(spread.width - 1 - thread) & sweep.column_holds(thread, column)):
            writer.assign(results)


def across_threads(
    writer: CudaWriter, op: str, totals: Buffer, thread: Index, stride: int, count: int
) -> list[Scalar]:
    """Each element of `totals`, combined among the `count` threads that lie `stride` apart.

    Shuffles combine within a warp. Warps then meet in shared memory, which the results read.
    """
    slots = [as_index(n) for n in range(totals.size.hint)]
    mask = stride
    while mask < min(stride * count, WARP):
        mine = {slot: load(totals, slot) for slot in slots}
        writer.assign([store(totals, slot, apply(op, v, Exchange(v, mask))) for slot, v in mine.items()])
        mask *= 2
    others = stride * count // mask
    if others == 1:
        return [load(totals, slot) for slot in slots]
    threads = int(thread.interval[1]) + 1
    shared = writer.scratch("exchange", totals.dtype, threads // mask * stride * len(slots), SHARED)

    def place(group: Index, slot: Index) -> Index:
        """Neighbouring threads have neighbouring vectors, so that they meet in no bank."""
        vector = math.gcd(len(slots), WIDEST_ACCESS // bytes_of(totals.dtype))
        return (
            (group * (len(slots) // vector) + slot // vector) * stride + thread % stride
        ) * vector + slot % vector

    leader = not_negative(stride - 1 - thread % mask)
    writer.barrier()
    writer.assign([Store(shared, place(thread // mask, slot), load(totals, slot), leader) for slot in slots])
    writer.barrier()
    first = thread // (mask * others) * others
    return [combine(op, [load(shared, place(first + n, slot)) for n in range(others)]) for slot in slots]


def _totals(writer: CudaWriter, sweep: Sweep, count: int) -> dict[Fold, Buffer]:
    totals = {fold: writer.scratch("total", fold.dtype, count) for fold in find(sweep.results, Fold)}
    writer.assign([store(b, as_index(n), fold.identity) for fold, b in totals.items() for n in range(count)])
    return totals


def _accumulate(
    writer: CudaWriter, sweep: Sweep, totals: dict[Fold, Buffer], thread: Index, row: Index, column: Index
) -> None:
    inside = sweep.row_holds(thread, row) & sweep.column_holds(thread, column)
    points = sweep.vector(thread, row, column)
    stores = under(inside, [s for point in points for s in substitute(sweep.points, point)])
    for fold, total in totals.items():
        values: Sequence[Scalar] = [guarded(substitute([fold.operand], point)[0], inside) for point in points]
        for n, value in enumerate(values if sweep.folds_rows else [combine(fold.op, values)]):
            before = load(total, as_index(n))
            stores.append(store(total, as_index(n), select(inside, apply(fold.op, before, value), before)))
    writer.assign(stores)
