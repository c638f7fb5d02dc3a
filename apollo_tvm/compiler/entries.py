"""`apollo_tvm.compile` and `apollo_tvm.pipeline`. Each takes a model down once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.keys import model_key
from apollo_tvm.build.legalizations import legalizations_are_stock
from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.build.program import build_program, building_passes
from apollo_tvm.compiler.own_passes import OnKernels
from apollo_tvm.compiler.own_schedules import read_schedulers
from apollo_tvm.compiler.passes import fuse, with_sizes_checked
from apollo_tvm.compiler.variants import Variant, variants_of
from apollo_tvm.cost.records import LogPaths
from apollo_tvm.errors import InputError
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, Shapes, Source, open_source
from apollo_tvm.options import Options
from apollo_tvm.runtime.cuda import on_gpu_of
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.program import Program, best_here, sharing_weights
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.targets import target_in_build, target_of


def compile(
    source: Source,
    example_inputs: Examples = None,
    target: str | tvm.target.Target | Sequence[str | tvm.target.Target] = "cpu",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    atomics: bool = False,
    threads: int | None = None,
    cache: str | os.PathLike[str] | bool = True,
    tuning_log: LogPaths | None = None,
    measure: bool = True,
    cost_model: str | os.PathLike[str] | None = None,
    weights: str | None = None,
    tf32: bool = False,
    state: Mapping[str, str] | None = None,
) -> Model:
    """Compile an ONNX file or model, a Relax module, or a torch module or ExportedProgram.

    `example_inputs` (arrays, in order or by name) or `shapes` (by name) fix the dimensions that
    the model leaves open. Those that stay open are symbolic: one compile serves every size.
    `threads` is how many the model is planned for and runs on. `cache` is a folder, or False.
    `tuning_log` names what `apollo-tvm tune` wrote: a file, a folder of them, or a list.
    Without `measure`, nothing is timed while compiling, so the same inputs give the same code.
    `cost_model` is a file that scripts/train_cost_model.py wrote. `weights` narrows float32 weights
    to `float16`, `int8` or `int4`, which changes the results. `tf32` lets a GPU round the factors of
    float32 products to 10 bits, for its tensor cores. `state` names, for some inputs, the output that
    is their value in the next call, as `{"past.*": "present.*"}` does; see `Model.new_state`.
    """
    options = Options(
        layers,
        atomics,
        threads,
        cache,
        tuning_log,
        measure=measure,
        cost_model=cost_model,
        weights=weights,
        tf32=tf32,
    )
    options.read_logs()
    targets = [target] if isinstance(target, str | tvm.target.Target) else list(target)
    if not targets or (targets[1:] and any(target_of(each).machine.gpu for each in targets)):
        raise ValueError("a list of targets needs at least one, and several must all be CPUs")
    if state and not target_of(targets[0]).updates_in_place:
        raise InputError("state is kept only on CPUs")
    options = replace(options, shares_weights=len(targets) > 1 or bool(state))
    programs = [_program(source, example_inputs, shapes, each, options, state) for each in targets]
    return Model(best_here(programs), thread_count(threads))


def _program(
    source: Source,
    example_inputs: Examples,
    shapes: Shapes,
    target: str | tvm.target.Target,
    options: Options,
    state: Mapping[str, str] | None,
) -> Program:
    with on_gpu_of(example_inputs):
        chosen = target_of(target, options)
    folder, resident = open_cache(options.cache), resident_bytes()
    chosen.store = folder
    opened = open_source(source, example_inputs, shapes)
    fingerprint = opened.fingerprint() if folder and legalizations_are_stock() else None
    key = fingerprint and model_key(fingerprint + repr(state or {}).encode(), chosen, options)
    program = folder.model(key) if folder and key else None
    # Each form of the model holds a copy of its weights, so each is dropped when the next is made.
    if program is None:
        pending = variants_of(opened, state) if state else iter([Variant(*opened.to_relax(), [])])
        del opened
        programs, known = [], {}  # type: ignore[var-annotated]
        for each in pending:
            return_freed_memory(resident)
            requirements = requirements_of(each.module)
            each.module = fuse(each.module, chosen, options)
            built = build_program(each.module, each.signature, requirements, chosen, folder)
            programs.append(sharing_weights(replace(built, when=each.when), known) if state else built)
            del each.module, built
        program = replace(programs[0], variants=tuple(programs[1:]))
        if folder:
            if key:
                folder.add_model(key, program)
            folder.evict()
    else:
        del opened
    return_freed_memory(resident)
    return program


def pipeline(
    target: str | tvm.target.Target | None = None,
    layers: int = 3,
    *,
    atomics: bool = False,
    tuning_log: LogPaths | None = None,
    measure: bool = True,
    cost_model: str | os.PathLike[str] | None = None,
    weights: str | None = None,
    schedules: Mapping[str, Any] | None = None,
    tir_passes: Iterable[tvm.transform.Pass] = (),
    tf32: bool = False,
) -> tvm.transform.Pass:
    """A pass for `tvm.compile(module, target, relax_pipeline=...)`.

    It compiles for the build's target. A name only says which kind that must be; a `Target` takes its place.
    `layers` is the highest of Apollo's layers that is on: 1 fuses loops, 2 also stitches
    through fast memory, and 3 also packs independent kernels into one launch. `atomics`
    lets CUDA blocks add into one result, in an order that differs from run to run. `tuning_log`
    names what `apollo-tvm tune` wrote. Without `measure`, nothing is timed while compiling.
    `schedules` hands kernels, by name, to TVM's own schedules. `tir_passes` rewrite the others once stitched.
    """
    options = replace(
        checked_options(layers, atomics, tuning_log, measure, cost_model, schedules, weights), tf32=tf32
    )
    target_of(target or "cpu", options)
    on_kernels = OnKernels(tir_passes)

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = target_in_build(target, options)
        fused = fuse(with_sizes_checked(module), chosen, options)
        return chosen.run([on_kernels, *building_passes(chosen)], fused)

    return tvm.transform.module_pass(run, 0, "Apollo")


def checked_options(
    layers: int,
    atomics: bool,
    tuning_log: LogPaths | None,
    measure: bool,
    cost_model: str | os.PathLike[str] | None,
    schedules: Mapping[str, Any] | None,
    weights: str | None = None,
    threads: int | None = None,
) -> Options:
    """A mistake is refused at once, and not in the middle of a build."""
    options = Options(
        layers,
        atomics,
        threads,
        tuning_log=tuning_log,
        measure=measure,
        cost_model=cost_model,
        weights=weights,
        schedules=schedules,
    )
    options.read_logs()
    read_schedulers(schedules)
    return options
