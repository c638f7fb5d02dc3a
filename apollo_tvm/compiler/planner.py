"""Plan a sub-graph: its stages, which of them share a tile loop, and which loops share a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.cost.model import CostModel
from apollo_tvm.lower.kernels import KernelTable
from apollo_tvm.lower.numbers import numbers_to_pass
from apollo_tvm.lower.weights import PackedWeights
from apollo_tvm.measure.measuring import calibrated
from apollo_tvm.measure.races import Referee
from apollo_tvm.options import Options
from apollo_tvm.plan.choices import Chooser, Site
from apollo_tvm.plan.packing import levels_of, pack
from apollo_tvm.plan.stages import stages_of
from apollo_tvm.plan.stitching import Group, Stitcher
from apollo_tvm.plan.tiler import Tiler
from apollo_tvm.progress import counted
from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.targets.target import Target
from relay_passes.aggregate import SubGraph
from relay_passes.refusal import Refusal

WORTH_MEASURING = 1 << 20  # iterations; a smaller sub-graph takes too little time to be worth a second


@dataclass(frozen=True)
class Hooks:
    """What a caller may add to planning."""

    site: Callable[[Site], None] | None = None
    """Sees each kernel that could be tuned."""
    launch: Callable[..., Any] | None = None
    """Sees each kernel of the plan in turn: what it computes, if that is MDHs, and its size arguments."""
    objects: ObjectFiles | None = None
    """Starts LLVM on each kernel as soon as that is written."""
    packed: PackedWeights | None = None
    """Has the weights that earlier variants of the model have packed."""


@dataclass
class Planned:
    stitcher: Stitcher
    cost: CostModel
    groups: list[Group]
    lowered: dict[Group, Scheduled]


class Planner:
    """A small sub-graph is planned with typical rates. A large one gets this machine's, and races."""

    def __init__(self, target: Target, options: Options, table: KernelTable, hooks: Hooks) -> None:
        self._target, self._options, self._table, self._hooks = target, options, table, hooks
        self._seconds = 0.0

    def plan(self, sub_graphs: Sequence[SubGraph]) -> dict[SubGraph, Planned]:
        """Whatever is timed comes first, since LLVM keeps the cores busy once kernels are written."""
        if self._hooks.objects:
            self._hooks.objects.wait()
        stitched = {each: self._stitched(each) for each in counted("planning", sub_graphs)}
        self._seconds += sum(stitcher.seconds for stitcher, _, _ in stitched.values())
        planned = {
            each: Planned(stitcher, cost, chooser.settle(stitcher, self._seconds), {})
            for each, (stitcher, cost, chooser) in stitched.items()
        }
        tilings = [group.tiling for each in planned.values() for group in each.groups]
        self._table.passed |= numbers_to_pass(tilings)
        levels = [(x, level) for x, each in planned.items() for level in levels_of(each.groups, self._target)]
        for sub_graph, level in counted("writing kernels", levels):
            self._finish(level, stitched[sub_graph][2])
            for groups in self.launches(planned[sub_graph], level):
                branches = [self._table.lower(group.tiling) for group in groups]
                function = self._table.function(branches, sub_graph.packed)
                if self._hooks.objects and not isinstance(function, Refusal):
                    self._hooks.objects.start(function)
        for each in planned.values():
            self._lower(each)
        return planned

    def launches(self, planned: Planned, groups: Sequence[Group]) -> list[list[Group]]:
        """Layer III's grouping of tile loops, in an order in which they can run."""
        return (
            pack(groups, self._target, planned.cost) if self._options.layers >= 3 else [[g] for g in groups]
        )

    def _stitched(self, sub_graph: SubGraph) -> tuple[Stitcher, CostModel, Chooser]:
        stitches = self._options.layers != 1  # at 0 a sub-graph is one operator, such as a whole softmax
        stages = stages_of(sub_graph.micro_graphs, self._target, sub_graph.live if stitches else None)
        is_large = sum(stage.mdh.iterations for stage in stages) >= WORTH_MEASURING
        tiler, chooser = self._for_large if is_large else self._for_small
        stitcher = Stitcher(stages, sub_graph.live, tiler)
        if stitches:
            stitcher.stitch()
        return stitcher, tiler.cost, chooser

    def _finish(self, groups: Sequence[Group], chooser: Chooser) -> None:
        """This search comes as late as it can, so that LLVM has the earlier kernels to work on meanwhile."""
        for group in groups:
            passed = self._table.passed.get(group.tiling)
            chooser.finish(group)
            if passed:
                self._table.passed[group.tiling] = passed

    def _lower(self, planned: Planned) -> None:
        """Upward feedback: a group that a lower layer refuses is split, and tried again."""
        pending = planned.groups[::-1]
        while pending:
            group = pending.pop()
            result = self._table.lower(group.tiling)
            if isinstance(result, Refusal):
                pending += planned.stitcher.split(group, result)[::-1]
            else:
                planned.lowered[group] = result

    @cached_property
    def _for_small(self) -> tuple[Tiler, Chooser]:
        return self._deciders(self._target, races=False)

    @cached_property
    def _for_large(self) -> tuple[Tiler, Chooser]:
        """A tuning log's rates come first: others might group the stages differently, and miss."""
        target, options = self._target, self._options
        measures = options.measure and target.can_be_timed
        if options.tuning and target.key in options.tuning.rates:
            target = target.with_rates(options.tuning.rates[target.key])
        elif measures:
            target = calibrated(target, open_cache(options.cache))
        return self._deciders(target, measures)

    def _deciders(self, target: Target, races: bool) -> tuple[Tiler, Chooser]:
        cost = target.cost_model()
        referee = Referee(target, cost, open_cache(self._options.cache)) if races else None
        return Tiler(target, cost), Chooser(target, cost, self._options.tuning, self._hooks.site, referee)
