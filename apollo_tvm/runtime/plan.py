"""The plan: what each launch computes, and why it ends where it does."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from apollo_tvm.runtime.released import upgraded_kernel

PLAN = "apollo.plan"
FORMAT_VERSION = 1
HIT = "hit"
OURS, TVM = "apollo-tvm", "TVM"


@dataclass(frozen=True)
class Operator:
    name: str
    """That of the tensor that it computes; a step of a compound operator is `tensor/step`."""
    op: str
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class StageReport:
    form: str
    space: str
    mdh: str
    tile: str


@dataclass(frozen=True)
class Boundary:
    """Why the producer of `tensor`, an input of this kernel, is not part of it."""

    tensor: str
    code: str
    detail: str


@dataclass(frozen=True)
class Launch:
    """A kernel takes `sizes` integers, then the tensors that it reads, then those that it writes."""

    sizes: int
    reads: tuple[str, ...]
    """The element type of each."""
    writes: tuple[str, ...]
    may_overwrite: tuple[tuple[int, int], ...] = ()
    """Pairs of a read and a write that may be the same memory."""


@dataclass(frozen=True)
class Kernel:
    """One launch. Launches of the same code have the same `name`."""

    name: str
    operators: tuple[Operator, ...]
    stages: tuple[StageReport, ...] = ()
    rules: tuple[str, ...] = ()
    boundaries: tuple[Boundary, ...] = ()
    outputs: tuple[str, ...] = ()
    bytes_moved: int = 0
    bytes_written: int = 0
    estimated_seconds: float = 0
    fallback: str | None = None
    """Why it runs on TVM's own code, if it does."""
    chosen_by: str = "roofline"
    """What decided its tile and parameters: `roofline`, `learned`, `own model`, `timing` or `tuning log`."""
    tuning: tuple[str, ...] = ()
    """With a tuning log, for each of its tile loops: `hit`, or why the log missed."""
    launch: Launch | None = None
    """None for a fallback, and in a plan that was stored without it."""
    function: str = "main"
    """The Relax function that launches it."""
    scheduled_by: str = OURS
    """`TVM` for a fallback, or the name of the user's own schedule."""
    skipped: tuple[str, ...] = ()
    """What is left out from this launch on, since no result needs it; or why padding is not."""

    @property
    def form(self) -> str:
        return "fallback" if self.fallback else " + ".join(dict.fromkeys(stage.form for stage in self.stages))

    @property
    def tile(self) -> str:
        return self.stages[0].tile if self.stages else ""


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    notes: tuple[str, ...] = ()
    """What the user could change for a faster plan."""

    @property
    def fallbacks(self) -> tuple[Kernel, ...]:
        return tuple(kernel for kernel in self.kernels if kernel.fallback)

    @property
    def skipped(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for kernel in self.kernels for note in kernel.skipped))

    @property
    def tuning(self) -> dict[str, int]:
        """How many tile loops hit the tuning log (`hit`), and how many missed for each reason."""
        return dict(Counter(outcome for kernel in self.kernels for outcome in kernel.tuning).most_common())

    @staticmethod
    def of(module: Any) -> Plan:
        """The plan of a module that `apollo_tvm.pipeline` has been applied to."""
        if PLAN not in module.attrs:
            raise ValueError("this module has no plan: apply apollo_tvm.pipeline(target) to it first")
        return Plan.from_json(module.attrs[PLAN])

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **vars(self)}, default=vars, ensure_ascii=False)

    @staticmethod
    def from_json(text: str) -> Plan:
        data = json.loads(text)
        if data.get("version") != FORMAT_VERSION:
            raise ValueError(f"this plan has format version {data.get('version')}; we read {FORMAT_VERSION}")
        return Plan(tuple(map(_kernel, data["kernels"])), tuple(data.get("notes", ())))


def _kernel(data: dict[str, Any]) -> Kernel:
    nested: dict[str, Any] = {
        "operators": tuple(Operator(o["name"], o["op"], tuple(o["inputs"])) for o in data["operators"]),
        "stages": tuple(StageReport(**stage) for stage in data["stages"]),
        "boundaries": tuple(Boundary(**boundary) for boundary in data["boundaries"]),
        "rules": tuple(data["rules"]),
        "outputs": tuple(data["outputs"]),
        **{name: tuple(data.get(name, ())) for name in ("tuning", "skipped")},
    }
    if launch := data.get("launch"):
        pairs = tuple((read, write) for read, write in launch["may_overwrite"])
        nested["launch"] = Launch(launch["sizes"], tuple(launch["reads"]), tuple(launch["writes"]), pairs)
    known = {name: value for name, value in data.items() if name in Kernel.__dataclass_fields__}
    return Kernel(**upgraded_kernel(known) | nested)
