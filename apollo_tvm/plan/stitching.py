"""Plan Layer II: which stages share a tile loop."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from apollo_tvm.cost.model import is_worth_stitching
from apollo_tvm.plan.stages import Stage
from apollo_tvm.plan.tiler import NEIGHBOUR, Loop, Tiler
from apollo_tvm.schedule.layout import TileGroup
from relay_passes.expr.scalar import Buffer, Weight
from relay_passes.ordering import reorder_for_merge
from relay_passes.refusal import Refusal

SIBLINGS_TRIED = 3


@dataclass(eq=False)
class Group:
    rank: int
    stages: list[Stage]
    tiling: TileGroup
    tuning: str | None = None
    """`hit`, or why a tuning log did not decide."""
    raced: bool = False


class Stitcher:
    """Starts with one group per stage. `refusals` says why a buffer goes through memory."""

    def __init__(self, stages: Sequence[Stage], live: Collection[Buffer], tiler: Tiler) -> None:
        self._stages, self._live, self._tiler = stages, live, tiler
        self._writer = {buffer: stage for stage in stages for buffer in stage.mdh.outputs}
        self._readers: dict[Buffer, list[Stage]] = defaultdict(list)
        for stage in stages:
            for buffer in stage.mdh.inputs:
                self._readers[buffer].append(stage)
        alone = {stage: self._alone(stage) for stage in stages}
        self._group = {stage: Group(stage.number, [stage], loop.tiling) for stage, loop in alone.items()}
        self._loops = {self._group[stage]: loop for stage, loop in alone.items()}
        self.refusals: dict[tuple[Buffer, Stage], Refusal] = {}

    @property
    def stages(self) -> Sequence[Stage]:
        return self._stages

    @property
    def groups(self) -> list[Group]:
        return _by_rank(self._group.values())

    @property
    def seconds(self) -> float:
        return sum(loop.seconds for loop in self._loops.values())

    def seconds_of(self, group: Group) -> float:
        """With the tile that it was stitched for."""
        return self._loops[group].seconds

    def stitch(self) -> None:
        """Rules 7 and 8 and the tile rule: join stages to their producers, then to their siblings.

        Large intermediates go first, so that attention's scores choose the tile that Q must suit.
        """
        edges = [(b, stage) for stage in self._stages for b in stage.mdh.inputs if b in self._writer]
        for buffer, stage in sorted(edges, key=lambda edge: -edge[0].byte_count):
            self._merge(self._group[self._writer[buffer]], self._group[stage])
        for stage in self._stages:
            for sibling in self._siblings(stage):
                self._merge(self._group[sibling], self._group[stage])

    def split(self, group: Group, refusal: Refusal) -> list[Group]:
        """Upward feedback: a lower layer refused `group`, so halve it and keep the reason."""
        middle = len(group.stages) // 2
        parts: list[TileGroup] = []
        for stages in (group.stages[:middle], group.stages[middle:]):
            loop = self.best(stages)
            parts += [
                each.tiling for each in ([loop] if isinstance(loop, Loop) else map(self._alone, stages))
            ]
        return self.replace(group, parts, refusal)

    def replace(self, group: Group, tilings: Sequence[TileGroup], why: Refusal) -> list[Group]:
        """Run the group's stages, in their order, as these tile loops."""
        stages = iter(group.stages)
        parts = [Group(group.rank, [next(stages) for _ in tiling.stages], tiling) for tiling in tilings]
        self._group |= {stage: part for part in parts for stage in part.stages}
        if len(parts) > 1:
            self._record(group.stages, group.stages, why)
        return parts

    def loops(self, stages: Sequence[Stage], every: bool = False) -> list[TileGroup]:
        return self._tiler.loops([stage.mdh for stage in stages], self.outputs(stages), every)

    def best(self, stages: Sequence[Stage], every: bool = False) -> Loop | Refusal:
        return self._tiler.best([stage.mdh for stage in stages], self.outputs(stages), every)

    def _siblings(self, stage: Stage) -> list[Stage]:
        """The latest earlier stages that read this one's largest input."""
        inputs = [buffer for buffer in stage.mdh.inputs if not isinstance(buffer, Weight)]
        largest = max(inputs, key=lambda buffer: buffer.byte_count, default=None)
        readers = self._readers[largest] if largest else []
        end = bisect.bisect_left(readers, stage.number, key=lambda reader: reader.number)
        return readers[max(end - SIBLINGS_TRIED, 0) : end]

    def _merge(self, first: Group, second: Group) -> None:
        if first is second:
            return
        first, second = _by_rank([first, second])
        stages = sorted(first.stages + second.stages, key=lambda stage: stage.number)
        loop = self.best(stages)
        refusal = self._objection(first, second, loop) if isinstance(loop, Loop) else loop
        if refusal:
            self._record(first.stages, second.stages, refusal)
        elif isinstance(loop, Loop):
            merged = Group(first.rank, stages, loop.tiling)
            self._group |= dict.fromkeys(stages, merged)
            self._loops[merged] = loop
            del self._loops[first], self._loops[second]

    def _objection(self, first: Group, second: Group, loop: Loop) -> Refusal | None:
        parts = self._loops[first], self._loops[second]
        together, times = self._tiler.cost.for_stitching(loop.shared, [each.shared for each in parts])
        if not is_worth_stitching(together, times):
            cost = f"one tile loop would take {together * 1e6:.0f} µs, and two {sum(times) * 1e6:.0f} µs"
            return Refusal("cost", cost) if loop.shared.stages[0].cuts else NEIGHBOUR
        if between := reorder_for_merge(first, second, self._producers, self._consumers):
            return Refusal(
                "cycle", f"{between.stages[-1].source.operations[-1].name} must run between the two"
            )
        return None

    def _record(self, writers: Collection[Stage], readers: Sequence[Stage], refusal: Refusal) -> None:
        for stage in readers:
            self.refusals |= {(b, stage): refusal for b in stage.mdh.inputs if self._writer.get(b) in writers}

    def _alone(self, stage: Stage) -> Loop:
        loop = self.best([stage])
        assert isinstance(loop, Loop), "one stage can always be tiled"
        return loop

    def outputs(self, stages: Sequence[Stage]) -> tuple[Buffer, ...]:
        written = (buffer for stage in stages for buffer in stage.mdh.outputs)
        inside = set(stages)
        return tuple(
            b
            for b in written
            if b in self._live or not self._readers[b] or not inside.issuperset(self._readers[b])
        )

    def _producers(self, group: Group) -> list[Group]:
        return [self._group[self._writer[buffer]] for buffer in group.tiling.inputs if buffer in self._writer]

    def _consumers(self, group: Group) -> list[Group]:
        readers = (self._group[stage] for buffer in group.tiling.outputs for stage in self._readers[buffer])
        return [reader for reader in readers if reader is not group]


def _by_rank(groups: Iterable[Group]) -> list[Group]:
    return sorted(dict.fromkeys(groups), key=lambda group: group.rank)
