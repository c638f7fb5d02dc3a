"""Aggregate primitives into micro-graphs."""

from __future__ import annotations

import itertools

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.extract import fusible
from relay_passes.micrograph import outline
from relay_passes.operations import Operation, Tensors
from relay_passes.partition import Partition


def Aggregate(backend: Backend | None = None) -> tvm.transform.Pass:
    """Merge the primitives of each dataflow block by the rules of `relay_passes.rules`.

    Before: `a = add(x, b); e = exp(a); s = sum(e); y = divide(e, s)`
    After:  `e, s = micro_graph(x, b); y = micro_graph1(e, s)`

    Each function's `apollo.micro_graph` attribute holds its kind, the rules that built it,
    and why each of its producers stayed outside.
    """

    def aggregate(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        # Afterwards, only what is used outside its block is a plain variable.
        module = relax.transform.CanonicalizeBindings()(module)
        builder, tensors = relax.BlockBuilder(module), Tensors()
        return rewrite_blocks(
            builder, lambda block: [_aggregate(module, builder, block, tensors, backend or Backend())]
        )

    return tvm.transform.module_pass(aggregate, 0, "Aggregate")


def _aggregate(
    module: tvm.IRModule,
    builder: relax.BlockBuilder,
    block: relax.BindingBlock,
    tensors: Tensors,
    backend: Backend,
) -> relax.BindingBlock:
    if not isinstance(block, relax.DataflowBlock):
        return block
    read = [(binding, fusible(module, binding, tensors, backend)) for binding in block.bindings]
    runs = [list(run) for _, run in itertools.groupby(read, lambda pair: isinstance(pair[1], Operation))]
    used_later: set[relax.Var] = set()
    rewritten: list[list[relax.Binding]] = []
    for run in reversed(runs):
        operations = [operation for _, operation in run if isinstance(operation, Operation)]
        live = {
            o.result
            for o in operations
            if o.binding.var in used_later or not isinstance(o.binding.var, relax.DataflowVar)
        }
        partition = Partition(operations, live, backend)
        partition.aggregate()
        calls = [outline(builder, group, partition.outputs(group), tensors) for group in partition.groups]
        rewritten.append([b for call in calls for b in call] if operations else [b for b, _ in run])
        used_later.update(v for binding, _ in run for v in relax.analysis.free_vars(binding.value))
    return relax.DataflowBlock([binding for run in reversed(rewritten) for binding in run])
