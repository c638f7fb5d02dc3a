"""`apollo-tvm compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.cli import options
from apollo_tvm.cli.models import source_to_compile
from apollo_tvm.compiler import entries
from apollo_tvm.errors import InputError
from apollo_tvm.explaining.text import summary
from apollo_tvm.export.folder import files_of_export
from apollo_tvm.progress import progress_bar
from apollo_tvm.runtime.atomic import check_destination
from apollo_tvm.runtime.toolchain import require_system
from apollo_tvm.targets import spec_of_flags, target_of


def compile(
    model: options.ModelArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")] = None,
    inputs: Annotated[Path | None, typer.Option(help="An .npz file whose arrays fix the shapes.")] = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="x86-64-v3,x86-64-v4", help="LLVM's names of one CPU or several. Default: this one."
        ),
    ] = None,
    atomics: options.AtomicsOption = False,
    tf32: options.Tf32Option = False,
    threads: options.ThreadsOption = None,
    cache: options.CacheOption = None,
    no_cache: options.NoCacheOption = False,
    tuning_log: options.TuningLogOption = None,
    no_measure: options.NoMeasureOption = False,
    cost_model: options.CostModelOption = None,
    weights: options.WeightsOption = None,
    skip_padding: options.SkipPaddingOption = None,
    export: Annotated[
        Path | None, typer.Option(help="A folder for a library, weights and a C header.")
    ] = None,
    runtime: Annotated[
        Path | None,
        typer.Option(help="To export for another architecture: a folder with TVM's libraries for it."),
    ] = None,
    state: options.StateOption = None,
    half_state: options.HalfStateOption = False,
) -> None:
    """Compile a model to one file, for `run` and `apollo_tvm.load`, or to a folder for C."""
    if output is None and export is None:
        raise InputError("give a file to write with --output, or a folder with --export")
    check_destination(output, options.files_read([model], inputs, tuning_log, cost_model))
    for path in files_of_export(export) if export else ():
        check_destination(path, options.files_read([model], inputs, tuning_log, cost_model))
    ties = options.parse_state(state)
    cpus = dict.fromkeys((cpu or "").replace(",", " ").split()) or [None]
    chosen = [spec_of_flags(target.value, arch, each, atomics) for each in cpus]
    folder = options.choose_cache(cache, no_cache)
    for each in chosen:
        require_system(target_of(each).machine.system)
    start = time.perf_counter()
    source, _, arrays = source_to_compile(model, inputs, shape)
    with progress_bar():
        compiled = entries.compile(
            source,
            arrays,
            chosen,
            layers,
            shapes=options.parse_shapes(shape),
            atomics=atomics,
            tf32=tf32,
            threads=threads,
            cache=folder,
            tuning_log=tuning_log,
            measure=not no_measure,
            cost_model=cost_model,
            weights=weights and weights.value,
            skip_padding=skip_padding,
            state=ties,
            state_dtype="float16" if half_state else None,
        )
        if output:
            compiled.save(output)
        if export:
            compiled.export(export, runtime=runtime)
    screen = options.console()
    screen.print(f"{summary(compiled.plan)}; compiled in {time.perf_counter() - start:.1f} s")
    for path in filter(None, (output, export)):
        size = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
        screen.print(f"wrote {path} ({size / 1e6:.1f} MB)", soft_wrap=True)
