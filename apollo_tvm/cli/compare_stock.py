"""Compare a model with stock TVM, each untuned and tuned, and plot the times."""

from __future__ import annotations

import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import tvm
import typer
from rich import box
from rich.table import Table
from rich.text import Text
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from apollo_tvm.bench.engines import OURS, PEERS, Job, reference_outputs
from apollo_tvm.bench.measure import Measurement, Workers, check_outputs
from apollo_tvm.bench.tables import beside_stock
from apollo_tvm.cli import options
from apollo_tvm.cli.bench import measure_model
from apollo_tvm.cli.models import built_in, open_model
from apollo_tvm.cli.tune import tune
from apollo_tvm.compiler.entries import compile
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.runtime.arrays import from_tvm
from apollo_tvm.runtime.threads import use_all_cores
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.tuning.side_by_side import side_by_side

SECONDS = 5
ROUNDS, TURN = 3, 0.3  # of the peers, each in a process of its own
Times = Mapping[str, Mapping[str, float]]


def compare(
    models: Annotated[list[str], typer.Argument(help=options.MODEL_HELP, show_default=False)],
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    trials: Annotated[int, typer.Option(min=0, help="Also tune stock TVM with MetaSchedule.")] = 0,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Also tune ours.")] = 0,
    tuning_log: Annotated[Path | None, typer.Option(help="To apply, and with --budget to add to.")] = None,
    plot: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.")] = Path("compare_stock.png"),
) -> None:
    """Check and time models beside stock TVM, and plot the result."""
    options.check_destination(plot)
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot plot to {plot}: name a .png, .svg or .pdf file")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("plotting needs matplotlib: pip install 'apollo-tvm[plot]'")
    times, beside_peers = {}, []
    peers = [OURS, *(peer.name for peer in PEERS if peer.installed and peer.runs(None))]
    with tempfile.TemporaryDirectory() as folder:
        log = tuning_log or (Path(folder, "log.jsonl") if budget else None)
        for model in models:
            if budget and log:
                tune(model, log, budget, inputs, shape)
            times[model] = _times(model, inputs, shape, trials, log)
            with Workers() as workers:
                beside_peers += (
                    [measure_model(workers, model, inputs, shape, peers, ROUNDS, TURN)] if peers[1:] else []
                )
    options.console().print(_table(times))
    typer.echo(note := beside_stock(beside_peers))
    _plot(times, note, plot)
    typer.echo(f"wrote {plot}")


def _times(
    model: str, inputs: Path | None, shapes: Sequence[str] | None, trials: int, log: Path | None
) -> dict[str, float]:
    proto, signature, given = open_model(model, inputs, shapes)
    arrays = options.made_up_inputs(signature) if given is None else given
    calls = {"stock TVM": _stock(proto, arrays, 0)}
    if trials:
        calls[f"stock TVM, {trials} trials"] = _stock(proto, arrays, trials)
    for name, applied in [("apollo-tvm", None), ("apollo-tvm, tuned", log)][: 2 if log else 1]:
        ours = compile(proto, arrays, tuning_log=applied)
        calls[name] = lambda ours=ours: ours(**arrays)  # type: ignore[misc]
    expected = reference_outputs(Job(Path(model), arrays, built_in(model)))
    for name, call in calls.items():
        results, outcome = call(), Measurement()
        check_outputs(results if isinstance(results, tuple) else [results], expected, outcome)
        if outcome.failure:
            raise ModelError(f"{name} on {model}: {outcome.failure}")
    return dict(zip(calls, side_by_side(list(calls.values()), SECONDS), strict=True))


def _stock(proto: onnx.ModelProto, arrays: options.Arrays, trials: int) -> Callable[[], Any]:
    """Its inputs are copied into TVM's aligned tensors beforehand, and not in the timed call."""
    module, target = (
        from_onnx(proto, {name: list(x.shape) for name, x in arrays.items()}),
        CpuTarget.spec_of(),
    )
    if trials:
        from apollo_tvm.bench.meta_schedule import tuned_by_meta_schedule  # slow to import

        built = tuned_by_meta_schedule(module, trials)
    else:
        built = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    use_all_cores()
    main, tensors = (
        relax.VirtualMachine(built, tvm.cpu())["main"],
        list(map(tvm.runtime.tensor, arrays.values())),
    )
    return lambda: from_tvm(main(*tensors), as_torch=False)


def _table(times: Times) -> Table:
    engines = list(next(iter(times.values())))
    stock, ours = [name for name in engines if "stock" in name][-1], engines[-1]
    table = Table("ms", *engines, "last stock / last ours", box=box.SIMPLE_HEAD)
    for model, row in times.items():
        table.add_row(Text(model), *(f"{s * 1e3:.4g}" for s in row.values()), f"{row[stock] / row[ours]:.2f}")
    mean = statistics.geometric_mean(row[stock] / row[ours] for row in times.values())
    table.add_row("geometric mean", *[""] * len(engines), f"{mean:.2f}")
    return table


def _plot(times: Times, note: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.8 + 1.45 * len(times)), layout="constrained")
    for axes, (model, row) in zip(
        figure.subplots(len(times), squeeze=False)[:, 0], times.items(), strict=True
    ):
        milliseconds = np.array(list(row.values())) * 1e3
        colours = ["#8a8f98" if "stock" in name else "#1f6fb2" for name in row]
        axes.bar_label(axes.barh(list(row), milliseconds, color=colours), fmt="%.3g ms", padding=3)
        axes.set_title(Path(model).name, loc="left", parse_math=False)
        axes.set(xticks=[], xlim=(0, milliseconds.max() * 1.15))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Time for one call; shorter is better. {note}", fontsize="small", wrap=True)
    figure.savefig(path, dpi=110)
