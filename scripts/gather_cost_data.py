"""Measure kernels on this machine, for scripts/train_cost_model.py. Nothing else should run meanwhile."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.cli import options
from apollo_tvm.cost.records import append, prepare_for_appending, read_logs
from apollo_tvm.options import Options
from apollo_tvm.targets import spec_of_flags, target_of
from devtools.cost_data import CORPUS, measure


def main(
    log: Annotated[Path, typer.Argument(help="The log to add to.")],
    models: Annotated[
        list[str] | None,
        typer.Argument(help="Published models, or networks of the zoo. Default: seeded graphs."),
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the first graph.")] = 0,
    minutes: Annotated[float, typer.Option(help="No graph is begun after this.")] = 5,
    cpu: options.CpuOption = None,
    threads: options.ThreadsOption = None,
) -> None:
    """Time tiles, parameters and stitching decisions. --cpu and --threads widen one machine's data."""
    deadline = time.monotonic() + 60 * minutes
    target = target_of(spec_of_flags("cpu", None, cpu), Options(threads=threads))
    target.require_here()
    prepare_for_appending(log)
    earlier = [record for record in read_logs(log) if record.hardware == target.key]
    target = target.with_rates(earlier[-1].rates if earlier else target.measured_rates())
    seen = {record.kernel for record in earlier}
    for source in models or (f"{CORPUS}{n}" for n in itertools.count(seed)):
        if time.monotonic() > deadline:
            break
        append(log, records := list(measure(source, target, seen)))
        typer.echo(f"{source}: {len(records)} candidates")


if __name__ == "__main__":
    typer.run(main)
