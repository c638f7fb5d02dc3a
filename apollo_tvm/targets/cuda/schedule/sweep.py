"""A stage that is no contraction, as rows and columns on a spread of threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from apollo_tvm.mdh.form import Store
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.targets.cuda.schedule.parameters import Roles
from apollo_tvm.targets.cuda.schedule.runs import Run, as_runs
from apollo_tvm.targets.cuda.schedule.spread import Spread, spread_of
from relay_passes.expr.index import Axis, Index, as_index
from relay_passes.expr.scalar import Scalar
from relay_passes.expr.term import substitute

# A ThreadBuffer is indexed by these, which stand for the thread's loop counters.
ROW_STEP, COLUMN_STEP, LANE = (Axis(name, as_index(64)) for name in ("row_step", "column_step", "lane"))


@dataclass(frozen=True)
class Sweep:
    points: Sequence[Store]
    """What is stored at every point."""
    results: Sequence[Store]
    """What is stored once the rows or the columns are folded."""
    row: Run
    column: Run
    spread: Spread
    folds_rows: bool

    def placed(self, values: dict[Axis, Index]) -> Sweep:
        """For the tile with these coordinates."""
        row, column = (replace(r, inside=substitute([r.inside], values)[0]) for r in (self.row, self.column))
        points, results = (substitute(stores, values) for stores in (self.points, self.results))
        return replace(self, points=points, results=results, row=row, column=column)

    def vector(self, thread: Index, row_step: Index, column_step: Index) -> list[dict[Axis, Index]]:
        """The points of one step of one thread."""
        row, column = self.spread.row(thread, row_step), self.spread.column(thread, column_step)
        steps = {self.row.axis: row, ROW_STEP: row_step, COLUMN_STEP: column_step}
        return [steps | {self.column.axis: column + n, LANE: as_index(n)} for n in range(self.spread.vector)]

    def row_holds(self, thread: Index, step: Index) -> Scalar:
        return self.row.holds(self.spread.row(thread, step))

    def column_holds(self, thread: Index, step: Index) -> Scalar:
        return self.column.holds(self.spread.column(thread, step))


def sweep_of(stage: TiledStage, roles: Roles, threads: int, widest: int) -> Sweep:
    mdh, (row, column) = as_runs(stage, row=roles.rows, column=roles.columns)
    spread = spread_of(row.axis.extent, column.axis.extent, threads, min(column.vector, widest))
    if not stage.mdh.reduced:
        return Sweep(mdh.stores, (), row, column, spread, False)
    swept = [store in stage.mdh.swept_stores for store in stage.mdh.stores]
    points, results = (
        [s for s, each in zip(mdh.stores, swept, strict=True) if each is b] for b in (True, False)
    )
    return Sweep(points, results, row, column, spread, not set(roles.rows).isdisjoint(stage.mdh.reduced))
