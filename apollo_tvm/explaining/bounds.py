"""The least time that a kernel can take on a machine, and what sets it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from apollo_tvm.cost.limits import Limits
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.form import Streamed
from relay_passes.expr.index import Axis, Index, Size, as_index
from relay_passes.expr.scalar import FOLDED, HALF_TYPES, Apply, Fold, Weight, bytes_of, is_exact_in, own_work
from relay_passes.expr.term import substitute, walk


@dataclass(frozen=True)
class Demand:
    operations: float = 0
    """As many of float32 as would take the same time."""
    weight_bytes: float = 0
    other_bytes: float = 0

    @property
    def byte_count(self) -> float:
        return self.weight_bytes + self.other_bytes


@dataclass(frozen=True)
class Bound:
    by: str
    """`arithmetic`, `memory` or `launch`."""
    seconds: float
    demand: Demand


def demand_of(computation: Computation, sizes: Mapping[Size, int], limits: Limits) -> Demand:
    """Each value is computed once and each element moved once, whatever the schedule repeats."""
    known = {size: as_index(length) for size, length in sizes.items()}

    def length(index: Index) -> int:
        return max(substitute([index], known)[0].hint, 0)

    def points(axes: Iterable[Axis]) -> int:
        return math.prod(length(axis.extent) for axis in axes)

    touched = dict.fromkeys([*computation.inputs, *computation.outputs], 0)
    for mdh in computation.stages:
        for access in (each for each in mdh.accesses if each.buffer in touched):
            touched[access.buffer] += points(a for a in mdh.axes if a in access.offset.varies_with)
    moved = {b: min(count, length(b.size)) * bytes_of(b.dtype) for b, count in touched.items()}
    weights = sum(count for buffer, count in moved.items() if isinstance(buffer, Weight))
    operations = sum(_operations(mdh, points, limits) for mdh in computation.stages)
    return Demand(operations, weights, sum(moved.values()) - weights)


def _operations(mdh: Mdh, points: Callable[[Iterable[Axis]], int], limits: Limits) -> float:
    if isinstance(mdh, Streamed):  # how much of a masked one is skipped depends on the data
        products = points([*mdh.batch, mdh.row, mdh.key]) * (points([mdh.depth]) + points([mdh.column]))
        return 0 if mdh.decay.skips else 2 * products
    count = 0.0
    for term in walk(mdh.stores):
        if isinstance(term, Apply | Fold):
            axes = mdh.kept if FOLDED in term.varies_with and not isinstance(term, Fold) else mdh.axes
            count += own_work(term) * points(axis for axis in axes if axis in term.varies_with)
    if roles := find_contraction(mdh):
        stored = [each.buffer.dtype for each in mdh.loads if each.buffer in roles.right.varies_with]
        stored = [each for each in stored if each not in HALF_TYPES or is_exact_in(roles.left, each)]
        gain = next((limits.gains[each] for each in (roles.right.dtype, *stored) if each in limits.gains), 1)
        count += 2 * points(mdh.axes) * (1 / gain - 1)
    return count


def bound_of(demand: Demand, limits: Limits, all_weight_bytes: float) -> Bound:
    """Weights come from the level that holds all of the model's, and the rest from the one that holds it."""
    far, near = (limits.level_for(count) for count in (all_weight_bytes, demand.other_bytes))
    times = {
        "launch": limits.launch_seconds,
        "arithmetic": demand.operations / limits.operations_per_second,
        "memory": demand.weight_bytes / far.bytes_per_second + demand.other_bytes / near.bytes_per_second,
    }
    by = max(times, key=times.__getitem__)
    return Bound(by, times[by], demand)
