"""Hold the claims of the Apollo and MDH papers, which are for a V100, against this CPU."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from apollo_tvm.bench.engines import LIMIT, OURS
from apollo_tvm.bench.measure import Workers
from apollo_tvm.cli.bench import measure_model
from apollo_tvm.cli.compare_stock import times_beside_stock
from apollo_tvm.errors import MeasuringError
from apollo_tvm.runtime.atomic import check_destination, output_file
from training import WORKLOADS
from training.benchmark.measure import measure
from training.benchmark.results import EAGER, LAYERS, Job
from training.workload import Size

# Apollo's throughput over the same framework without fusion, at its two batch sizes.
APOLLO = {
    "bert": (3.52, 3.12),
    "transformer": (1.84, 1.59),
    "wide_and_deep": (2.23, 2.21),
    "yolo": (1.46, 1.10),
    "deepfm": (2.51, 2.67),
}
MDH = {"bias_add_grad": 2.9, "batch_matmul": 1.1, "mdh_mask": 3.7}  # over TVM


@dataclass(frozen=True)
class Claim:
    name: str
    paper: float
    gains: Mapping[str, float]
    """Ours, by column."""
    gain: float
    """The one that is held against the paper's."""
    bound: str

    @property
    def verdict(self) -> str:
        return "holds" if self.gain >= self.paper else f"does not hold: {self.bound}"


def training_claim(name: str, size: Size, rounds: int) -> Claim:
    job = Job(name, size, WORKLOADS[name].batch_sizes[size][0], "cpu", True, "measured")
    row = measure(job, list(LAYERS), rounds, 1.0, partial(print, f"{name}:", file=sys.stderr))
    if failures := [f"{engine}: {each.failure}" for engine, each in row.engines.items() if each.failure]:
        raise MeasuringError(f"{name}, {failures[0]}")
    eager, profile = row.engines[EAGER].seconds, row.engines["apollo-3"].profile
    assert eager and profile
    gains = {f"layers={n}": eager / (row.engines[engine].seconds or np.inf) for engine, n in LAYERS.items()}
    products = (profile.our_contractions + profile.torch_contractions) / eager
    others = (profile.our_others + profile.torch_others) / eager
    bound = f"products alone allow {1 / products:.1f}×; other kernels take {others:.0%} of eager's step"
    paper = statistics.geometric_mean(APOLLO[name])
    return Claim(WORKLOADS[name].title, paper, gains, gains["layers=3"], bound)


def kernel_claim(name: str, trials: int, rounds: int) -> Claim:
    *rivals, ours = times_beside_stock(name, None, None, trials, None).values()
    gains = {
        heading: each / ours for heading, each in zip(("stock TVM", "MetaSchedule"), rivals, strict=False)
    }
    with Workers() as workers:
        row = measure_model(workers, name, None, None, [OURS, LIMIT], rounds, 0.3)
    gain = min(gains.values())
    most = gain * max((row[OURS].seconds or 0) / (row[LIMIT].seconds or np.inf), 1)
    return Claim(name, MDH[name], gains, gain, f"its bytes or FMAs alone allow {most:.2f}×")


def table_of(title: str, claims: Sequence[Claim]) -> Table:
    table = Table("", *claims[0].gains, "paper", "", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for each in claims:
        table.add_row(each.name, *(f"{x:.2f}" for x in (*each.gains.values(), each.paper)), each.verdict)
    means = np.exp(np.log([[*each.gains.values(), each.paper] for each in claims]).mean(0))
    table.add_row("geometric mean", *(f"{x:.2f}" for x in means))
    return table


def plot_of(parts: Mapping[str, Sequence[Claim]]) -> Figure:
    figure = Figure(figsize=(8, 3.2 * len(parts)), layout="constrained")
    for axes, (title, claims) in zip(
        figure.subplots(len(parts), squeeze=False)[:, 0], parts.items(), strict=True
    ):
        bars = {heading: [each.gains[heading] for each in claims] for heading in claims[0].gains}
        bars["the paper, on a V100"] = [each.paper for each in claims]
        places, width = np.arange(len(claims)), 0.8 / len(bars)
        for n, (label, heights) in enumerate(bars.items()):
            colour = "#8a8f98" if n == len(bars) - 1 else ("#cfe2f3", "#9cc3e4", "#5899cb", "#1f6fb2")[n]
            axes.bar_label(
                axes.bar(places + n * width, heights, width, label=label, color=colour),
                fmt="%.1f",
                fontsize=7,
            )
        axes.set_xticks(places + 0.4 - width / 2, [each.name for each in claims])
        axes.set_title(title, loc="left")
        axes.axhline(1, color="black", linewidth=0.5)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Default: {', '.join([*APOLLO, *MDH])}.")] = None,
    plot: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")] = Path("papers.png"),
    trials: Annotated[int, typer.Option(min=0, help="Of MetaSchedule, for each workload.")] = 128,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    small: Annotated[bool, typer.Option("--small", help="Train small versions of the models.")] = False,
) -> None:
    """Print what each layer adds in training, and three kernels beside TVM's, with the papers' figures."""
    chosen = names or [*APOLLO, *MDH]
    size: Size = "small" if small else "cpu"
    if unknown := set(chosen) - {*APOLLO, *MDH}:
        raise typer.BadParameter(f"no paper has {min(unknown)!r}")
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"cannot plot to {plot}: name a .png, .svg or .pdf file")
    check_destination(plot, [])
    parts = {
        "Apollo: training speed over eager PyTorch": [
            training_claim(x, size, rounds) for x in chosen if x in APOLLO
        ],
        "MDH: speed over TVM": [kernel_claim(x, trials, rounds) for x in chosen if x in MDH],
    }
    parts = {title: claims for title, claims in parts.items() if claims}
    Console(width=130, markup=False, highlight=False).print(*map(table_of, parts, parts.values()))
    with output_file(plot) as file:
        plot_of(parts).savefig(file, format=plot.suffix[1:].lower(), dpi=110)
    typer.echo(f"wrote {plot}")


if __name__ == "__main__":
    typer.run(main)
