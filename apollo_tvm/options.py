"""What a user may choose, beside the model and the target. Each entry point makes one `Options`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from apollo_tvm.cost.records import LogPaths, Tuning, read_tuning
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.threads import thread_count

_CHOICES = {
    "layers": (0, 1, 2, 3),
    "library": ("measured", "never", "always"),
    "weights": (None, "float16", "int8", "int4"),
    "state_dtype": (None, "float16"),
}
_NOT_FOR_ALL = ("library", "on_plan", "several_plans")


@dataclass(frozen=True)
class Options:
    """docs/api.md has the details. `library` and `on_plan` are for `torch.compile` alone."""

    layers: int = 3
    """The highest of Apollo's layers that is on: none, loop fusion, memory or parallelism stitching."""
    atomics: bool = False
    """Lets CUDA blocks add into one result, in an order that differs from run to run."""
    threads: int | None = None
    """How many CPU threads the model is planned for and runs on."""
    cache: str | os.PathLike[str] | bool = True
    tuning_log: LogPaths | None = None
    """What `apollo-tvm tune` wrote: a file, a folder of them, or a list."""
    library: str = "measured"
    on_plan: Callable[[Plan], object] | None = None
    measure: bool = True
    """Without it nothing is timed while compiling, so the same inputs give the same code."""
    cost_model: str | os.PathLike[str] | None = None
    """A file that scripts/train_cost_model.py wrote."""
    weights: str | None = None
    """Narrows float32 weights to `float16`, `int8` or `int4`, which changes the results."""
    schedules: Mapping[str, Any] | None = None
    """Hands kernels, by name, to TVM's own schedules."""
    tf32: bool = False
    """Lets a GPU round the factors of float32 products to 10 bits, for its tensor cores."""
    state: Mapping[str, str] | None = None
    """For some inputs, the output that is their value in the next call, as in `{"past.*": "present.*"}`."""
    state_dtype: str | None = None
    """Keeps the float32 tensors of the state that grow in `float16`, which changes the results."""
    skip_padding: str | None = None
    """The input that marks a batch's padding. The padded rows of the results are then 0, and need no work."""
    skip_work: bool = True
    """Without it, even what cannot change any result is computed."""
    several_plans: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                *others, last = map(repr, choices)
                raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
        if self.state_dtype and not self.state:
            raise ValueError("state_dtype needs a state")
        if self.threads is not None:
            thread_count(self.threads)

    @staticmethod
    def given(entry: str, layers: int, named: Mapping[str, Any], **unfit: str) -> Options:
        """The options of a call of `entry`. `unfit` has those that make no sense there, each with the reason.

        A mistake, or a damaged tuning log, is reported now and not in the middle of a build.
        """
        known = [each.name for each in fields(Options) if each.name not in _NOT_FOR_ALL]
        for name, value in named.items():
            if name not in known:
                raise TypeError(f"{entry} has no option {name!r}; the options are {', '.join(known)}")
            if name in unfit and value:
                raise TypeError(f"{entry} takes no {name}: {unfit[name]}")
        options = Options(layers, **named)
        _ = options.tuning
        return options

    @property
    def shares_weights(self) -> bool:
        """Whether several plans read one copy of the weights, which must then be laid out alike."""
        return self.several_plans or bool(self.state)

    @cached_property
    def tuning(self) -> Tuning | None:
        """The tuning logs' verdicts. They are read at first use, since Dynamo wraps a back end's errors."""
        return read_tuning(self.tuning_log)
