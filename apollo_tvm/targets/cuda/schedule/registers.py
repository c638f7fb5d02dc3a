"""Find the intermediates that each thread reads only where it wrote them, and give it its own copy."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from apollo_tvm.mdh.form import Store
from apollo_tvm.schedule.layout import ThreadBuffer, TileBuffer
from apollo_tvm.targets.cuda.schedule.sweep import COLUMN_STEP, LANE, ROW_STEP, Sweep
from relay_passes.expr.index import ONE, Index
from relay_passes.expr.scalar import TRUE, Load, load
from relay_passes.expr.term import Term, find, rewrite


def with_thread_buffers(sweeps: Sequence[Sweep], read_elsewhere: Collection[str], suffix: str) -> list[Sweep]:
    """Equal offsets under equal spreads are equal threads. A row's result is known to all its threads."""
    reads: dict[str, set[tuple[object, Index]]] = {}
    for sweep in sweeps:
        for read in find([*sweep.points, *sweep.results], Load):
            reads.setdefault(read.buffer.name, set()).add((sweep.spread, read.offset))
    slots: dict[str, tuple[Index, Index]] = {}
    for sweep in sweeps:
        spread = sweep.spread
        candidates = []
        if spread.unrolled:
            slot = (ROW_STEP.index * spread.column_steps + COLUMN_STEP.index) * spread.vector + LANE.index
            candidates += [(store, slot, spread.points) for store in sweep.points]
        if not sweep.folds_rows and (spread.unrolled or spread.row_steps is ONE):
            candidates += [(store, ROW_STEP.index, spread.row_steps) for store in sweep.results]
        written = [store.buffer.name for store in (*sweep.points, *sweep.results)]
        for store, slot, size in candidates:
            name = store.buffer.name
            alone = written.count(name) == 1 and name not in read_elsewhere
            if isinstance(store.buffer, TileBuffer) and alone and reads.get(name) == {(spread, store.offset)}:
                slots[name] = slot, size

    def to_registers(term: Term) -> Term:
        if not isinstance(term, Load | Store) or not isinstance(term.buffer, TileBuffer):
            return term
        if term.buffer.name not in slots:
            return term
        slot, size = slots[term.buffer.name]
        buffer = ThreadBuffer(term.buffer.name + suffix, term.buffer.dtype, size, term.buffer.row)
        return load(buffer, slot) if isinstance(term, Load) else Store(buffer, slot, term.value, TRUE)

    return [
        replace(s, points=rewrite(s.points, to_registers), results=rewrite(s.results, to_registers))
        for s in sweeps
    ]
