"""Aggregate primitives into micro-graphs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import tvm
from tvm import relax

from relay_passes.backend import Backend
from relay_passes.bindings import rewrite_blocks
from relay_passes.classify import is_copy
from relay_passes.expr.scalar import Buffer
from relay_passes.extract import sorted_into_runs
from relay_passes.graph import Graph
from relay_passes.micrograph import calls_micro_graph, outline, read_micro_graphs
from relay_passes.needed.declared import with_rows_zeroed
from relay_passes.needed.nests import in_order
from relay_passes.needed.packed import Packed, RowPacking
from relay_passes.needed.runs import Run, only_needed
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
                    for each in aggregated(graph, _run_of(graph, list(run))).micro_graphs:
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
    packed: Packed | None = None
    notes: Sequence[str] = ()
    """What is not computed since no result needs it, or why it is."""


Part: TypeAlias = SubGraph | RowPacking | relax.Var


def aggregated(graph: Graph, run: Run) -> SubGraph:
    partition = Partition(run.operations, run.live, graph.backend)
    partition.aggregate()
    return SubGraph(partition.micro_graphs(), run.live, run.packed, run.notes)


def _run_of(graph: Graph, bindings: Sequence[relax.Binding]) -> Run:
    operations = [each for each in map(graph.operation, bindings) if isinstance(each, Operation)]
    return Run(operations, set(map(graph.tensors.buffer, graph.needed_after(bindings))))


def parts_of(graph: Graph, block: relax.BindingBlock) -> list[Part]:
    """A block as its sub-graphs, and between them the variables of the bindings that cannot be fused.

    This extracts and aggregates in memory, unless the public passes have already done that to the module.
    """
    bindings, parts = list(block.bindings), list[Part]()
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
    for each in _runs(graph, bindings):
        found: Sequence[Run | RowPacking | relax.Var] = [each]
        if isinstance(each, Run) and graph.backend.skips_work:
            found = only_needed(each.operations, each.live, graph.tensors, graph.backend.packs_rows)
        for part in found:
            pieces = _by_operator(part) if isinstance(part, Run) and not graph.backend.fuses else [part]
            parts += (aggregated(graph, x) if isinstance(x, Run) else x for x in pieces)
    return parts


def _by_operator(run: Run) -> Iterator[Run]:
    """An operator keeps the steps that it was opened into, and the views that it alone reads."""
    readers, owners = dict[Buffer, set[Operation]](), dict[Operation, list[Operation]]()
    for operation in reversed(run.operations):
        owner, *others = readers.get(operation.result, ()) or [operation]
        is_part = operation.name.startswith(f"{owner.name}/") or is_copy(operation.primitive)
        if others or not is_part or operation.result in run.live:
            owner = operation
        owners.setdefault(owner, []).insert(0, operation)
        for buffer in operation.inputs:
            readers.setdefault(buffer, set()).add(owner)
    for n, (owner, operations) in enumerate(reversed(owners.items())):
        yield replace(run, operations=operations, live={owner.result}, notes=() if n else run.notes)


def _runs(graph: Graph, bindings: Sequence[relax.Binding]) -> list[Run | relax.Var]:
    """A block's runs, with the padded rows of its results set to 0 if the user has declared them."""
    runs = list[Run | relax.Var]()
    for run in sorted_into_runs(graph, bindings):
        runs += [_run_of(graph, run)] if graph.is_fusible(run[0]) else [each.var for each in run]
    operations = [each for run in runs if isinstance(run, Run) for each in run.operations]
    if not (zeroed := with_rows_zeroed(operations, graph.tensors)):
        return runs
    read_later = set[Buffer]()
    for n, run in reversed(list(enumerate(runs))):
        if isinstance(run, Run):
            own = {new.result: new for each in run.operations for new in zeroed.get(each, [each])}
            live = {*run.live, *read_later.intersection(own)}
            runs[n] = Run(kept := in_order(own, live), live)
            read_later.update(buffer for each in kept for buffer in each.inputs)
    return runs
