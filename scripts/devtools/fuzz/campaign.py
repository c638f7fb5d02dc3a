"""Try random cases for a while, and save each failure in a folder of its own."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import printer

from devtools.fuzz.case import Case, random_case
from devtools.fuzz.findings import WRONG, Failure
from devtools.fuzz.shrink import shrink
from devtools.fuzz.worker import Worker

LONGEST_LINE = 1000
SHRINK_SECONDS = 30
SHRUNK_OF_A_KIND = 3
"""Further exceptions from one place are saved as they are. Wrong numbers are always shrunk."""


@dataclass
class Tally:
    graphs: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        graphs = ", ".join(f"{count} on {back_end}" for back_end, count in self.graphs.items())
        kinds = "".join(f"\n{count:6} {kind}" for kind, count in self.failures.most_common())
        return f"graphs: {graphs or 0}; failures: {self.failures.total()}{kinds}"


def random_cases(seed: int, back_ends: Sequence[str], minutes: float) -> Iterator[tuple[str, Case]]:
    """Each with its name. The back ends take turns."""
    deadline = time.monotonic() + 60 * minutes
    for number, back_end in enumerate(itertools.cycle(back_ends)):
        if time.monotonic() > deadline:
            return
        yield f"{back_end}-{seed}-{number}", random_case(seed << 32 | number, back_end)


def fuzz(cases: Iterable[tuple[str, Case]], worker: Worker, out: Path) -> Tally:
    tally = Tally()
    for name, case in cases:
        tally.graphs[case.setup.back_end] += 1
        if failure := worker.attempt(case):
            tally.failures[failure.kind] += 1
            if failure.kind == WRONG or tally.failures[failure.kind] <= SHRUNK_OF_A_KIND:
                case, failure = _shrunk(case, failure, worker)
            case.save(out / name)
            lines = [failure.kind, str(case.setup), _outline(case), failure.detail]
            (out / name / "failure.txt").write_text("\n".join(lines) + "\n")
            print(f"{_summary(case, failure)}\n  replay: scripts/fuzz.py --replay {out / name}", flush=True)
    return tally


def replay(folders: Iterable[Path], worker: Worker) -> Tally:
    tally = Tally()
    for folder in folders:
        case = Case.load(folder)
        tally.graphs[case.setup.back_end] += 1
        if failure := worker.attempt(case):
            tally.failures[failure.kind] += 1
        print(f"{folder}: {_summary(case, failure) if failure else 'passes'}", flush=True)
    return tally


def _shrunk(case: Case, failure: Failure, worker: Worker) -> tuple[Case, Failure]:
    def fails(smaller: Case) -> bool:
        nonlocal failure
        found = worker.attempt(smaller)
        if found is None or found.kind != failure.kind:
            return False
        failure = found
        return True

    case = shrink(case, fails, SHRINK_SECONDS)
    return case, failure


def _summary(case: Case, failure: Failure) -> str:
    operators = " ".join(node.op_type for node in case.model.graph.node)
    return f"{failure.kind} ({operators}): {failure.detail.strip().splitlines()[-1][:200]}"


def _outline(case: Case) -> str:
    """Long weights are cut short."""
    return "\n".join(line[:LONGEST_LINE] for line in printer.to_text(case.model.graph).splitlines())
