"""`apollo_tvm.tune`: search each kernel, and keep the winners if the whole model gains."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from apollo_tvm.compiler.entries import checked_options
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.compiler.subjects import open_subject
from apollo_tvm.cost.timer import side_by_side
from apollo_tvm.explaining.text import summary
from apollo_tvm.frontend.sources import Examples, Shapes, Source
from apollo_tvm.plan.choices import Site
from apollo_tvm.runtime.atomic import check_destination
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.targets import target_of
from apollo_tvm.tuning.timing import Place, Tracker
from apollo_tvm.tuning.tuner import Outcome, Tuner
from apollo_tvm.tuning.workers import Worker, server_count

CHECK_SECONDS = 4  # for timing the whole model, tuned and not


@dataclass(frozen=True, repr=False)
class TuningReport:
    """`str` of it lists each kernel's time before and after."""

    speedup: float | None
    """Of the whole model with the winners. None if there are none, or if it could not be run here."""
    _text: str

    def __repr__(self) -> str:
        return self._text


def tune(
    source: Source,
    example_inputs: Examples = None,
    target: str | tvm.target.Target = "cpu",
    layers: int = 3,
    *,
    log: str | os.PathLike[str],
    budget: float = 300,
    shapes: Shapes = None,
    time_limit: float = 20,
    rpc: tuple[str, int, str] | None = None,
    progress: Callable[[str], object] | None = None,
    **named: Any,
) -> TuningReport:
    """Measure other tiles and parameters for `budget` seconds, and add the winners to the file `log`.

    It takes what `compile` takes, and a module with functions of any name. `time_limit` is for one
    candidate. `rpc` is a tracker's host, port and key. `progress` gets a line for each step.
    """
    start, path = time.monotonic(), Path(log)
    if not (budget >= 0 and time_limit > 0):
        raise ValueError(f"budget and time_limit are seconds; got {budget!r} and {time_limit!r}")
    check_destination(path)
    tracker, earlier = rpc and Tracker(*rpc), path if path.exists() else None
    options = checked_options("tune", layers, named, tuning_log="it goes on from `log`")
    options = replace(options, tuning_log=earlier, measure=options.measure and not tracker)
    _ = options.tuning  # so that a damaged log is reported before the long work
    chosen = target_of(target, options)
    if not tracker:
        chosen.require_here()
    place = Place(thread_count(options.threads), chosen.name, chosen.is_synchronous, tracker)
    workers = [Worker(place, time_limit) for _ in range(server_count(tracker) if tracker else 1)]

    def report(step: str) -> None:
        if progress:
            progress(f"{time.monotonic() - start:4.0f} of {budget:g} s  {step}")

    subject, sites = open_subject(source, example_inputs, shapes, options), list[Site]()
    fused = fuse(subject.module, chosen, options, Hooks(sites.append))
    for narrower in subject.variants:
        fuse(narrower.module, chosen, options, Hooks(sites.append))
    if earlier and not tracker:
        fused = fuse(subject.module, chosen, replace(options, tuning_log=None))
    plain = {} if tracker else subject.start(fused, chosen)
    del fused
    checking = time.monotonic() - start + CHECK_SECONDS if plain else 0
    tuner = Tuner(sites, Path(subject.name).stem, chosen, path)
    outcomes = tuner.run(workers, start + budget - checking, report)
    lines = [_table(outcomes), *(f"not tuned: {reason}" for reason in tuner.skipped)]
    lines += [f"not timed as a whole: {reason}" for reason in subject.not_run.values()]
    if not plain or all(each.verdict.seconds >= each.verdict.default_seconds for each in outcomes):
        return TuningReport(None, "\n".join(lines))

    # Kernels are measured alone, and may fare differently in the caches that their neighbours leave.
    report("timing the whole model")
    fused = fuse(subject.module, chosen, replace(options, tuning_log=path))
    times = side_by_side([*plain.values(), *subject.start(fused, chosen).values()], CHECK_SECONDS)
    before, after = sum(times[: len(plain)]), sum(times[len(plain) :])
    lines += [
        summary(Plan.of(fused)),
        f"the model took {before * 1e3:.4g} ms, and takes {after * 1e3:.4g} ms tuned ({before / after:.2f}×)",
    ]
    if after > before:
        tuner.revoke()
        lines.append("that is no gain, so the log now keeps the defaults")
    return TuningReport(before / after, "\n".join(lines))


def _table(outcomes: Sequence[Outcome]) -> str:
    table = Table("kernel", "uses", "candidates", "default µs", "tuned µs", "choice", box=box.SIMPLE_HEAD)
    for each in sorted(outcomes, key=lambda each: -each.uses * each.verdict.default_seconds):
        times = (f"{seconds * 1e6:,.1f}" for seconds in (each.verdict.default_seconds, each.verdict.seconds))
        table.add_row(Text(each.kernel), str(each.uses), str(each.tried), *times, each.verdict.choice)
    Console(file=(text := io.StringIO()), width=200, force_jupyter=False, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
