"""What a user may choose, beside the model and the target. Each entry point makes one `Options`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from apollo_tvm.cost.records import LogPaths, Tuning, read_tuning
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.threads import thread_count

_CHOICES = {
    "layers": (1, 2, 3),
    "library": ("measured", "never", "always"),
    "weights": (None, "float16", "int8", "int4"),
}


@dataclass(frozen=True)
class Options:
    """docs/api.md and docs/training.md say what each means."""

    layers: int = 3
    atomics: bool = False
    threads: int | None = None
    cache: str | os.PathLike[str] | bool = True
    tuning_log: LogPaths | None = None
    library: str = "measured"
    on_plan: Callable[[Plan], object] | None = None
    measure: bool = True
    cost_model: str | os.PathLike[str] | None = None
    weights: str | None = None
    schedules: Mapping[str, Any] | None = None
    tf32: bool = False
    shares_weights: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                *others, last = map(repr, choices)
                raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
        thread_count(self.threads)

    @cached_property
    def tuning(self) -> Tuning | None:
        """Read at first use, since Dynamo would wrap an error that `torch.compile`'s back end raises."""
        return read_tuning(self.tuning_log)

    def read_logs(self) -> None:
        """So that a damaged one is reported before the long work."""
        _ = self.tuning
