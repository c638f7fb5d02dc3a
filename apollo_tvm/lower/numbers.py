"""Let layers that differ only in some numbers, such as quantization scales, share one kernel.

Those numbers are passed in a small tensor. A number that all the layers have in common stays in the code.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.mdh.anonymous import anonymous
from apollo_tvm.schedule.layout import TileGroup
from relay_passes.expr.index import as_index
from relay_passes.expr.scalar import Apply, Constant, Passed, Weight
from relay_passes.expr.term import walk

_ARITHMETIC = {
    "float32": ("add", "sub", "mul", "div", "min", "max", "lt", "select"),
    "int32": ("add", "sub", "mul"),
}


@dataclass(frozen=True, eq=False)
class Numbers(Weight):
    """The tensor in which one launch is given its own numbers."""

    values: tuple[Constant, ...]


def numbers_to_pass(groups: Sequence[TileGroup]) -> dict[TileGroup, dict[Constant, Passed]]:
    """For each tile loop that has a twin with other numbers, what stands for those in their common code."""
    twins: dict[Any, dict[TileGroup, list[Constant]]] = defaultdict(dict)
    for group in (each for each in groups if not each.is_stream):
        numbers = _operands(group)
        blanks = {each: Passed(each.dtype, _table(each.dtype, 1), n, 0, 0) for n, each in enumerate(numbers)}
        structure, _ = anonymous([stage.mdh.substituted(blanks) for stage in group.stages], group.outputs)
        twins[structure, tuple(stage.cuts for stage in group.stages), group.parameters][group] = numbers
    found: dict[TileGroup, dict[Constant, Passed]] = defaultdict(dict)
    for family in twins.values():
        varying = [column for column in zip(*family.values(), strict=True) if len(set(column)) > 1]
        for dtype in _ARITHMETIC:
            columns = [column for column in varying if column[0].dtype == dtype]
            for place, column in enumerate(columns):
                values = [each.value for each in column]
                passed = Passed(dtype, _table(dtype, len(columns)), place, min(values), max(values))
                for group, number in zip(family, column, strict=True):
                    found[group][number] = passed
    return dict(found)


def way_back(passed: Mapping[Constant, Passed]) -> dict[Any, Any]:
    """From the common code to one launch: its own numbers, and the tensors that hold them."""
    back: dict[Any, Any] = {stand_in: number for number, stand_in in passed.items()}
    for table in {each.table for each in passed.values()}:
        values = tuple(number for number, each in passed.items() if each.table is table)
        back[table] = Numbers(table.name, table.dtype, table.size, values)
    return back


def _table(dtype: str, length: int) -> Weight:
    return Weight(f"{dtype}_numbers", dtype, as_index(length))


def _operands(group: TileGroup) -> list[Constant]:
    """The finite numbers that only arithmetic and clamps read. A schedule may rely on any other."""
    numbers: dict[Constant, bool] = {}
    for term in walk(store for stage in group.stages for store in stage.mdh.stores):
        is_arithmetic = isinstance(term, Apply) and term.op in _ARITHMETIC.get(term.operands[-1].dtype, ())
        for each in (child for child in term.children if isinstance(child, Constant)):
            numbers[each] = numbers.get(each, True) and is_arithmetic and math.isfinite(each.value)
    return [each for each, may_vary in numbers.items() if may_vary]
