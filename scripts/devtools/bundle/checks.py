"""Small saved models with their expected results, which a bundle runs before it times anything."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import apollo_tvm
from devtools.bundle.manifest import one_line

Arrays = dict[str, np.ndarray]
FOLDER = "checks"


@dataclass(frozen=True)
class Call:
    inputs: Arrays
    expected: Sequence[np.ndarray]
    """In float64."""
    types: Sequence[str]
    atol: float


def check_results(returned: Any, call: Call) -> tuple[np.ndarray, ...]:
    results = returned if isinstance(returned, tuple) else (returned,)
    for got, want, dtype in zip(results, call.expected, call.types, strict=True):
        np.testing.assert_equal((got.dtype.name, got.shape), (dtype, want.shape))
        np.testing.assert_allclose(got, want, rtol=2e-3 if dtype == "float16" else 1e-4, atol=call.atol)
    return results


def write_check(folder: Path, name: str, model: Any, calls: Sequence[Call], has_state: bool = False) -> None:
    (folder := folder / FOLDER / name).mkdir(parents=True)
    model.save(folder / "model.apollo")
    for n, call in enumerate(calls):
        np.savez(folder / f"{n}.npz", *call.expected, allow_pickle=False, **call.inputs)
    facts = [[list(call.inputs), call.types, call.atol] for call in calls]
    (folder / "calls.json").write_text(json.dumps([has_state, facts]), encoding="utf-8")


def run_checks(folder: Path) -> dict[str, str | None]:
    """For each, why it failed, or None."""
    outcomes: dict[str, str | None] = {}
    for each in sorted((folder / FOLDER).glob("*")):
        try:
            outcomes[each.name] = _run(each)  # type: ignore[func-returns-value]
        except Exception as error:  # a failure is the result
            outcomes[each.name] = one_line(error)
    return outcomes


def _run(folder: Path) -> None:
    has_state, facts = json.loads((folder / "calls.json").read_text(encoding="utf-8"))
    model = apollo_tvm.load(folder / "model.apollo")
    run = model.new_state() if has_state else model
    for n, (names, types, atol) in enumerate(facts):
        with np.load(folder / f"{n}.npz") as kept:
            call = Call(
                {name: kept[name] for name in names},
                [kept[f"arr_{k}"] for k in range(len(types))],
                types,
                atol,
            )
        check_results(run(**call.inputs), call)
