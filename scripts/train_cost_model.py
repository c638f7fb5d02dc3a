"""Rebuild the shipped cost model from tuning_logs/. The same logs give the same file."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.cost.records import read_logs
from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.targets.cpu.cost.learned import SHIPPED
from apollo_tvm.targets.cpu.cost.training import fit, samples_by_kernel
from devtools.cost_evaluation import held_out_scores


def main(
    logs: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. Default: tuning_logs/.")
    ] = None,
    output: Annotated[Path, typer.Option(help="Default: the package's own model.")] = SHIPPED,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="Score it on held-out models instead.")
    ] = False,
) -> None:
    """Fit xgboost's correction of the roofline to the measurements in some tuning logs."""
    records = read_logs(logs or Path(__file__).parents[1] / "tuning_logs")
    kernels = samples_by_kernel(records)
    correction = fit(kernels.values())
    if correction is None:
        raise InputError("these logs hold no measurement of a CPU kernel")
    typer.echo(f"{sum(map(len, kernels.values()))} candidates of {len(kernels)} kernels")
    if not evaluate:
        with replacing(output) as file:
            file.write(correction.booster.save_raw("json"))
        typer.echo(f"wrote {output}")
        return
    for name, score in held_out_scores(records).items():
        typer.echo(
            f"{name}: first choice {score.choice_loss:.1%} behind the best "
            f"({len(score.choice_losses)} kernels); stitching right in {score.stitching_right:.0%}, "
            f"{score.stitching_loss:.1%} behind ({len(score.stitching_losses)} decisions)"
        )


if __name__ == "__main__":
    try:
        typer.run(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
