"""`apollo-tvm explain`."""

from __future__ import annotations

import enum
import json
from pathlib import Path
from typing import Annotated

import tvm
import typer

from apollo_tvm.cli import options
from apollo_tvm.codegen.build import KERNEL, build_kernel
from apollo_tvm.compiler import build, to_relax
from apollo_tvm.cost.records import read_tuning
from apollo_tvm.errors import InputError
from apollo_tvm.explain.page import render_page
from apollo_tvm.explain.profile import profile as time_kernels
from apollo_tvm.explain.text import render_text
from apollo_tvm.passes import fusion_passes, run_passes
from apollo_tvm.plan.report import Plan
from apollo_tvm.runtime.machine import require_gpu
from apollo_tvm.runtime.requirements import Requirements


class Language(str, enum.Enum):
    TIR = "tir"
    LLVM = "llvm"
    ASM = "asm"
    CUDA = "cuda"


_LANGUAGES = {
    options.Device.CPU: (Language.TIR, Language.LLVM, Language.ASM),
    options.Device.CUDA: (Language.TIR, Language.CUDA),
}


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
) -> None:
    """Show every kernel: its operators, MDH, tile and bytes, and why it ends where it does."""
    options.check_destination(html)
    chosen = options.choose_target(target, arch, atomics)
    if language not in _LANGUAGES[target]:
        suitable = ", ".join(each.value for each in _LANGUAGES[target])
        raise InputError(
            f"--target {target.value} has no --language {language.value}; choose from {suitable}"
        )
    if profile and target is options.Device.CUDA:
        require_gpu()
    proto, signature, arrays = options.open_model(model, inputs, shape)
    if profile and arrays is None:
        arrays = options.made_up_inputs(signature)
    with options.console(stderr=True).status("compiling"):
        module, signature = to_relax(proto, arrays, options.parse_shapes(shape))
        fused = run_passes(
            fusion_passes(chosen, layers, atomics, None, read_tuning(tuning_log)), module, chosen
        )
        plan = Plan.of(fused)
        seconds = None
        if profile:
            seconds = time_kernels(build(fused, signature, Requirements.of(module), chosen), arrays or {})
        sources = {}
        for name, function in fused.functions_items() if source else ():
            if language is not Language.TIR and KERNEL in function.attrs:
                sources[name.name_hint] = _code(build_kernel(function, chosen), language)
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


def _code(kernel: tvm.runtime.Module, language: Language) -> str:
    if language is Language.CUDA:
        return "\n".join(device.inspect_source("cuda") for device in kernel.imports)
    return str(kernel.inspect_source("ll" if language is Language.LLVM else "asm"))
