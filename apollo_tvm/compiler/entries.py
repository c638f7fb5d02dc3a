"""`apollo_tvm.compile` and `apollo_tvm.pipeline`. Each takes a model down once."""

from __future__ import annotations

import os

import tvm

from apollo_tvm.build.cache import open_cache
from apollo_tvm.build.keys import model_key
from apollo_tvm.build.memory import resident_bytes, return_freed_memory
from apollo_tvm.build.program import build_program, building_passes
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.cost.records import LogPaths
from apollo_tvm.frontend.relax.open_sizes import resolve_open_sizes
from apollo_tvm.frontend.sizes.checks import check_sizes
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, Shapes, Source, open_source
from apollo_tvm.options import Options
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.targets import target_in_build, target_of


def compile(
    source: Source,
    example_inputs: Examples = None,
    target: str | tvm.target.Target = "cpu",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    atomics: bool = False,
    threads: int | None = None,
    cache: str | os.PathLike[str] | bool = True,
    tuning_log: LogPaths | None = None,
    measure: bool = True,
) -> Model:
    """Compile an ONNX file or model, a Relax module, or a torch module or ExportedProgram.

    `example_inputs` (arrays, in order or by name) or `shapes` (by name) fix the dimensions that
    the model leaves open. Those that stay open are symbolic: one compile serves every size.
    `threads` is how many the model is planned for and runs on. `cache` is a folder, or False.
    `tuning_log` names what `apollo-tvm tune` wrote: a file, a folder of them, or a list.
    Without `measure`, nothing is timed while compiling, so the same inputs give the same code.
    """
    options = _with_logs_read(Options(layers, atomics, threads, cache, tuning_log, measure=measure))
    chosen, folder, resident = target_of(target, options), open_cache(cache), resident_bytes()
    opened = open_source(source, example_inputs, shapes)
    fingerprint = opened.fingerprint() if folder else None
    key = fingerprint and model_key(fingerprint, chosen, options)
    program = folder.model(key) if folder and key else None
    # Each form of the model holds a copy of its weights, so each is dropped when the next is made.
    if program is None:
        module, signature = opened.to_relax()
        del opened
        return_freed_memory(resident)
        requirements = requirements_of(module)
        module = fuse(module, chosen, options)
        program = build_program(module, signature, requirements, chosen, folder)
        del module
        if folder:
            if key:
                folder.add_model(key, program)
            folder.evict()
    else:
        del opened
    return_freed_memory(resident)
    return Model(program, thread_count(threads))


def pipeline(
    target: str | tvm.target.Target | None = None,
    layers: int = 3,
    *,
    atomics: bool = False,
    tuning_log: LogPaths | None = None,
    measure: bool = True,
) -> tvm.transform.Pass:
    """A pass for `tvm.compile(module, target, relax_pipeline=...)`.

    It compiles for the build's target. A name only says which kind that must be; a `Target` takes its place.
    `layers` is the highest of Apollo's layers that is on: 1 fuses loops, 2 also stitches
    through fast memory, and 3 also packs independent kernels into one launch. `atomics`
    lets CUDA blocks add into one result, in an order that differs from run to run. `tuning_log`
    names what `apollo-tvm tune` wrote. Without `measure`, nothing is timed while compiling.
    """
    options = _with_logs_read(Options(layers, atomics, tuning_log=tuning_log, measure=measure))
    target_of(target or "cpu", options)  # a wrong one is refused now

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = target_in_build(target, options)
        fused = fuse(check_sizes(resolve_open_sizes(module)), chosen, options)
        return chosen.run(building_passes(chosen), fused)

    return tvm.transform.module_pass(run, 0, "Apollo")


def _with_logs_read(options: Options) -> Options:
    """A damaged log is reported before the long work."""
    _ = options.tuning
    return options
