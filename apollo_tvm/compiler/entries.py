"""`apollo_tvm.compile` and `apollo_tvm.pipeline`. Each takes a model down once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.compiled_mode import support_compiled_mode
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.keys import model_key
from apollo_tvm.build.legalizations import legalizations_are_stock
from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.build.program import build_program, building_passes
from apollo_tvm.compiler.passes import fuse, with_sizes_checked
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.compiler.variants import variants_of
from apollo_tvm.frontend.relax.source import with_results
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, OpenSource, Shapes, Source, open_source
from apollo_tvm.lower.own_passes import OnKernels
from apollo_tvm.lower.own_schedules import read_schedulers
from apollo_tvm.lower.weights import PackedWeights
from apollo_tvm.options import Options
from apollo_tvm.progress import progress_bar
from apollo_tvm.runtime.cuda import on_gpu_of
from apollo_tvm.runtime.description import description_of
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.program import DistinctWeights, Program, best_here
from apollo_tvm.runtime.threads import give_tvm_all_cores, thread_count
from apollo_tvm.targets import target_in_build, target_of
from apollo_tvm.targets.target import Target

STATE_NEEDS_A_MODEL = "a Model keeps it, so use apollo_tvm.compile"


def compile(
    source: Source,
    example_inputs: Examples = None,
    target: str | tvm.target.Target | Sequence[str | tvm.target.Target] = "cpu",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    **options: Any,
) -> Model:
    """Compile an ONNX file or model, a Relax module, or a torch module or ExportedProgram.

    `example_inputs` (arrays, in order or by name) or `shapes` (by name) fix the dimensions that
    the model leaves open. Those that stay open are symbolic: one compile serves every size.
    `layers` and the `options` are described in `apollo_tvm.options.Options`.
    """
    chosen = checked_options("compile", layers, options)
    targets = [target] if isinstance(target, str | tvm.target.Target) else list(target)
    if not targets or (targets[1:] and any(target_of(each).machine.gpu for each in targets)):
        raise ValueError("a list of targets needs at least one, and several must all be CPUs")
    chosen = replace(chosen, several_plans=len(targets) > 1)
    with progress_bar():
        programs = [_program(source, example_inputs, shapes, each, chosen)[0] for each in targets]
    return Model(best_here(programs), thread_count(chosen.threads))


def program_and_key(
    source: Source, layers: int = 3, shapes: Shapes = None, **named: Any
) -> tuple[Program, str | None]:
    """What `compile` makes for this CPU, and under which key the cache keeps that."""
    return _program(source, None, shapes, "cpu", checked_options("compile", layers, named))


def _key_of(source: OpenSource, target: Target, options: Options) -> str | None:
    fingerprint = not options.schedules and legalizations_are_stock() and source.fingerprint()
    return model_key(fingerprint, target, options) if fingerprint else None


def _program(
    source: Source,
    example_inputs: Examples,
    shapes: Shapes,
    target: str | tvm.target.Target,
    options: Options,
) -> tuple[Program, str | None]:
    with on_gpu_of(example_inputs):
        chosen = target_of(target, options)
    folder, resident = open_cache(options.cache), resident_bytes()
    chosen.store = folder
    opened = open_source(source, example_inputs, shapes)
    key = _key_of(opened, chosen, options) if folder else None
    program = folder.model(key) if folder and key else None
    # Each form of the model holds a copy of its weights, so each is dropped when the next is made.
    if program is None:
        pending = variants_of(opened, options.state, options.state_dtype)
        del opened
        programs, known = list[Program](), DistinctWeights()
        packed = PackedWeights() if options.state else None
        for each in pending:
            return_freed_memory(resident)
            requirements, signature = requirements_of(each.module), with_results(each.signature, each.module)
            with ObjectFiles(chosen, folder) as objects:
                hooks = Hooks(objects=objects if chosen.has_object_files else None, packed=packed)
                each.module = fuse(each.module, chosen, options, hooks)
                built = build_program(each.module, signature, requirements, chosen, objects)
            programs.append(replace(built, when=each.when, weights=tuple(map(known.same_as, built.weights))))
            del each.module, built
        del packed
        program = replace(programs[0], variants=tuple(programs[1:]))
        program = replace(program, description=description_of(program))
        if folder:
            if key:
                folder.add_model(key, program)
            folder.evict()
    else:
        del opened
    return_freed_memory(resident)
    return program, key


def pipeline(
    target: str | tvm.target.Target | None = None,
    layers: int = 3,
    *,
    tir_passes: Iterable[tvm.transform.Pass] = (),
    **options: Any,
) -> tvm.transform.Pass:
    """A pass for `tvm.compile(module, target, relax_pipeline=...)`.

    It compiles for the build's target. A name only says which kind that must be; a `Target` takes its place.
    `tir_passes` rewrite our kernels once they are stitched. `layers` and the `options` are `compile`'s.
    """
    given = checked_options("pipeline", layers, options, state=STATE_NEEDS_A_MODEL)
    target_of(target or "cpu", given)
    on_kernels = OnKernels(tir_passes)
    prepare_tvm()

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = target_in_build(target, given)
        with progress_bar():
            fused = fuse(with_sizes_checked(module), chosen, given)
            return chosen.run([on_kernels, *building_passes(chosen)], fused)

    return tvm.transform.module_pass(run, 0, "Apollo")


def prepare_tvm() -> None:
    """For a module that TVM itself will build and run."""
    support_compiled_mode()
    give_tvm_all_cores()


def checked_options(entry: str, layers: int, named: Mapping[str, Any], **unfit: str) -> Options:
    """`Options.given`, with the user's schedules checked too."""
    options = Options.given(entry, layers, named, **unfit)
    read_schedulers(options.schedules)
    return options
