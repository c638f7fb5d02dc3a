"""Settle each group's tile and parameters: by a tuning log, or else by a race, or else by cost."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.records import Tuning
from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.structure import structure_key
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.plan.stages import Stage
from apollo_tvm.plan.stitching import Group, Stitcher
from apollo_tvm.plan.tiler import Loop
from apollo_tvm.runtime.plan import HIT
from apollo_tvm.schedule.layout import Parameters, TileGroup
from apollo_tvm.schedule.tiles import Cut
from relay_passes.expr.scalar import Buffer
from relay_passes.refusal import Refusal

Choice = tuple[TileGroup, ...]
"""One tile loop for a group's stages, or two that run in turn."""

NEGLIGIBLE = 1 / 2000  # of a model's time; a shorter loop is not worth the search for its parameters
MAY_RACE = 1 / 4  # likewise, and less than any referee asks for
_MEASURED = Refusal("tuning", "two kernels were measured to be faster than one")


def choice_text(choice: Choice) -> str:
    """As logs store it: `3 stages i1/1 i2/64 vectors=4; 1 stages`."""

    def words(group: TileGroup) -> Iterator[str]:
        yield f"{len(group.stages)} stages"
        yield from (f"{cut.axis.name}/{cut.length}" for cut in group.stages[0].cuts)
        usual = vars(Parameters())
        yield from (f"{name}={int(n)}" for name, n in vars(group.parameters).items() if n != usual[name])

    return "; ".join(" ".join(words(group)) for group in choice)


@dataclass(frozen=True)
class Site:
    """A group of the untuned plan, and the ways in which it could run."""

    stages: Sequence[Stage]
    stitcher: Stitcher
    hardware: Hardware
    default: Choice

    @cached_property
    def key(self) -> str:
        return structure_key([stage.mdh for stage in self.stages], self.outputs)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.stitcher.outputs(self.stages)

    def loops(self, stages: Sequence[Stage]) -> list[TileGroup]:
        """Every tile, with every choice of parameters."""
        return self.stitcher.loops(stages, every=True)

    def splits(self, cost: CostModel) -> Iterator[Choice]:
        for at in range(1, len(self.stages)):
            halves = [self.stitcher.loops(part) for part in (self.stages[:at], self.stages[at:])]
            if all(halves):
                yield tuple(map(cost.best, halves))

    def find(self, text: str) -> Choice | None:
        found, rest = [], self.stages
        for part in text.split("; "):
            count = part.partition(" ")[0]
            if not count.isdecimal() or not 0 < int(count) <= len(rest):
                return None
            loops = self.loops(rest[: int(count)])
            named = (loop for loop in chain(loops, _recut(loops, part)) if choice_text((loop,)) == part)
            if (loop := next(named, None)) is None:
                return None
            found.append(loop)
            rest = rest[int(count) :]
        return None if rest else tuple(found)


def _recut(loops: Sequence[TileGroup], text: str) -> Iterator[TileGroup]:
    """A contraction can be cut at any length, so also at one that only an earlier release would list."""
    lengths = {name: int(length) for name, length in re.findall(r"(\w+)/([1-9][0-9]{0,8})\b", text)}
    for loop in loops:
        stage, *others = loop.stages
        if not others and (roles := find_contraction(stage.mdh)):
            cuts = (
                cut if cut.axis in roles.batch else Cut(cut.axis, lengths.get(cut.axis.name, 1))
                for cut in stage.cuts
            )
            stage = replace(stage, cuts=tuple(cuts))
            if all(cut.length <= max(cut.axis.extent.hint, 1) for cut in stage.cuts):
                yield replace(loop, stages=(stage,))


Referee = Callable[[Sequence[Site], Callable[[Site], bool], float], Mapping[str, str | None]]
"""Times some of the sites that are not settled, and names the winning choice for each kernel."""


class Chooser:
    """Grouping comes first and reads only a log's rates, so a log hits whatever else it holds."""

    def __init__(
        self,
        hardware: Hardware,
        cost: CostModel,
        tuning: Tuning | None,
        observe: Callable[[Site], None] | None,
        referee: Referee | None,
    ) -> None:
        self._hardware, self._cost, self._tuning = hardware, cost, tuning
        self._observe, self._referee = observe, referee
        self._unfinished: dict[Group, Stitcher] = {}

    def settle(self, stitcher: Stitcher, total: float) -> list[Group]:
        """The final groups. `total` is the estimated time of the whole model.

        The search for the parameters of those that neither race nor are tuned is left to `finish`.
        """
        groups = stitcher.groups
        working = [group for group in groups if group.stages[0].mdh.iterations and not group.tiling.is_stream]
        if self._cost.ranks_parameters:
            self._unfinished |= {g: stitcher for g in working if stitcher.seconds_of(g) >= NEGLIGIBLE * total}
        is_tuned = self._tuning or self._observe
        urgent = {
            g for g in working if is_tuned or (self._referee and stitcher.seconds_of(g) >= MAY_RACE * total)
        }
        for group in filter(urgent.__contains__, working):
            self.finish(group)
        if not urgent:
            return groups
        sites = {group: self._site(stitcher, group) for group in working}
        winners = self._referee(list(sites.values()), self._is_settled, total) if self._referee else {}
        return [
            part
            for group in groups
            for part in (
                self._parts(group, sites[group], winners.get(sites[group].key) if winners else None)
                if group in urgent
                else [group]
            )
        ]

    def finish(self, group: Group) -> None:
        """Give a group the best of all tiles and parameters, unless it has its final ones."""
        stitcher = self._unfinished.pop(group, None)
        if stitcher and isinstance(loop := stitcher.best(group.stages, every=True), Loop):
            group.tiling = loop.tiling

    def _site(self, stitcher: Stitcher, group: Group) -> Site:
        return Site(group.stages, stitcher, self._hardware, (group.tiling,))

    def _is_settled(self, site: Site) -> bool:
        """A tuner must start from the same default whatever its log already holds."""
        return not self._observe and self._look_up(site)[0] is not None

    def _parts(self, group: Group, site: Site, winner: str | None) -> list[Group]:
        if winner and winner != choice_text(site.default):
            site = replace(site, default=site.find(winner) or site.default)
        if self._observe:
            self._observe(site)
        choice, outcome = self._look_up(site)
        parts = site.stitcher.replace(group, choice or site.default, _MEASURED)
        for part in parts:
            part.tuning, part.raced = outcome, winner is not None
        return parts

    def _look_up(self, site: Site) -> tuple[Choice | None, str | None]:
        if self._tuning is None:
            return None, None
        known = self._tuning.choices.get(site.key)
        if not known:
            return None, "the kernel is not in the log"
        if self._hardware.key not in known:
            return None, f"it was tuned for {', '.join(sorted(known))}, not for {self._hardware.key}"
        if (text := known[self._hardware.key]) is None:
            return None, "its tuning was interrupted; run it again"
        choice = site.find(text)
        return choice, HIT if choice else "this release lacks the schedule that was chosen"
