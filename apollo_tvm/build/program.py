"""From a fused module to the `Program` that the runtime calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from apollo_tvm.build.empty_constants import AllocateEmptyConstants
from apollo_tvm.build.entry import AddRelease, SkipEntryChecks
from apollo_tvm.build.host_function import host_function
from apollo_tvm.build.kernel_objects import ObjectFiles
from apollo_tvm.build.kernels import BuildKernels, split_kernels
from apollo_tvm.build.layouts import CheckLayouts
from apollo_tvm.build.link import Unlinked, link, link_kernels
from apollo_tvm.build.memory import KeepStorageInScope, RoundUpAllocations
from apollo_tvm.build.release import RELEASE_NAME
from apollo_tvm.build.scratch import bytes_written_by
from apollo_tvm.build.symbols import AttachSymbols
from apollo_tvm.build.updates import LowerUpdates
from apollo_tvm.frontend.ops.random import LowerFreshKeys
from apollo_tvm.frontend.sizes.checks import GuardSizeDivisions, LowerSizeChecks
from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.requirements import Requirements
from apollo_tvm.runtime.signature import Signature
from apollo_tvm.runtime.toolchain import compile_c
from apollo_tvm.targets.target import Passes, Target


def building_passes(target: Target) -> Passes:
    return [
        BuildKernels(target),
        *target.fallback_passes(),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        CheckLayouts(target),
        LowerSizeChecks(),
        LowerFreshKeys(),
        relax.transform.CallTIRRewrite(),
        LowerUpdates(),
        AllocateEmptyConstants(),
        relax.transform.StaticPlanBlockMemory(),
        KeepStorageInScope(),
        relax.transform.LowerAllocTensor(),
        RoundUpAllocations(),
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        GuardSizeDivisions(),
        AttachSymbols(),
    ]


def build_program(
    fused: tvm.IRModule,
    signature: Signature,
    requirements: Requirements,
    target: Target,
    objects: ObjectFiles,
    watched: bool = False,
) -> Program:
    """A list of launches if it can be one. A CPU's code is linked at once, so LLVM emits each kernel once."""
    rest, kernels = split_kernels(fused)
    machine, named = target.machine_for(kernels), {str(each.attrs["global_symbol"]): each for each in kernels}
    for each in kernels if target.has_object_files else ():
        objects.start(each)
    if not watched and (host := host_function(rest, named, requirements, target)):
        tables = compile_c(host.source, machine.system, "-w")
        code = Library(
            link_kernels(objects.of(kernels) if target.has_object_files else [], [tables], target), {}
        )
        return Program(
            signature, requirements, Plan.of(fused), machine, b"", code, host.weights, release=RELEASE_NAME
        )
    if not target.has_object_files:
        return replace(unlinked_program(fused, signature, requirements, target), machine=machine)
    program = unlinked_program(rest, signature, requirements, target)
    return replace(program, code=link(program.code.open(), target, objects.of(kernels)))


def model_to_watch(
    fused: tvm.IRModule, signature: Signature, requirements: Requirements, target: Target
) -> Model:
    """A model on the virtual machine, without a cache, so that every launch can be seen."""
    with ObjectFiles(target, None) as objects:
        return Model(
            build_program(fused, signature, requirements, target, objects, watched=True), target.threads
        )


def build_executable(fused: tvm.IRModule, target: Target) -> Any:
    """With its weights inside, for TVM's own `export_library`."""
    return executable_of(_lowered(fused, target), target)


def unlinked_program(
    fused: tvm.IRModule,
    signature: Signature,
    requirements: Requirements,
    target: Target,
) -> Program:
    """A program whose code is still LLVM's modules."""
    module, weights = target.without_weights(_lowered(fused, target))
    executable = executable_of(module, target).mod
    bytecode, code = bytes_written_by(executable, "bin"), Unlinked(_code_modules(executable.imports), target)
    return Program(
        signature, requirements, Plan.of(fused), target.machine, bytecode, code, weights, release=RELEASE_NAME
    )


def _code_modules(imports: Sequence[tvm.runtime.Module]) -> tuple[tvm.runtime.Module, ...]:
    """Where a module has no fallbacks, TVM puts a C source of one semicolon in their place."""
    return tuple(
        module
        for each in imports
        for module in (each.imports if each.kind == "c" and each.inspect_source() == ";" else [each])
    )


def _lowered(fused: tvm.IRModule, target: Target) -> tvm.IRModule:
    return target.run([AddRelease(), *building_passes(target), SkipEntryChecks()], fused)


def executable_of(lowered: tvm.IRModule, target: Target) -> Any:
    with target.compiling():
        return tvm.compile(lowered, target.spec, relax_pipeline=None)
