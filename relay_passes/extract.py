"""Separate the sub-graphs that can be fused from what must run on TVM's own code."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.effects import has_effect
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.refusal import Refusal


def ExtractSubgraphs(backend: Backend | None = None) -> tvm.transform.Pass:
    """Leave each maximal fusible sub-graph in a dataflow block, and all else between the blocks.

    Before: `a = exp(x); s = sort(a); b = tanh(a); y = s + b`
    After:  `dataflow {a = exp(x)}; s = sort(a); dataflow {b = tanh(a); y = s + b}`
    """

    def extract(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        module = relax.transform.ToNonDataflow()(module)
        return rewrite_blocks(relax.BlockBuilder(module), lambda b: _split(module, b, backend or Backend()))

    return tvm.transform.module_pass(extract, 0, "ExtractSubgraphs")


def fusible(
    module: tvm.IRModule, binding: relax.Binding, tensors: Tensors, backend: Backend
) -> Operation | Refusal:
    operation = read_operation(module, binding, tensors)
    if isinstance(operation, Operation):
        for buffer in (*operation.inputs, operation.result):
            if buffer.dtype not in backend.dtypes:
                return Refusal("dtype", f"the back end has no {buffer.dtype}")
    return operation


def _split(module: tvm.IRModule, block: relax.BindingBlock, backend: Backend) -> list[relax.BindingBlock]:
    """Even phases are opaque and odd ones fusible. A binding takes the earliest it can, unless it floats."""
    tensors = Tensors()
    phase_of: dict[relax.Var, int] = {}
    floating: set[relax.Var] = set()
    sources = {binding.var: relax.analysis.free_vars(binding.value) for binding in block.bindings}
    floor = last = 0
    for binding in block.bindings:
        operation = fusible(module, binding, tensors, backend)
        phase = max([floor, *(phase_of.get(source, 0) for source in sources[binding.var])])
        # A match_cast defines sizes that later bindings use without naming its variable.
        barrier = isinstance(binding, relax.MatchCast) or has_effect(module, binding.value)
        if barrier:
            phase = max(phase, last)
            floating.clear()
        phase += phase % 2 != isinstance(operation, Operation)
        floor, last = phase if barrier else floor, max(last, phase)
        neighbours = [source for source in sources[binding.var] if phase_of.get(source) == phase]
        if (
            isinstance(operation, Operation)
            and not operation.primitive.folds
            and floating.issuperset(neighbours)
        ):
            floating.add(binding.var)
        phase_of[binding.var] = phase
    _sink(floating, sources, phase_of)
    phases: list[list[relax.Binding]] = [[] for _ in range(last + 1)]
    for binding in block.bindings:
        phases[phase_of[binding.var]].append(binding)
    kinds = (relax.BindingBlock, relax.DataflowBlock)
    return [kinds[phase % 2](bindings) for phase, bindings in enumerate(phases) if bindings]


def _sink(floating: set[relax.Var], sources: dict[relax.Var, Any], phase_of: dict[relax.Var, int]) -> None:
    """What is no epilogue of a reduction joins its first reader: a view of a weight is then never stored."""
    first_read: dict[relax.Var, int] = {}
    for variable in reversed(sources):
        if variable in floating and variable in first_read:
            phase_of[variable] = first_read[variable] - 1 + first_read[variable] % 2
        for source in sources[variable]:
            first_read[source] = min(first_read.get(source, phase_of[variable]), phase_of[variable])
