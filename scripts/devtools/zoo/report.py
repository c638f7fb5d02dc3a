"""Print the zoo's outcomes."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

from apollo_tvm.bench.engines import OURS
from devtools.zoo.routes import NOT_EXPORTED, RIGHT
from devtools.zoo.speed import ENGINES, Outcome


def faults(outcome: Outcome) -> dict[str, str]:
    """Ours alone."""
    ours = {
        name: each.failure for name, each in outcome.times.items() if name in ENGINES[:2] and each.failure
    }
    return {route: text for route, text in outcome.routes.items() if text not in (RIGHT, NOT_EXPORTED)} | ours


def lines_of(name: str, outcome: Outcome) -> Iterator[str]:
    """The network's row, and below it what is wrong or slow."""
    times = (outcome.times[engine].seconds for engine in ENGINES if outcome.times)
    cells = [f"{each * 1e3:9.2f}" if each else "   failed" for each in times]
    if outcome.times:
        cells += (f"{each:7.2f}" if each else " " * 7 for each in (outcome.speedup, outcome.open_over_fixed))
        cells.append(f"{outcome.times[OURS].compile_seconds:7.1f}")
    right = " ".join(route for route, text in outcome.routes.items() if text == RIGHT)
    yield f"{name:17}{''.join(cells)}  {right}".rstrip()
    peers = {engine: each.failure for engine, each in outcome.times.items() if each.failure}
    failures = peers | {route: text for route, text in outcome.routes.items() if text != RIGHT}
    yield from (f"    {what}: {why}" for what, why in failures.items())
    yield from (f"    slow: {each}" for each in outcome.slow_kernels)


def heading(is_timed: bool) -> str:
    columns = "  open ms fixed ms   ORT ms    OV ms  peer/  open/  comp." * is_timed
    return f"{'network':17}{columns}  right on" + f"\n{'':53}   ours  fixed      s" * is_timed


def summary(title: str, outcomes: Mapping[str, Outcome]) -> str:
    counts = Counter(
        text if text in (RIGHT, NOT_EXPORTED) else ""
        for each in outcomes.values()
        for text in each.routes.values()
    )
    parts = [f"{title}, {len(outcomes)} networks: {counts[RIGHT]} routes are right and {counts['']} fail"]
    if speedups := {name: ratio for name, each in outcomes.items() if (ratio := each.speedup)}:
        lowest, mean = min(speedups, key=speedups.__getitem__), statistics.geometric_mean(speedups.values())
        behind = sum(ratio < 1 for ratio in speedups.values())
        parts.append(
            f"{len(speedups)} run {mean:.2f}× as fast as the faster peer, "
            f"{behind} under 1, the lowest {lowest} at {speedups[lowest]:.2f}"
        )
    if costs := [ratio for each in outcomes.values() if (ratio := each.open_over_fixed)]:
        parts.append(
            f"open sizes take {statistics.geometric_mean(costs):.2f}× the time of fixed ones, "
            f"at most {max(costs):.2f}×"
        )
    return "; ".join(parts)
