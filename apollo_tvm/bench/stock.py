"""Stock TVM, as a fair rival on a CPU.

Its default pipeline leaves loops unscheduled, on one thread. Here it gets its fast `exp` and `erf`, dlight's
rule for products of one row, and otherwise what its tutorials teach: inline, run the outer loops in parallel,
and vectorise the inner one. dlight's other rule for a CPU takes matmuls too, and makes them 50 times slower.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.s_tir import dlight

from relay_passes.scopes import one_at_a_time

VECTOR, ROWS, COLUMNS = 16, 4, 64  # elements; a product keeps `ROWS` rows of `COLUMNS` sums


def stock_pipeline(target: tvm.target.Target) -> tvm.transform.Pass:
    rules = dlight.cpu.GEMV(), _Generic()
    passes = [
        relax.transform.DecomposeOpsForInference(),
        relax.transform.FastMathTransform(),
        *stock.library_dispatch_passes(target),
        *stock.legalize_passes(target),
        dlight.ApplyDefaultSchedule(*map(_OrNothing, rules)),
        *stock.dataflow_lower_passes(target),
        *stock.finalize_passes(target),
    ]

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with target, one_at_a_time():
            return tvm.transform.Sequential(passes)(module)

    return tvm.transform.module_pass(run, 0, "ScheduledStock")


class _OrNothing(dlight.ScheduleRule):
    """dlight's rules raise on some functions that they do not suit."""

    def __init__(self, rule: Any) -> None:
        self._rule = rule

    def apply(self, function: tirx.PrimFunc, target: tvm.target.Target, tunable: bool) -> Any:
        with suppress(RuntimeError, AssertionError, ValueError, TypeError, IndexError):
            return self._rule.apply(function, target, tunable)
        return None


class _Generic(dlight.ScheduleRule):
    def apply(self, function: tirx.PrimFunc, _: tvm.target.Target, __: bool) -> Any:
        schedule = s_tir.Schedule(function)
        for name in _block_names(schedule):
            with suppress(s_tir.ScheduleError):
                if _is_cheap_to_inline(schedule, block := schedule.get_sblock(name)):
                    schedule.compute_inline(block)
        for name in _block_names(schedule):
            for step in (_vectorised, _in_parallel):
                with suppress(s_tir.ScheduleError):
                    step(attempt := schedule.copy(), attempt.get_sblock(name))
                    schedule = attempt
                    break
        return schedule


def _block_names(schedule: Any) -> list[str]:
    return [schedule.get(each).name_hint for each in schedule.get_child_blocks(schedule.get_sblock("root"))]


def _is_cheap_to_inline(schedule: Any, block: Any) -> bool:
    """Not into a reader that has more loops, which would compute each element many times."""
    readers = schedule.get_consumers(block)
    rank = len(schedule.get_loops(block))
    return len(readers) == 1 and (rank == 0 or len(schedule.get_loops(readers[0])) <= rank)


def _loops(schedule: Any, block: Any) -> tuple[list[Any], list[Any]]:
    """The spatial ones, and the reduced ones."""
    kinds, loops = [each.iter_type for each in schedule.get(block).iter_vars], schedule.get_loops(block)
    if len(kinds) != len(loops):
        return [], []
    pairs = list(zip(loops, kinds, strict=True))
    spatial = [loop for loop, kind in pairs if kind == tirx.IterVar.DataPar]
    return spatial, [loop for loop, kind in pairs if kind != tirx.IterVar.DataPar]


def _in_parallel(schedule: Any, block: Any) -> None:
    spatial, reduced = _loops(schedule, block)
    if spatial:
        schedule.reorder(*spatial, *reduced)
        schedule.parallel(schedule.fuse(*spatial))


def _split(schedule: Any, loop: Any, most: int) -> list[Any]:
    """By the largest divisor up to `most`, since TVM does not vectorise a loop with a remainder."""
    extent = getattr(schedule.get(loop).extent, "value", 1)
    return list(schedule.split(loop, [None, max(n for n in range(1, most + 1) if extent % n == 0)]))


def _vectorised(schedule: Any, block: Any) -> None:
    spatial, reduced = _loops(schedule, block)
    if reduced and not (spatial and _reads_along_its_result(schedule.get(block))):
        _along_the_sum(schedule, block, spatial, reduced)
    elif spatial:
        *outer, last = spatial
        strip, lanes = _split(schedule, last, COLUMNS if reduced else VECTOR)
        is_product = reduced and outer and len(schedule.get(block).reads) > 1
        group, *rows = _split(schedule, outer.pop(), ROWS) if is_product else [None]
        outer += [strip, group] if is_product else [strip]
        schedule.reorder(*outer, *reduced, *rows, lanes)
        schedule.parallel(tile := schedule.fuse(*outer))
        schedule.vectorize(lanes)
        for each in rows:
            schedule.unroll(each)
        if reduced:
            schedule.reverse_compute_at(copy := schedule.cache_write(block, 0, "local"), tile)
            for each in schedule.get_loops(copy)[1:][-1:]:
                schedule.vectorize(each)
            schedule.decompose_reduction(block, reduced[0])


def _reads_along_its_result(block: Any) -> bool:
    """Whether some operand is contiguous along the result's last axis."""
    last = [each.var for each in block.iter_vars if each.iter_type == tirx.IterVar.DataPar][-1]
    ends = (read.region[-1].min for read in block.reads if read.region)
    return any(last.same_as(each) for end in ends for each in tirx.analysis.undefined_vars(end))


def _along_the_sum(schedule: Any, block: Any, spatial: list[Any], reduced: list[Any]) -> None:
    """Each lane keeps a partial sum."""
    _, lanes = _split(schedule, reduced[-1], VECTOR)
    partial = schedule.rfactor(lanes, -1)
    loops = schedule.get_loops(partial)
    schedule.vectorize(loops[-1])
    if spatial:
        schedule.reverse_compute_at(block, loops[len(spatial) - 1], preserve_unit_loops=True)
        schedule.parallel(schedule.fuse(*loops[: len(spatial)]))
    schedule.decompose_reduction(partial, loops[len(spatial)])
