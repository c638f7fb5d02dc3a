"""Random sequences of calls under `torch.compile` that share one cache, also across processes."""

from __future__ import annotations

import logging
import pickle
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from devtools.fuzz.findings import RIGHT, WRONG, Failure

# `x` may be updated, `y` may share its memory, `w` may be trained, and `s` is a float.
_LINES = (
    "r = r + x * y",
    "r = (r * s).clamp(max=s)",
    "r = r * w.sin() + s",
    "r = r.flip(0) + y.tanh() / s",
    "r = torch.nn.functional.leaky_relu(r - w, s)",
    "r = r + x.view(torch.int32).remainder(5)",
    "r = r + (x * 1e30) * 1e-39 * 1e9",
    "r = r + x.sort(0).values",
    "x.mul_(2)",
    "x.add_(y.flip(0), alpha=s)",
    "x[1:] = y[:-1] * s",
    "x[2] = s",
    "x.copy_(y + x.roll(1, 0))",
    "y.index_copy_(0, torch.tensor([3, 0]), x[:2] + 1)",
)


@dataclass(frozen=True)
class Call:
    rows: int
    shift: int | None
    """The rows from the start of `x` to that of `y`, if they lie in one buffer."""
    s: float
    backward_passes: int


@dataclass(frozen=True)
class Run:
    """What one process does. Most are only imitated, by resetting Dynamo."""

    calls: tuple[Call, ...]
    flushes_subnormals: bool
    is_new_process: bool


@dataclass(frozen=True)
class SequenceCase:
    lines: tuple[str, ...]
    runs: tuple[Run, ...]

    @staticmethod
    def drawn(seed: int) -> SequenceCase:
        draw = random.Random(seed)

        def call() -> Call:
            shift = draw.choice([None, None, None, 0, 1, -2, 9])
            return Call(
                draw.choice([6, 6, 6, 9]), shift, draw.choice([0.1, 0.7, 0.3, 2.0]), draw.choice([0, 0, 1, 2])
            )

        runs = (
            Run(tuple(call() for _ in range(4)), draw.random() < 0.3, draw.random() < 0.1) for _ in range(3)
        )
        return SequenceCase(tuple(draw.choices(_LINES, k=draw.randint(1, 4))), tuple(runs))

    def smaller(self) -> Sequence[SequenceCase]:
        def without_one(items: tuple[Any, ...]) -> list[tuple[Any, ...]]:
            return [items[:n] + items[n + 1 :] for n in range(len(items)) if len(items) > 1]

        fewer_runs = [replace(self, runs=each) for each in without_one(self.runs)]
        return fewer_runs + [replace(self, lines=each) for each in without_one(self.lines)]

    def attempt(self) -> str | Failure:
        with tempfile.TemporaryDirectory() as cache:
            for number, run in enumerate(self.runs):
                job = self.lines, run, cache
                if failure := _in_new_process(job) if run.is_new_process else _failure_of(*job):
                    return replace(failure, detail=f"run {number}: {failure.detail}")
        return RIGHT


def _in_new_process(job: tuple[Any, ...]) -> Failure | None:
    code = (
        f"import pickle, sys; from {__name__} import _failure_of as run; "
        "pickle.dump(run(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps(job), cwd=Path(__file__).parents[2]
    )
    return pickle.loads(said)  # type: ignore[no-any-return]


def _failure_of(lines: Sequence[str], run: Run, cache: str) -> Failure | None:
    names: dict[str, Any] = {"torch": torch}
    exec("\n    ".join(["def f(x, y, w, s):", "r = w * 1", *lines, "return r"]), names)
    logging.getLogger("apollo_tvm").disabled = True
    torch.compiler.reset()
    compiled = torch.compile(names["f"], backend="apollo", options={"cache": cache})
    torch.set_flush_denormal(run.flushes_subnormals)
    try:
        for call in run.calls:
            try:
                wanted = _observed(names["f"], call)
            except RuntimeError:  # eager mode refuses some overlaps
                continue
            try:
                got = _observed(compiled, call)
                # Only the calling thread flushes, so such a result depends on which thread computes it.
                if not (run.flushes_subnormals and any("1e-39" in each for each in lines)):
                    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
            except AssertionError as error:
                return Failure(WRONG, f"{call}: {error}")
            except Exception as error:  # any other is a finding too
                return Failure.of(error)
    finally:
        torch.set_flush_denormal(False)
        logging.getLogger("apollo_tvm").disabled = False
    return None


def _observed(function: Callable[..., Any], call: Call) -> list[Any]:
    noise = torch.Generator().manual_seed(0)
    first, second, w = (torch.randn(rows, 8, generator=noise) for rows in (24, call.rows, call.rows))
    x, y = first[2:][: call.rows], second if call.shift is None else first[2 + call.shift :][: call.rows]
    result = function(x, y, w.requires_grad_(call.backward_passes > 0), call.s)
    for left in reversed(range(call.backward_passes)):
        result.sum().backward(retain_graph=left > 0)
    return [result.detach(), first, second, w.grad]
