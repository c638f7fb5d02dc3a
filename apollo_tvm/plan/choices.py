"""Settle each group's tile and parameters: by a tuning log if it knows the kernel, or else by cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.records import Tuning
from apollo_tvm.mdh.structure import structure_key
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.plan.stages import Stage
from apollo_tvm.plan.stitching import Group, Stitcher
from apollo_tvm.plan.tiler import Loop
from apollo_tvm.runtime.plan import HIT
from apollo_tvm.schedule.layout import Parameters, TileGroup
from relay_passes.refusal import Refusal

Choice = tuple[TileGroup, ...]
"""One tile loop for a group's stages, or two that run in turn."""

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

    key: str
    stages: Sequence[Stage]
    stitcher: Stitcher
    hardware: Hardware
    default: Choice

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
            loops = (loop for loop in self.loops(rest[: int(count)]) if choice_text((loop,)) == part)
            if (loop := next(loops, None)) is None:
                return None
            found.append(loop)
            rest = rest[int(count) :]
        return None if rest else tuple(found)


class Chooser:
    """Grouping comes first and never looks at a log, so a log hits whatever else it holds."""

    def __init__(
        self,
        hardware: Hardware,
        cost: CostModel,
        tuning: Tuning | None,
        observe: Callable[[Site], None] | None,
    ) -> None:
        self._hardware, self._cost, self._tuning, self._observe = hardware, cost, tuning, observe

    def settle(self, stitcher: Stitcher, group: Group) -> list[Group]:
        if group.stages[0].mdh.iterations == 0:
            return [group]
        if self._cost.ranks_parameters and isinstance(loop := stitcher.best(group.stages, every=True), Loop):
            group.tiling = loop.tiling
        if not (self._tuning or self._observe):
            return [group]
        key = structure_key([stage.mdh for stage in group.stages], group.tiling.outputs)
        site = Site(key, group.stages, stitcher, self._hardware, (group.tiling,))
        if self._observe:
            self._observe(site)
        choice, outcome = self._look_up(site)
        parts = stitcher.replace(group, choice or site.default, _MEASURED)
        for part in parts:
            part.tuning = outcome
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
