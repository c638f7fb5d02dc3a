"""The steps of `apollo_tvm.pipeline` as TVM passes, for a `Sequential` of your own. See docs/extending.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.build.program import building_passes
from apollo_tvm.compiler.entries import STATE_NEEDS_A_MODEL, checked_options, prepare_tvm
from apollo_tvm.compiler.fuse import FuseKernels, backend_of, is_partitioned
from apollo_tvm.compiler.passes import preparing_passes, with_sizes_checked
from apollo_tvm.lower.own_passes import OnKernels
from apollo_tvm.lower.stitching import map_kernels, merge_marked, pack_branches, run_the_rest_in_turn
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import PLAN
from apollo_tvm.targets import target_in_build, target_of
from apollo_tvm.targets.target import Target
from relay_passes import Aggregate, ExtractSubgraphs

__all__ = ["Build", "FuseLoops", "OnKernels", "Partition", "StitchMemory", "StitchParallel"]

_SCHEDULED_FOR = "apollo.target"  # on a module, from FuseLoops until Build


def Partition(
    target: str | tvm.target.Target | None = None, *, weights: str | None = None
) -> tvm.transform.Pass:
    """Prepare the graph, open its operators, and move each micro-graph into a function."""
    target_of(target or "cpu", Options(weights=weights))

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        _refuse_planned(module, "Partition")
        chosen = target_in_build(target, Options())
        partition = (each(backend_of(chosen)) for each in (ExtractSubgraphs, Aggregate))
        return chosen.run([*preparing_passes(chosen, weights), *partition], with_sizes_checked(module))

    return tvm.transform.module_pass(run, 0, "Partition")


def FuseLoops(
    target: str | tvm.target.Target | None = None,
    layers: int = 3,
    **named: Any,
) -> tvm.transform.Pass:
    """Layer I: each micro-graph becomes a tile loop, tiled to suit those that `layers` lets it join."""
    options = checked_options(
        "FuseLoops",
        layers,
        named,
        state=STATE_NEEDS_A_MODEL,
        weights="give it to Partition",
        skip_padding="use pipeline",
    )
    if layers == 0:
        raise ValueError("FuseLoops fuses what Partition has grouped; for layers=0 use pipeline")
    target_of(target or "cpu", options)

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        _refuse_planned(module, "FuseLoops")
        if not is_partitioned(module):
            raise ValueError(
                "FuseLoops finds no micro-graphs: run Partition, or relay_passes.Aggregate, first"
            )
        chosen = target_in_build(target, options)
        fused = chosen.run([FuseKernels(chosen, options, staged=True)], module)
        return fused.with_attr(_SCHEDULED_FOR, str(chosen.spec))

    return tvm.transform.module_pass(run, 0, "FuseLoops")


def StitchMemory() -> tvm.transform.Pass:
    """Layer II: merge the tile loops that were planned together, once that is proved right."""
    return _stitching("StitchMemory", merge_marked)


def StitchParallel() -> tvm.transform.Pass:
    """Layer III: pack a kernel's independent tile loops into one, once that is proved right."""
    return _stitching("StitchParallel", pack_branches)


def Build() -> tvm.transform.Pass:
    """Compile the kernels, and lower the Relax functions for TVM's virtual machine."""
    prepare_tvm()

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = _target(module, "Build")
        finished = run_the_rest_in_turn(module, chosen).without_attr(_SCHEDULED_FOR)
        return chosen.run(building_passes(chosen), finished)

    return tvm.transform.module_pass(run, 0, "Build")


def _stitching(name: str, stitch: Callable[[tirx.PrimFunc, Target], tirx.PrimFunc]) -> tvm.transform.Pass:
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        chosen = _target(module, name)
        return map_kernels(module, lambda kernel: stitch(kernel, chosen))

    return tvm.transform.module_pass(run, 0, name)


def _target(module: tvm.IRModule, who: str) -> Target:
    if _SCHEDULED_FOR not in module.attrs:
        state = "is already built" if PLAN in module.attrs else "has no kernels yet"
        raise ValueError(f"{who} runs between FuseLoops and the end of Build, but this module {state}")
    return target_in_build(tvm.target.Target(str(module.attrs[_SCHEDULED_FOR])), Options())


def _refuse_planned(module: tvm.IRModule, who: str) -> None:
    if PLAN in module.attrs:
        raise ValueError(f"{who} comes before the kernels are made, but this module already has them")
