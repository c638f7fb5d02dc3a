"""`apollo_tvm.compile` and `apollo_tvm.pipeline`. Each takes a model down once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import tvm

from apollo_tvm.build.cache import Cache, open_cache
from apollo_tvm.build.compiled_mode import support_compiled_mode
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.keys import model_key
from apollo_tvm.build.legalizations import legalizations_are_stock
from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.build.program import build_program, building_passes
from apollo_tvm.compiler.passes import fuse, with_sizes_checked
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.compiler.variants import Variant, variants_of
from apollo_tvm.frontend.relax.source import with_results
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, Shapes, Source, open_source
from apollo_tvm.lower.own_passes import OnKernels
from apollo_tvm.lower.own_schedules import read_schedulers
from apollo_tvm.lower.weights import PackedWeights
from apollo_tvm.options import Options
from apollo_tvm.progress import progress_bar
from apollo_tvm.runtime.cuda import on_gpu_of
from apollo_tvm.runtime.description import description_of
from apollo_tvm.runtime.host import runtime
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.program import DistinctWeights, Program, best_here
from apollo_tvm.runtime.threads import give_tvm_all_cores, thread_count
from apollo_tvm.targets import target_in_build, target_of
from apollo_tvm.targets.target import Target
from relay_passes.scopes import one_at_a_time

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


def _program(
    source: Source,
    example_inputs: Examples,
    shapes: Shapes,
    target: str | tvm.target.Target,
    options: Options,
) -> tuple[Program, str | None]:
    folder, resident = open_cache(options.cache), resident_bytes()
    with ThreadPoolExecutor(1) as aside:
        aside.submit(runtime)  # the target needs it, and clang may have to build it first
        opened = open_source(source, example_inputs, shapes)
        may_keep = folder and not options.schedules and legalizations_are_stock()
        fingerprint = opened.fingerprint() if may_keep else None
    with on_gpu_of(example_inputs):
        chosen = target_of(target, options)
    chosen.store = folder
    key = model_key(fingerprint, chosen, options) if fingerprint else None
    program = folder.model(key) if folder and key else None
    if program is None:
        pending = variants_of(opened, options.state, options.state_dtype)
        del opened
        program = _built(pending, chosen, options, folder, resident)
        if folder:
            if key:
                folder.add_model(key, program)
            folder.evict()
    else:
        del opened
        return_freed_memory(resident, only_young=True)
    return program, key


@one_at_a_time()
def _built(
    variants: Iterable[Variant], target: Target, options: Options, folder: Cache | None, resident: int
) -> Program:
    """Each form of the model holds a copy of its weights, so each is dropped when the next is made."""
    programs, known = list[Program](), DistinctWeights()
    packed = PackedWeights() if options.state else None
    for each in variants:
        return_freed_memory(resident, only_young=True)
        requirements, signature = requirements_of(each.module), with_results(each.signature, each.module)
        with ObjectFiles(target, folder) as objects:
            hooks = Hooks(objects=objects if target.has_object_files else None, packed=packed)
            each.module = fuse(each.module, target, options, hooks)
            built = build_program(each.module, signature, requirements, target, objects)
        programs.append(replace(built, when=each.when, weights=tuple(map(known.same_as, built.weights))))
        del each.module, built, hooks
    del packed
    return_freed_memory(resident, only_young=True)
    program = replace(programs[0], variants=tuple(programs[1:]))
    return replace(program, description=description_of(program))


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
