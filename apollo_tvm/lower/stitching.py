"""Run Layers II and III on a kernel, or on those of a module that Layer I has left unstitched."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import tvm
from tvm import tirx

from apollo_tvm.build.kernels import split_kernels
from apollo_tvm.runtime.plan import PLAN, Plan
from apollo_tvm.targets.target import Target
from apollo_tvm.tir_passes.stitch_memory import StitchMemory
from apollo_tvm.tir_passes.stitch_parallel import StitchParallel
from apollo_tvm.tir_passes.tile_loops import REFUSAL, flatten_rows, refusal_of, with_refusal
from relay_passes.refusal import Refusal

ONE_TILE_LOOP = "apollo.one_tile_loop"  # around the loops that the planner wants merged
BRANCHES = "apollo.branches"  # on a kernel whose independent loops the planner wants packed
Fitted = tuple[tirx.PrimFunc, Refusal | None]


def stitched_in_memory(function: tirx.PrimFunc, target: Target) -> Fitted:
    return _fitted(StitchMemory(target.tile_bytes), function, target)


def stitched_in_parallel(function: tirx.PrimFunc, target: Target) -> Fitted:
    return _fitted(StitchParallel(), function, target)


def _fitted(stitch: tvm.transform.Pass, function: tirx.PrimFunc, target: Target) -> Fitted:
    with tvm.transform.PassContext():  # a user's instruments see whole modules, and no trials
        function = stitch(tvm.IRModule({"kernel": function}))["kernel"]
        refusal = refusal_of(function)
        return (function, refusal) if refusal else target.fitted(function)


def marked_for_stitching(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_body(tirx.AttrStmt(0, ONE_TILE_LOOP, 1, function.body))


def merge_marked(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    parts = []
    for part in tirx.stmt_list(kernel.body):
        if _is_marked(part):
            merged, refusal = stitched_in_memory(kernel.with_body(part.body).without_attr(REFUSAL), target)
            if not refusal and part.same_as(kernel.body):
                return merged
            kernel, part = (with_refusal(kernel, refusal), part) if refusal else (kernel, merged.body)
        parts.append(part)
    return kernel.with_body(tirx.stmt_seq(*parts))


def pack_branches(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    if any(map(_is_marked, tirx.stmt_list(kernel.body))) or BRANCHES not in kernel.attrs:
        return kernel
    packed, refusal = stitched_in_parallel(kernel.without_attr(REFUSAL).without_attr(BRANCHES), target)
    return with_refusal(kernel, refusal) if refusal else packed


def map_kernels(module: tvm.IRModule, change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> tvm.IRModule:
    module = module.clone()
    for kernel in split_kernels(module)[1]:
        module[str(kernel.attrs["global_symbol"])] = change(kernel)
    return module


def run_the_rest_in_turn(module: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Loops that no pass has stitched pass their results through memory, and the plan says so."""
    notes = {}

    def finish(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        marked = any(map(_is_marked, parts := tirx.stmt_list(kernel.body)))
        if not marked and BRANCHES not in kernel.attrs:
            return kernel
        body = tirx.stmt_seq(*(part.body if _is_marked(part) else part for part in parts))
        name = str(kernel.attrs["global_symbol"])
        refusal, missing = refusal_of(kernel), "StitchMemory" if marked else "StitchParallel"
        why = f"{missing} refused it: {refusal.detail}" if refusal else f"{missing} did not run"
        if not target.runs_loops_in_turn:
            raise ValueError(f"{name} is planned as one launch, but {why}; give FuseLoops fewer layers")
        notes[name] = f"unstitched: its tile loops run in turn, since {why}"
        return kernel.with_body(flatten_rows(body))

    plan = Plan.of(module)
    module = map_kernels(module, finish)
    kernels = (replace(k, rules=(*k.rules, notes[k.name])) if k.name in notes else k for k in plan.kernels)
    return module.with_attr(PLAN, Plan(tuple(kernels)).to_json())


def _is_marked(statement: tirx.Stmt) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == ONE_TILE_LOOP
