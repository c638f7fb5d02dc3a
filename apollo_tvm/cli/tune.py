"""`apollo-tvm tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from apollo_tvm.cli import options
from apollo_tvm.cli.models import source_to_compile
from apollo_tvm.cli.modules import examples_for, load_module, names_module
from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import check_destination
from apollo_tvm.targets import spec_of_flags, target_of
from apollo_tvm.tuning import run


def tune(
    model: options.ModelOrModuleArgument,
    log: Annotated[Path, typer.Option(help="The tuning log to add to.", show_default=False)],
    budget: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For the whole command.")] = 300,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    cpu: options.CpuOption = None,
    tf32: options.Tf32Option = False,
    threads: options.ThreadsOption = None,
    rpc: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Measure through this RPC tracker.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="Of the tracker's servers to use.")] = None,
    time_limit: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="For one candidate.")] = 20,
    cost_model: options.CostModelOption = None,
    weights: options.WeightsOption = None,
    skip_padding: options.SkipPaddingOption = None,
    state: options.StateOption = None,
    half_state: options.HalfStateOption = False,
) -> None:
    """Measure other tiles and parameters for the slowest kernels, and log the winners."""
    check_destination(log, options.files_read([model], inputs, cost_model))
    tracker, spec = _tracker(rpc, key), spec_of_flags(target.value, arch, cpu)
    if tracker is None:
        target_of(spec).require_here()  # before a large file is read
    source: Any
    arrays: Any
    if names_module(model):
        arrays = examples_for(source := load_module(model), inputs)
    else:
        source, _, arrays = source_to_compile(model, inputs, shape)
    screen = options.console(stderr=True)
    with screen.status("planning") as status:
        try:
            report = run.tune(
                source,
                arrays,
                spec,
                layers,
                log=log,
                budget=budget,
                shapes=options.parse_shapes(shape),
                threads=threads,
                tf32=tf32,
                cost_model=cost_model,
                weights=weights and weights.value,
                skip_padding=skip_padding,
                state=options.parse_state(state),
                state_dtype="float16" if half_state else None,
                time_limit=time_limit,
                rpc=tracker,
                progress=lambda line: status.update(Text(line)) if screen.is_terminal else screen.print(line),
            )
        except KeyboardInterrupt:
            screen.print(
                f"interrupted; every measurement is in {log}, and the same command goes on from there"
            )
            raise typer.Exit(130) from None
    typer.echo(f"{report}\nuse it with --tuning-log {log}, or compile(..., tuning_log=...)")


def _tracker(address: str | None, key: str | None) -> tuple[str, int, str] | None:
    if address is None and key is None:
        return None
    if address is None or key is None:
        raise InputError("give --rpc and --key together")
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"cannot read --rpc {address!r}: write it as HOST:PORT")
    return host.strip("[]"), int(port), key
