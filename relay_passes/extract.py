"""Separate the sub-graphs that can be fused from what must run on TVM's own code."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.effects import has_effect
from relay_passes.graph import Graph
from relay_passes.operations import Operation


def ExtractSubgraphs(backend: Backend | None = None) -> tvm.transform.Pass:
    """Leave each maximal fusible sub-graph in a dataflow block, and all else between the blocks.

    Before: `a = exp(x); s = sort(a); b = tanh(a); y = s + b`
    After:  `dataflow {a = exp(x)}; s = sort(a); dataflow {b = tanh(a); y = s + b}`
    """

    def extract(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        graph, kinds = (
            Graph(relax.transform.ToNonDataflow()(module), backend),
            (relax.BindingBlock, relax.DataflowBlock),
        )
        return rewrite_blocks(
            relax.BlockBuilder(graph.module),
            lambda block: [
                kinds[graph.is_fusible(run[0])](run) for run in sorted_into_runs(graph, block.bindings)
            ],
        )

    return tvm.transform.module_pass(extract, 0, "ExtractSubgraphs")


def sorted_into_runs(graph: Graph, bindings: Sequence[relax.Binding]) -> list[list[relax.Binding]]:
    """Reorder a block's bindings into as few runs as can be, each wholly fusible or wholly opaque.

    Runs are numbered by phase: even ones are opaque, and odd ones fusible. A binding takes the earliest phase
    that it can, unless it floats, which is to say that it is no epilogue of a reduction that must come early.
    """
    phase_of: dict[relax.Var, int] = {}
    movable: dict[relax.Var, Operation] = {}
    sources = {binding.var: graph.sources(binding) for binding in bindings}
    floor = last = 0
    for binding in bindings:
        operation = graph.operation(binding)
        phase = max([floor, *(phase_of.get(source, 0) for source in sources[binding.var])])
        # A match_cast defines sizes that later bindings use without naming its variable.
        barrier = isinstance(binding, relax.MatchCast) or has_effect(graph.module, binding.value)
        if barrier:
            phase = max(phase, last)
            movable.clear()
        phase += phase % 2 != isinstance(operation, Operation)
        floor, last = phase if barrier else floor, max(last, phase)
        phase_of[binding.var] = phase
        if isinstance(operation, Operation):
            movable[binding.var] = operation
    latest, floating = _sunk(movable, sources, phase_of), set[relax.Var]()
    for variable, operation in movable.items():
        neighbours = (source for source in sources[variable] if phase_of.get(source) == phase_of[variable])
        stays = operation.primitive.folds and latest[variable] == phase_of[variable]
        floating.update([variable] * (not stays and floating.issuperset(neighbours)))
    phase_of = _sunk(floating, sources, phase_of)
    phases: list[list[relax.Binding]] = [[] for _ in range(last + 1)]
    for binding in bindings:
        phases[phase_of[binding.var]].append(binding)
    return [run for run in phases if run]


def _sunk(
    floating: Collection[relax.Var], sources: dict[relax.Var, Any], phases: dict[relax.Var, int]
) -> dict[relax.Var, int]:
    """Move each floating binding to its first reader's phase, so that a view of a weight is never stored."""
    phase_of = dict(phases)
    first_read: dict[relax.Var, int] = {}
    for variable in reversed(sources):
        if variable in floating and variable in first_read:
            phase_of[variable] = first_read[variable] - 1 + first_read[variable] % 2
        for source in sources[variable]:
            first_read[source] = min(first_read.get(source, phase_of[variable]), phase_of[variable])
    return phase_of
