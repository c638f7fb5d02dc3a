"""`apollo-tvm explain`."""

from __future__ import annotations

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from apollo_tvm.build.program import model_to_watch
from apollo_tvm.cli import options
from apollo_tvm.cli.models import open_model
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.errors import InputError
from apollo_tvm.explain.page import render_page
from apollo_tvm.explain.profile import profile as time_kernels
from apollo_tvm.explain.text import render_text
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.targets import spec_of_flags, target_of
from apollo_tvm.targets.target import KERNEL


class Language(str, enum.Enum):
    TIR = "tir"
    LLVM = "llvm"
    ASM = "asm"
    CUDA = "cuda"


def explain(
    model: options.ModelArgument,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    target: options.TargetOption = options.Device.CPU,
    arch: options.ArchOption = None,
    atomics: options.AtomicsOption = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Run the model, and add each kernel's time.")
    ] = False,
    source: Annotated[bool, typer.Option("--source", help="Add each kernel's code.")] = False,
    language: Annotated[Language, typer.Option(help="Of the code that --source adds.")] = Language.TIR,
    as_json: Annotated[bool, typer.Option("--json", help="Print the same as data.")] = False,
    html: Annotated[
        Path | None, typer.Option(help="Write a self-contained page with the graph to this file.")
    ] = None,
    tuning_log: options.TuningLogOption = None,
    no_measure: options.NoMeasureOption = False,
) -> None:
    """Show every kernel: its operators, MDH, tile and bytes, and why it ends where it does."""
    options.check_destination(html)
    settings = Options(layers, atomics, tuning_log=tuning_log, measure=not no_measure)
    chosen = target_of(spec_of_flags(target.value, arch, atomics=atomics), settings)
    if language.value not in (suitable := ("tir", *chosen.languages)):
        raise InputError(
            f"--target {target.value} has no --language {language.value}; choose from {', '.join(suitable)}"
        )
    if profile:
        chosen.require_here()
    proto, signature, arrays = open_model(model, inputs, shape)
    if profile and arrays is None:
        arrays = options.made_up_inputs(signature)
    with options.console(stderr=True).status("compiling"):
        module, signature = to_relax(proto, arrays, options.parse_shapes(shape))
        fused = fuse(module, chosen, settings)
        plan = Plan.of(fused)
        seconds = None
        if profile:
            seconds = time_kernels(
                model_to_watch(fused, signature, requirements_of(module), chosen), arrays or {}
            )
        sources = {}
        for name, function in fused.functions_items() if source else ():
            if language is not Language.TIR and KERNEL in function.attrs:
                sources[name.name_hint] = chosen.source(function, language.value)
            elif name.name_hint != "main":
                sources[name.name_hint] = function.script()
    if html is not None:
        html.write_text(render_page(Path(model).name, plan, seconds, sources), encoding="utf-8")
    if as_json:
        data = json.loads(plan.to_json())
        for kernel, measured in zip(data["kernels"], seconds or (), strict=False):
            kernel["measured_seconds"] = measured
        typer.echo(json.dumps(data | ({"sources": sources} if source else {}), indent=1))
    else:
        typer.echo(f"wrote {html}" if html else render_text(plan, seconds, sources))
