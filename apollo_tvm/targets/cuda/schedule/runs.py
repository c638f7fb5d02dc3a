"""A tile as CUDA threads see it: some of its axes as one run of points, and a guard for its ragged edge."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.schedule.layout import ThreadBuffer, TiledStage
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index, product, unflatten
from relay_passes.expr.scalar import TRUE, Scalar, guarded, not_negative
from relay_passes.expr.term import substitute

LONGEST_VECTOR = 16


@dataclass(frozen=True)
class Run:
    axis: Axis
    inside: Scalar
    """False past the end of a cut axis."""
    vector: int
    """This many neighbours, from any multiple of it, are inside or outside together."""

    def holds(self, first: Index) -> Scalar:
        """Whether position `first`, which may lie past the run, is a point of the stage."""
        return not_negative(self.axis.extent - 1 - first) & substitute([self.inside], {self.axis: first})[0]


def tile_coordinates(stage: TiledStage) -> list[Axis]:
    return [Axis(f"at{n}", cut.count) for n, cut in enumerate(stage.cuts)]


def tile_lengths(stage: TiledStage) -> dict[Axis, Index]:
    lengths = {axis: axis.extent for axis in stage.mdh.axes}
    for cut in stage.cuts:
        extent = cut.axis.extent.value
        lengths[cut.axis] = as_index(cut.length if extent is None else min(cut.length, extent))
    return lengths


def vector_of(stage: TiledStage, axes: Sequence[Axis]) -> int:
    lengths, cut = tile_lengths(stage), {each.axis for each in stage.cuts}
    whole, multiples = ONE, []
    for axis in reversed(axes):  # whole axes, and then the first that is cut, lie end to end
        if axis in cut and lengths[axis] is not axis.extent:
            multiples.append(whole * axis.extent)
        whole *= lengths[axis]
        if multiples:
            break
    vector = LONGEST_VECTOR
    while any(each.exact_quotient(as_index(vector)) is None for each in (whole, *multiples)):
        vector //= 2
    return vector


def as_runs(stage: TiledStage, **groups: Sequence[Axis]) -> tuple[Mdh, list[Run]]:
    """The stage over a run for each group of axes. Every tile has the same runs, the last ones too.

    The steps are separate because each lets divisions cancel, by the range of the axis that it brings.
    """
    lengths = tile_lengths(stage)
    local = {axis: Axis(axis.name, length) for axis, length in lengths.items()}
    values = {axis: inner.index for axis, inner in local.items()}
    for cut, coordinate in zip(stage.cuts, tile_coordinates(stage), strict=True):
        values[cut.axis] += ZERO if cut.count is ONE else coordinate.index * cut.length
    positions: dict[Axis, Index] = {}
    runs = []
    for name, axes in groups.items():
        run = Axis(name, product(lengths[axis] for axis in axes))
        long = [local[axis] for axis in axes if lengths[axis] is not ONE]
        positions |= {local[axis]: ZERO for axis in axes}
        positions |= zip(long, unflatten(run.index, [axis.extent for axis in long]), strict=True)
        edges = [not_negative(axis.extent - 1 - values[axis]) for axis in axes]
        inside = substitute([functools.reduce(operator.and_, edges, TRUE)], positions)[0]
        runs.append(Run(run, inside, vector_of(stage, axes)))
    return replace(stage.mdh, block=None).substituted(values).substituted(positions), runs


def under(guard: Scalar, stores: Sequence[Store]) -> list[Store]:
    """Guards, unlike branches, let all of a thread's loads be in flight together. Registers may take junk."""
    placed = []
    for each in stores:
        own = TRUE if isinstance(each.buffer, ThreadBuffer) else guard & guarded(each.guard, guard)
        placed.append(type(each)(each.buffer, each.offset, guarded(each.value, guard), own))
    return placed
