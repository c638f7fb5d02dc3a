"""Campaigns of cases that a seed stands for: programs for each entry, and single ONNX operators."""

from __future__ import annotations

import itertools
import pkgutil
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from devtools.fuzz.findings import Failure
from devtools.fuzz.worker import Worker

_PROGRAMS = {
    "torch": "torch_programs:TorchCase",
    "sequences": "torch_sequences:SequenceCase",
    "open": "open_programs:OpenCase",
    "state": "state_programs:StateCase",
    "half": "half_programs:HalfCase",
    "masks": "mask_programs:MaskCase",
}
KINDS = (*_PROGRAMS, "operators", "contrib", "malformed")
SHRINK_SECONDS = 60


def case_of(kind: str, seed: int) -> Any:
    """Each kind imports only its own framework."""
    if kind in _PROGRAMS:
        return pkgutil.resolve_name(f"devtools.fuzz.{_PROGRAMS[kind]}").drawn(seed)
    from devtools.fuzz.contrib_nodes import CONTRIB_NODES
    from devtools.fuzz.node_trial import MalformedCase, NodeCase
    from devtools.fuzz.nodes import NODES

    names = list({"operators": NODES, "contrib": CONTRIB_NODES}.get(kind, NODES | CONTRIB_NODES))
    name = random.Random(seed).choice(names) if kind == "malformed" else names[seed % len(names)]
    return (MalformedCase if kind == "malformed" else NodeCase)(name, seed // len(names))


def attempt(case: Any) -> str | Failure:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return case.attempt()  # type: ignore[no-any-return]


def seeds(kinds: Sequence[str], seed: int, minutes: float) -> Iterator[tuple[str, int]]:
    deadline = time.monotonic() + 60 * minutes
    for number, kind in itertools.product(range(seed << 20, seed + 1 << 20), kinds):
        if time.monotonic() > deadline:
            return
        yield kind, number


def fuzz(cases: Iterable[tuple[str, int]], worker: Worker) -> tuple[Counter[tuple[str, str]], bool]:
    """How often each kind had each verdict, and whether any failed. Failures are printed, shrunk."""
    tally: Counter[tuple[str, str]] = Counter()
    failed = False
    for kind, seed in cases:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case = case_of(kind, seed)
        if isinstance(verdict := worker.attempt(case), Failure):
            failed, (case, verdict) = True, _shrunk(case, verdict, worker)
            print(
                f"{verdict.kind}; replay: scripts/fuzz.py --replay {kind}:{seed}\n{case}\n{verdict.detail}\n",
                flush=True,
            )
        tally[kind, verdict.kind if isinstance(verdict, Failure) else verdict.partition(":")[0]] += 1
    return tally, failed


def _shrunk(case: Any, failure: Failure, worker: Worker) -> tuple[Any, Failure]:
    deadline = time.monotonic() + SHRINK_SECONDS
    for smaller in itertools.takewhile(lambda _: time.monotonic() < deadline, case.smaller()):
        found = worker.attempt(smaller)
        if isinstance(found, Failure) and found.kind == failure.kind:
            return _shrunk(smaller, found, worker)
    return case, failure
