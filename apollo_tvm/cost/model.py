"""The one cost interface. The planner asks it whether to stitch, pack or recompute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from apollo_tvm.schedule.layout import TileGroup

SHORTLIST = 20  # of the prior's best tiles; the rest are not worth correcting, nor measuring
STITCH_MARGIN = 0.12  # of the shorter of two loops
Times = tuple[float, Sequence[float]]
"""Of one tile loop, and of its parts when they run apart."""


def is_worth_stitching(together: float, parts: Sequence[float]) -> bool:
    """Where the estimates are close, the stitched kernel measures faster: it leaves the caches alone."""
    return together < sum(parts) + STITCH_MARGIN * min(parts)


class CostModel(Protocol):
    @property
    def name(self) -> str:
        """For the plan, which says what decided."""

    @property
    def ranks_parameters(self) -> bool:
        """Whether it tells a schedule's parameters apart, and not only tiles."""

    def for_stitching(self, together: TileGroup, parts: Sequence[TileGroup]) -> Times:
        """The times by which to decide whether to stitch."""

    def best(self, groups: Sequence[TileGroup]) -> TileGroup:
        """The fastest of several ways to compute the same; the first, among equals."""

    def seconds(self, branches: Sequence[TileGroup]) -> float:
        """The time of one launch that runs these tile loops side by side."""

    def footprint(self, group: TileGroup) -> float:
        """The bytes of fast memory that one tile needs."""

    def recompute_pays(self, instructions: int, bytes_saved: int) -> bool:
        """Whether so many more scalar instructions cost less than a trip through memory."""
