"""What a profile has found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `run` prints a summary without the compiler
    from apollo_tvm.cost.limits import Limits
    from apollo_tvm.explaining.bounds import Bound

SLOW = 0.02  # of the whole time, for all the launches of one kernel


@dataclass(frozen=True)
class Timing:
    seconds: float
    bound: Bound | None
    """None for a fallback, and for a model that was compiled before."""


@dataclass(frozen=True)
class Profile:
    timings: Sequence[Timing | None]
    """For each kernel of the plan; None for one that did not run."""
    limits: Limits | None
    not_run: Sequence[str]

    @cached_property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.timings if each)
