"""Rebuild the shipped cost model from tuning_logs/. The same logs give the same file."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.cost.records import Record, append, read_logs
from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.targets.cpu.cost.training import fit, samples_by_kernel
from apollo_tvm.targets.cpu.cost.trees import SHIPPED, shipped_correction
from devtools.cost_data import refreshed
from devtools.cost_evaluation import held_out_scores

LOGS = Path(__file__).parents[1] / "tuning_logs"


def main(
    logs: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. Default: all of tuning_logs/.")
    ] = None,
    output: Annotated[Path, typer.Option(help="Default: the package's own model.")] = SHIPPED,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="Score it on each hardware, left out, instead.")
    ] = False,
    on: Annotated[list[Path] | None, typer.Option(help="Score it only on these logs. Repeatable.")] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="First rewrite the logs' features, for a changed roofline.")
    ] = False,
    refine: Annotated[
        bool,
        typer.Option("--refine", help="Add trees to the shipped model: best for a few logs of your own."),
    ] = False,
) -> None:
    """Fit xgboost's correction of the roofline to the measurements in some tuning logs."""
    paths = logs or sorted(LOGS.rglob("*.jsonl"))
    for path in paths if refresh else ():
        for log in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            _rewrite(log, refreshed(read_logs(log)))
    kernels = samples_by_kernel(records := read_logs(paths))
    start = shipped_correction() if refine else None
    correction = fit(kernels.values(), start)
    if correction is None or correction is start:
        raise InputError("these logs hold no measurement of a CPU kernel by this release")
    typer.echo(f"{sum(map(len, kernels.values()))} candidates of {len(kernels)} kernels")
    if not (evaluate or on):
        with replacing(output) as file:
            file.write(correction.content)
        typer.echo(f"wrote {output}")
        return
    if not (scores := held_out_scores(records, read_logs(on) if on else records)):
        raise InputError("scoring needs logs of two kinds of hardware, or of two numbers of threads")
    for hardware, models in scores.items():
        typer.echo(hardware)
        for name, score in models.items():
            typer.echo(
                f"  {name}: first choice {score.choice_loss:.1%} behind the best "
                f"({len(score.choice_losses)} kernels); stitching right in {score.stitching_right:.0%}, "
                f"{score.stitching_loss:.1%} behind ({len(score.stitching_losses)} decisions)"
            )


def _rewrite(log: Path, records: list[Record]) -> None:
    with tempfile.TemporaryDirectory() as folder, replacing(log) as file:
        append(draft := Path(folder, "log"), records)
        file.write(draft.read_bytes())


if __name__ == "__main__":
    try:
        typer.run(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
