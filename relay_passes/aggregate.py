"""Aggregate primitives into micro-graphs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.expr.scalar import Buffer
from relay_passes.extract import sorted_into_runs
from relay_passes.graph import Graph
from relay_passes.micrograph import calls_micro_graph, outline, read_micro_graphs
from relay_passes.operations import Operation
from relay_passes.partition import MicroGraph, Partition


def Aggregate(backend: Backend | None = None) -> tvm.transform.Pass:
    """Merge the primitives of each dataflow block by the rules of `relay_passes.rules`.

    Before: `a = add(x, b); e = exp(a); s = sum(e); y = divide(e, s)`
    After:  `e, s = micro_graph(x, b); y = micro_graph1(e, s)`

    Each function's `apollo.micro_graph` attribute holds its kind, the rules that built it,
    and why each of its producers stayed outside.
    """

    def aggregate(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        # Afterwards, only what is used outside its block is a plain variable.
        graph = Graph(relax.transform.CanonicalizeBindings()(module), backend)
        builder = relax.BlockBuilder(graph.module)

        def outlined(block: relax.BindingBlock) -> Iterator[relax.Binding]:
            for is_fusible, run in itertools.groupby(block.bindings, graph.is_fusible):
                if is_fusible:
                    for each in aggregated(graph, list(run)).micro_graphs:
                        yield from outline(builder, each, graph.tensors)
                else:
                    yield from run

        return rewrite_blocks(
            builder,
            lambda block: [
                relax.DataflowBlock(list(outlined(block)))
                if isinstance(block, relax.DataflowBlock)
                else block
            ],
        )

    return tvm.transform.module_pass(aggregate, 0, "Aggregate")


@dataclass(frozen=True, eq=False)
class SubGraph:
    """A run of fusible bindings, as micro-graphs in an order in which they can run."""

    micro_graphs: Sequence[MicroGraph]
    live: Collection[Buffer]
    """What is needed afterwards."""


def aggregated(graph: Graph, bindings: Sequence[relax.Binding]) -> SubGraph:
    operations = [each for each in map(graph.operation, bindings) if isinstance(each, Operation)]
    live = set(map(graph.tensors.buffer, graph.needed_after(bindings)))
    partition = Partition(operations, live, graph.backend)
    partition.aggregate()
    return SubGraph(partition.micro_graphs(), live)


def parts_of(graph: Graph, block: relax.BindingBlock) -> list[SubGraph | relax.Var]:
    """A block as its sub-graphs, and between them the variables of the bindings that cannot be fused.

    This extracts and aggregates in memory, unless the public passes have already done that to the module.
    """
    bindings, parts = list(block.bindings), list[SubGraph | relax.Var]()
    if calls := {each.var for each in bindings if calls_micro_graph(graph.module, each.value)}:
        for is_ours, group in itertools.groupby(
            bindings, lambda b: getattr(b.value, "tuple_value", b.var) in calls
        ):
            run = list(group)
            if is_ours:
                micro_graphs = read_micro_graphs(graph.module, run, graph.tensors)
                parts.append(SubGraph(micro_graphs, set(map(graph.tensors.buffer, graph.needed_after(run)))))
            else:
                parts += (each.var for each in run)
        return parts
    for run in sorted_into_runs(graph, bindings):
        parts += [aggregated(graph, run)] if graph.is_fusible(run[0]) else [each.var for each in run]
    return parts
