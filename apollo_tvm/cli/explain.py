"""`apollo-tvm explain`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from apollo_tvm.cli import options
from apollo_tvm.cli.models import source_to_compile
from apollo_tvm.cli.modules import examples_for, load_module, names_module
from apollo_tvm.explaining import explanation
from apollo_tvm.progress import progress_bar
from apollo_tvm.runtime.atomic import check_destination, output_file
from apollo_tvm.runtime.model_file import is_saved_model, read_program
from apollo_tvm.targets import spec_of_flags, target_of


class Language(str, enum.Enum):
    TIR = "tir"
    LLVM = "llvm"
    ASM = "asm"
    CUDA = "cuda"


def explain(
    model: options.AnyModelArgument,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    atomics: options.AtomicsOption = False,
    tf32: options.Tf32Option = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run the model, and add each kernel's time and what bounds it.")
    ] = False,
    keep_open: Annotated[
        bool, typer.Option("--open", help="Plan with open dimensions, and use the shapes only to run.")
    ] = False,
    source: Annotated[bool, typer.Option("--source", help="Add each kernel's code.")] = False,
    language: Annotated[Language, typer.Option(help="Of the code that --source adds.")] = Language.TIR,
    as_json: Annotated[bool, typer.Option("--json", help="Print the same as data.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a self-contained page with the graph to this file.")
    ] = None,
    tuning_log: options.TuningLogOption = None,
    no_measure: options.NoMeasureOption = False,
    cost_model: options.CostModelOption = None,
    weights: options.WeightsOption = None,
    skip_padding: options.SkipPaddingOption = None,
    state: options.StateOption = None,
    half_state: options.HalfStateOption = False,
    threads: options.ThreadsOption = None,
) -> None:
    """Show every kernel: its operators, MDH, tile and bytes, and why it ends where it does."""
    check_destination(html, options.files_read([model], inputs, tuning_log, cost_model))
    spec = spec_of_flags(target.value, arch, atomics=atomics)
    if profile:
        target_of(spec).require_here()  # before a large file is read
    opened: Any = model
    arrays: Any
    if names_module(model):
        arrays = examples_for(opened := load_module(model), inputs)
    elif is_saved_model(model):
        signature, arrays = options.fit_inputs(
            read_program(Path(model), shared=True).signature, inputs, shape
        )
    else:
        opened, signature, arrays = source_to_compile(model, inputs, shape)
    if profile and arrays is None and not state:
        arrays = signature.made_up()
    with progress_bar():
        explained = explanation.explain(
            opened,
            arrays,
            spec,
            layers,
            shapes=options.parse_shapes(shape),
            atomics=atomics,
            tf32=tf32,
            threads=threads,
            tuning_log=tuning_log,
            measure=not no_measure,
            cost_model=cost_model,
            weights=weights and weights.value,
            skip_padding=skip_padding,
            state=options.parse_state(state),
            state_dtype="float16" if half_state else None,
            profile=profile,
            keep_open=keep_open,
            code=language.value if source else None,
        )
    if html is not None:
        with output_file(html) as file:
            file.write(explained.to_html(Path(model).name).encode())
    typer.echo(explained.to_json() if as_json else f"wrote {html}" if html else explained)
