"""Time ordinary graphs beside ONNX Runtime, to find where speed falls off."""

from __future__ import annotations

import re
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import onnx
import typer

from apollo_tvm.bench.engines import OURS, Job, reference_outputs
from apollo_tvm.bench.measure import Workers
from devtools.sweep import ROWS

PEER = "onnxruntime"
CLIFF = 0.9


def main(
    only: Annotated[str, typer.Argument(help="A regular expression for the names of the rows.")] = "",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="The length of a turn.")] = 0.02,
) -> None:
    """Print each row's microseconds, ours and ONNX Runtime's, and its time over ours."""
    ratios, failed = {}, False
    with tempfile.TemporaryDirectory() as folder, Workers() as workers:
        for row in (row for row in ROWS if re.search(only, row.name)):
            model, inputs = row.made()
            onnx.save(model, path := Path(folder, "row.onnx"))
            job = Job(path, inputs)
            ours, peer = workers.measure(
                job, [OURS, PEER], reference_outputs(job), rounds, seconds, lambda _: None
            ).values()
            if ours.seconds and peer.seconds:
                ratios[row.name] = peer.seconds / ours.seconds
                times = f"{ours.seconds * 1e6:10.1f}{peer.seconds * 1e6:10.1f}"
                typer.echo(f"{row.name:28}{times}{ratios[row.name]:7.2f}")
            else:
                failed = True
                typer.echo(f"{row.name:28}{ours.failure or peer.failure}")
    if ratios:
        slow = ", ".join(name for name in sorted(ratios, key=ratios.__getitem__) if ratios[name] < CLIFF)
        typer.echo(f"geometric mean {statistics.geometric_mean(ratios.values()):.2f} over {len(ratios)} rows")
        typer.echo(f"under {CLIFF}: {slow or 'none'}")
    raise typer.Exit(failed)


if __name__ == "__main__":
    typer.run(main)
