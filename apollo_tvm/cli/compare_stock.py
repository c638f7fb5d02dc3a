"""Compare a model with stock TVM, each untuned and tuned."""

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
from apollo_tvm.bench.stock import stock_pipeline
from apollo_tvm.bench.tables import beside_stock
from apollo_tvm.cli import options
from apollo_tvm.cli.bench import measure_model
from apollo_tvm.cli.models import built_in, open_model
from apollo_tvm.cli.modules import examples_for, load_module, names_module
from apollo_tvm.cli.tune import tune
from apollo_tvm.compiler.entries import compile, pipeline
from apollo_tvm.compiler.subjects import Functions
from apollo_tvm.cost.timer import side_by_side
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.runtime.arrays import from_tvm
from apollo_tvm.runtime.atomic import check_destination, output_file
from apollo_tvm.runtime.threads import use_all_cores
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.tuning import run

SECONDS = 5
ROUNDS, TURN = 3, 0.3  # of the peers, each in a process of its own
Times = Mapping[str, Mapping[str, float]]


def compare(
    models: Annotated[list[str], typer.Argument(help=options.MODULE_HELP, show_default=False)],
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    trials: Annotated[int, typer.Option(min=0, help="Also tune stock TVM with MetaSchedule.")] = 0,
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Also tune ours.")] = 0,
    tuning_log: Annotated[Path | None, typer.Option(help="To apply, and with --budget to add to.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also plot to this .png, .svg or .pdf file.")] = None,
) -> None:
    """Check and time models beside stock TVM."""
    check_destination(plot, options.files_read(models, inputs, tuning_log))
    check_destination(tuning_log if budget else None, options.files_read(models, inputs))
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot plot to {plot}: name a .png, .svg or .pdf file")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise InputError("plotting needs matplotlib: pip install 'apollo-tvm[plot]'")
    times, beside_peers = dict[str, dict[str, float]](), []
    peers = [OURS, *(peer.name for peer in PEERS if peer.installed and peer.runs(None))]
    with tempfile.TemporaryDirectory() as folder:
        log = tuning_log or (Path(folder, "log.jsonl") if budget else None)
        for model in models:
            if names_module(model):
                times |= _module_times(model, inputs, shape, trials, budget, log)
                continue
            if budget and log:
                tune(model, log, budget, inputs, shape)
            times[model] = times_beside_stock(model, inputs, shape, trials, log)
            with Workers() as workers:
                beside_peers += (
                    [measure_model(workers, model, inputs, shape, peers, ROUNDS, TURN)] if peers[1:] else []
                )
    options.console().print(_table(times))
    typer.echo(note := beside_stock(beside_peers))
    if plot:
        _plot(times, note, plot)
        typer.echo(f"wrote {plot}")


def _module_times(
    word: str, inputs: Path | None, shape: Sequence[str] | None, trials: int, budget: float, log: Path | None
) -> dict[str, dict[str, float]]:
    """A row for each function. All run on TVM's virtual machine, and stock TVM is the reference."""
    module, target, shapes = load_module(word), CpuTarget.spec_of(), options.parse_shapes(shape)
    examples = examples_for(module, inputs)
    subject = Functions(module, examples, shapes)
    if budget and log:
        typer.echo(run.tune(module, examples, log=log, budget=budget, shapes=shapes))
    built = {"stock TVM": _built_by_stock(module, 0)}
    if trials:
        built[f"stock TVM, {trials} trials"] = _built_by_stock(module, trials)
    for name, applied in _ours(log):
        built[name] = tvm.compile(module, target, relax_pipeline=pipeline(tuning_log=applied))
    use_all_cores()
    calls = {
        name: subject.calls_on(relax.VirtualMachine(each, tvm.cpu()), tvm.cpu())
        for name, each in built.items()
    }
    if not calls["stock TVM"]:
        raise InputError("; ".join(subject.not_run.values()))
    for why in subject.not_run.values():
        typer.echo(f"left out: {why}")
    rows = {}
    for function, stock in calls["stock TVM"].items():
        row = {name: each[function] for name, each in calls.items()}
        expected, label = _tensors(stock()), f"{function} of {word}"
        rows[label] = _checked_times(label, row, _tensors, expected)
    return rows


def _tensors(result: Any) -> list[np.ndarray]:
    if isinstance(result, Sequence) and not isinstance(result, str | tvm.runtime.ShapeTuple):
        return [array for each in result for array in _tensors(each)]
    return [result.numpy()] if isinstance(result, tvm.runtime.Tensor) else []


def _ours(log: Path | None) -> list[tuple[str, Path | None]]:
    return [("apollo-tvm", None), ("apollo-tvm, tuned", log)][: 2 if log else 1]


def _checked_times(
    label: str,
    calls: Mapping[str, Callable[[], Any]],
    arrays: Callable[[Any], Any],
    expected: Sequence[np.ndarray],
) -> dict[str, float]:
    for name, call in calls.items():
        check_outputs(arrays(call()), expected, outcome := Measurement())
        if outcome.failure:
            raise ModelError(f"{name} on {label}: {outcome.failure}")
    return dict(zip(calls, side_by_side(list(calls.values()), SECONDS), strict=True))


def times_beside_stock(
    model: str, inputs: Path | None, shapes: Sequence[str] | None, trials: int, log: Path | None
) -> dict[str, float]:
    proto, signature, given = open_model(model, inputs, shapes)
    arrays = signature.made_up() if given is None else given
    calls = {"stock TVM": _stock(proto, arrays, 0)}
    if trials:
        calls[f"stock TVM, {trials} trials"] = _stock(proto, arrays, trials)
    for name, applied in _ours(log):
        ours = compile(proto, arrays, tuning_log=applied)
        calls[name] = lambda ours=ours: ours(**arrays)  # type: ignore[misc]
    expected = reference_outputs(Job(Path(model), arrays, built_in(model)))
    return _checked_times(model, calls, lambda each: each if isinstance(each, tuple) else [each], expected)


def _stock(proto: onnx.ModelProto, arrays: options.Arrays, trials: int) -> Callable[[], Any]:
    """Its inputs are copied into TVM's aligned tensors beforehand, and not in the timed call."""
    built = _built_by_stock(from_onnx(proto, {name: list(x.shape) for name, x in arrays.items()}), trials)
    use_all_cores()
    main, tensors = (
        relax.VirtualMachine(built, tvm.cpu())["main"],
        list(map(tvm.runtime.tensor, arrays.values())),
    )
    return lambda: from_tvm(main(*tensors), as_torch=False)


def _built_by_stock(module: tvm.IRModule, trials: int) -> Any:
    if trials:
        from apollo_tvm.bench.meta_schedule import tuned_by_meta_schedule  # slow to import

        return tuned_by_meta_schedule(module, trials)
    target = CpuTarget.spec_of()
    return tvm.compile(module, target, relax_pipeline=stock_pipeline(target))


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
        axes.set_title(model, loc="left", parse_math=False)
        axes.set(xticks=[], xlim=(0, milliseconds.max() * 1.15))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Time for one call; shorter is better. {note}", fontsize="small", wrap=True)
    with output_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
