"""The whole compiler, as one list of TVM passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import relax
from tvm.target import Target

import relay_passes as partition
from apollo_tvm.codegen.build import BuildKernels
from apollo_tvm.codegen.cuda.names import PlainNames
from apollo_tvm.codegen.empty_constants import AllocateEmptyConstants
from apollo_tvm.cost.learned import default_cost_model
from apollo_tvm.cost.records import LogPaths, Tuning, read_tuning
from apollo_tvm.fallback import LegalizeOrRefuse, PrepareFallbacks
from apollo_tvm.frontend.relax_sizes import resolve_open_sizes
from apollo_tvm.frontend.size_checks import GuardSizeDivisions, LowerSizeChecks, check_sizes
from apollo_tvm.fuse import FuseKernels
from apollo_tvm.hardware import Cpu, Gpu, Hardware, describe, resolve_target, with_default_cpu
from apollo_tvm.plan.choices import Chooser, Site
from apollo_tvm.runtime.cuda_graphs import CaptureCudaGraphs
from apollo_tvm.runtime.memory import RoundUpAllocations
from apollo_tvm.scatter import ClaimScatters, InlineScatterFills
from relay_passes.channels_last import ChannelsLast
from relay_passes.fold_scales import FoldScales
from relay_passes.inline import InlineFunctions
from relay_passes.winograd import Winograd


def pipeline(
    target: str | Target | None = None,
    layers: int = 3,
    *,
    atomics: bool = False,
    tuning_log: LogPaths | None = None,
) -> tvm.transform.Pass:
    """A pass for `tvm.compile(module, target, relax_pipeline=...)`.

    It compiles for the build's target. A name only says which kind that must be; a `Target` takes its place.
    `layers` is the highest of Apollo's layers that is on: 1 fuses loops, 2 also stitches
    through fast memory, and 3 also packs independent kernels into one launch. `atomics`
    lets CUDA blocks add into one result, in an order that differs from run to run. `tuning_log`
    names what `apollo-tvm tune` wrote.
    """
    given, tuning = resolve_target(target or "cpu"), read_tuning(tuning_log)
    _check_layers(layers)

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = given
        if (build := Target.current(allow_none=True)) is not None:
            if target is not None and resolve_target(build).kind.name != given.kind.name:
                raise ValueError(f"the pipeline was made for {given.kind.name}, but the build is for {build}")
            if not isinstance(target, Target):
                chosen = with_default_cpu(resolve_target(build))
        passes = [*fusion_passes(chosen, layers, atomics, None, tuning), *building_passes(chosen)]
        return run_passes(passes, check_sizes(resolve_open_sizes(module)), chosen)

    return tvm.transform.module_pass(run, 0, "Apollo")


def _check_layers(layers: int) -> None:
    if layers not in (1, 2, 3):
        raise ValueError(f"layers must be 1, 2 or 3, not {layers!r}")


def run_passes(passes: list[tvm.transform.Pass], module: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Every pass runs, whatever the caller's `opt_level`."""
    with target:
        for each in passes:
            module = each(module)
    return module


def planned_hardware(target: Target, atomics: bool = False, threads: int | None = None) -> Hardware:
    hardware = describe(target)
    if isinstance(hardware, Gpu):
        return replace(hardware, atomics=atomics)
    return replace(hardware, cores=threads or hardware.cores)


def fusion_passes(
    target: Target,
    layers: int,
    atomics: bool = False,
    threads: int | None = None,
    tuning: Tuning | None = None,
    observe: Callable[[Site], None] | None = None,
    call_seconds: float = 0,
) -> list[tvm.transform.Pass]:
    _check_layers(layers)
    hardware = planned_hardware(target, atomics, threads)
    if isinstance(hardware, Cpu):
        hardware = replace(hardware, call_seconds=call_seconds)
    cost = default_cost_model(hardware)
    backend = partition.Backend(recompute_pays=cost.recompute_pays)
    return [
        InlineFunctions(),
        partition.Decompose(),
        partition.Simplify(),
        FoldScales(),
        *([Winograd()] if isinstance(hardware, Cpu) else []),
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        ClaimScatters(),
        LegalizeOrRefuse(),
        InlineScatterFills(),
        ChannelsLast(),
        partition.SeparateOutputs(),
        partition.Classify(),
        partition.ExtractSubgraphs(backend),
        partition.Aggregate(backend),
        FuseKernels(hardware, cost, backend, layers, Chooser(hardware, cost, tuning, observe)),
    ]


def building_passes(target: Target, cuda_graphs: bool = False) -> list[tvm.transform.Pass]:
    return [
        BuildKernels(target),
        PrepareFallbacks(target),
        *([PlainNames()] if target.kind.name == "cuda" else []),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        LowerSizeChecks(),
        relax.transform.CallTIRRewrite(),
        AllocateEmptyConstants(),
        relax.transform.StaticPlanBlockMemory(),
        *([CaptureCudaGraphs()] if cuda_graphs else []),
        relax.transform.LowerAllocTensor(),
        RoundUpAllocations(),
        relax.transform.KillAfterLastUse(),
        relax.transform.LowerRuntimeBuiltin(),
        relax.transform.ComputePrimValue(),
        relax.transform.VMShapeLower(),
        GuardSizeDivisions(),
        relax.transform.AttachGlobalSymbol(),
    ]
