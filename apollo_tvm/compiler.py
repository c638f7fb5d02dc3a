"""`apollo_tvm.compile`: from a model to something callable."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import tvm
from tvm.target import Target

from apollo_tvm.codegen.cuda.nvcc import without_fast_math
from apollo_tvm.cost.records import LogPaths, read_tuning
from apollo_tvm.hardware import resolve_target
from apollo_tvm.model import Model
from apollo_tvm.passes import building_passes, fusion_passes, planned_hardware, run_passes
from apollo_tvm.plan.report import Plan
from apollo_tvm.runtime.cuda_graphs import can_replay
from apollo_tvm.runtime.entry import AddRelease, SkipEntryChecks
from apollo_tvm.runtime.library import can_link, link
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.memory import resident_bytes, return_freed_memory
from apollo_tvm.runtime.program import Program, Unlinked
from apollo_tvm.runtime.requirements import Requirements
from apollo_tvm.runtime.signature import Signature
from apollo_tvm.runtime.threads import thread_count
from apollo_tvm.runtime.weights import lift_weights
from apollo_tvm.sources import Examples, Shapes, Source, open_source
from apollo_tvm.storage.cache import Cache, open_cache
from apollo_tvm.storage.kernel_objects import build_objects
from apollo_tvm.storage.keys import model_key
from apollo_tvm.storage.scratch import bytes_written_by


def compile(
    source: Source,
    example_inputs: Examples = None,
    target: str | Target = "cpu",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    atomics: bool = False,
    threads: int | None = None,
    cache: str | os.PathLike[str] | bool = True,
    tuning_log: LogPaths | None = None,
) -> Model:
    """Compile an ONNX file or model, a Relax module, or a torch module or ExportedProgram.

    `example_inputs` (arrays, in order or by name) or `shapes` (by name) fix the dimensions that
    the model leaves open. Those that stay open are symbolic: one compile serves every size.
    `threads` is how many the model is planned for and runs on. `cache` is a folder, or False.
    `tuning_log` names what `apollo-tvm tune` wrote: a file, a folder of them, or a list.
    """
    target, running_threads = resolve_target(target), thread_count(threads)
    tuning = read_tuning(tuning_log)
    passes = fusion_passes(target, layers, atomics, threads, tuning)
    hardware = planned_hardware(target, atomics, threads)
    folder, resident = open_cache(cache), resident_bytes()

    opened = open_source(source, example_inputs, shapes)
    fingerprint = opened.fingerprint() if folder else None
    key = fingerprint and model_key(fingerprint, target, hardware, layers, tuning)
    program = folder.model(key) if folder and key else None
    # Each form of the model holds a copy of its weights, so each is dropped when the next is made.
    if program is None:
        module, signature = opened.to_relax()
        del opened
        return_freed_memory(resident)
        requirements = Requirements.of(module)
        module = run_passes(passes, module, target)
        program = _program(module, signature, requirements, target, folder)
        del module
        if folder:
            if key:
                folder.add_model(key, program)
            folder.evict()
    else:
        del opened
    return_freed_memory(resident)
    return Model(program, running_threads)


def _program(
    fused: tvm.IRModule, signature: Signature, requirements: Requirements, target: Target, cache: Cache | None
) -> Program:
    """Linked if it can be: LLVM then emits each kernel once, for running, the cache and saving."""
    if target.kind.name == "cuda" or not can_link(target):
        graphs = target.kind.name == "cuda" and can_replay(signature, Plan.of(fused))
        return _unlinked_program(fused, signature, requirements, target, graphs)
    rest, kernels = build_objects(fused, target, cache)
    program = _unlinked_program(rest, signature, requirements, target)
    assert isinstance(program.code, Unlinked)
    return replace(program, code=link(program.code.modules, target, kernels))


def build(fused: tvm.IRModule, signature: Signature, requirements: Requirements, target: Target) -> Model:
    """A model that is only to be looked at: no cache, no linker and no CUDA graphs."""
    return Model(_unlinked_program(fused, signature, requirements, target), thread_count(None))


def _unlinked_program(
    fused: tvm.IRModule,
    signature: Signature,
    requirements: Requirements,
    target: Target,
    cuda_graphs: bool = False,
) -> Program:
    module = _lowered(fused, target, cuda_graphs)
    # On a GPU the weights stay constants, which the virtual machine uploads and CUDA graphs may read.
    module, weights = lift_weights(module) if target.kind.name == "llvm" else (module, ())
    executable = _executable(module, target).mod
    bytecode, code = bytes_written_by(executable, "bin"), Unlinked(_code_modules(executable.imports), target)
    return Program(signature, requirements, Plan.of(fused), Machine.of(target), bytecode, code, weights)


def _code_modules(imports: Sequence[tvm.runtime.Module]) -> tuple[tvm.runtime.Module, ...]:
    """Where a module has no fallbacks, TVM puts a C source of one semicolon in their place."""
    return tuple(
        module
        for each in imports
        for module in (each.imports if each.kind == "c" and each.inspect_source() == ";" else [each])
    )


def build_executable(fused: tvm.IRModule, target: Target) -> Any:
    """With its weights inside, for TVM's own `export_library`."""
    return _executable(_lowered(fused, target, cuda_graphs=False), target)


def _lowered(fused: tvm.IRModule, target: Target, cuda_graphs: bool) -> tvm.IRModule:
    return run_passes([AddRelease(), *building_passes(target, cuda_graphs), SkipEntryChecks()], fused, target)


def _executable(lowered: tvm.IRModule, target: Target) -> Any:
    with without_fast_math(str(target.attrs["arch"])) if target.kind.name == "cuda" else nullcontext():
        return tvm.compile(lowered, target, relax_pipeline=None)


def to_relax(
    source: Source, examples: Examples = None, shapes: Shapes = None
) -> tuple[tvm.IRModule, Signature]:
    return open_source(source, examples, shapes).to_relax()
