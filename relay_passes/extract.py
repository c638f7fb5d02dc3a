"""Separate the sub-graphs that can be fused from what must run on TVM's own code."""

from __future__ import annotations

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.refusal import Refusal


def ExtractSubgraphs(backend: Backend | None = None) -> tvm.transform.Pass:
    """Leave each maximal fusible sub-graph in a dataflow block, and all else between the blocks.

    Before: `a = exp(x); s = sort(a); b = tanh(a); y = s + b`
    After:  `dataflow {a = exp(x); b = tanh(a)}; s = sort(a); dataflow {y = s + b}`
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
    """Even phases are opaque and odd ones fusible; each binding takes the earliest it can."""
    tensors = Tensors()
    phases: list[list[relax.Binding]] = []
    phase_of: dict[relax.Var, int] = {}
    floor = 0
    for binding in block.bindings:
        wanted = isinstance(fusible(module, binding, tensors, backend), Operation)
        sources = relax.analysis.free_vars(binding.value)
        phase = max([floor, *(phase_of.get(source, 0) for source in sources)])
        # A match_cast defines sizes that later bindings use without naming its variable.
        barrier = isinstance(binding, relax.MatchCast) or relax.analysis.contains_impure_call(binding.value)
        if barrier:
            phase = max(phase, len(phases) - 1)
        phase += phase % 2 != wanted
        floor = phase if barrier else floor
        phases.extend([] for _ in range(phase + 1 - len(phases)))
        phases[phase].append(binding)
        phase_of[binding.var] = phase
    kinds = (relax.BindingBlock, relax.DataflowBlock)
    return [kinds[phase % 2](bindings) for phase, bindings in enumerate(phases) if bindings]
