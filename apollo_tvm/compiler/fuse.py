"""The pass that has each sub-graph planned, and puts the calls of its kernels in its place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tvm
from tvm import relax

from apollo_tvm.compiler.planner import Hooks, Planned, Planner
from apollo_tvm.errors import FIX_SHAPES, InputError, ModelError
from apollo_tvm.frontend.sizes.conditions import CHECK_SIZES
from apollo_tvm.lower.kernels import Argument, KernelCall, KernelTable
from apollo_tvm.lower.lines import LinesTable
from apollo_tvm.lower.loops.close import Entry, close_loops
from apollo_tvm.lower.numbers import Numbers
from apollo_tvm.lower.own_schedules import OwnKernel, OwnSchedules
from apollo_tvm.lower.packed_rows import listing_kernel, sizes_of
from apollo_tvm.lower.scatter import ScatterTable
from apollo_tvm.lower.tied import Panels, gathering_from, panels_by_source
from apollo_tvm.lower.weights import PackedWeights
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.options import Options
from apollo_tvm.plan.describe import as_scheduled_by, describe_fallback, describe_launch, describe_listing
from apollo_tvm.plan.sizes import typical_sizes
from apollo_tvm.plan.stitching import Group
from apollo_tvm.runtime.plan import OURS, PLAN, Kernel, Launch, Plan
from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.targets.target import Target
from relay_passes import Backend
from relay_passes.aggregate import Part, SubGraph, parts_of
from relay_passes.bindings import (
    all_bindings,
    as_constant,
    dps_packed_name,
    entry_functions,
    known_shape,
    module_bindings,
    op_name,
    packed_name,
    rewrite_blocks,
)
from relay_passes.effects import AFTER, FRESH_KEYS, IDENTITY, REMEMBER, UPDATED
from relay_passes.expr.index import Size
from relay_passes.expr.parse import size_expression
from relay_passes.expr.scalar import Buffer
from relay_passes.graph import Graph
from relay_passes.micrograph import calls_micro_graph
from relay_passes.needed.declared import MasksNothing
from relay_passes.needed.packed import Packed, RowPacking
from relay_passes.nodes import Loop, ScatterNode, WalkNode
from relay_passes.refusal import Refusal

_RUN_BY_THE_VM = ("reshape", "shape_to_tensor", "tensor_to_shape")
_BOOKKEEPING = ("shape_of", "null_value", IDENTITY, CHECK_SIZES, FRESH_KEYS, AFTER, UPDATED, REMEMBER)


def FuseKernels(
    target: Target, options: Options, hooks: Hooks | None = None, staged: bool = False
) -> tvm.transform.Pass:
    """Replace sub-graphs by calls of scheduled kernels, and record the plan in the module.

    `staged` leaves the kernels as Layer I wrote them, for the stitching passes.
    """

    def fuse(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        graph = Graph(
            relax.transform.ToNonDataflow()(module),
            backend_of(target, options, staged),
            typical_sizes(module),
        )
        driver = _Driver(graph, target, options, KernelTable(target, staged), given := hooks or Hooks())
        driver.plan(
            [block for _, function in entry_functions(graph.module) for block in function.body.blocks]
        )
        fused = relax.transform.DeadCodeElimination()(rewrite_blocks(driver.builder, driver.rewrite))
        if driver.shapeless:
            raise ModelError(f"cannot infer the shape of {', '.join(driver.shapeless)}; {FIX_SHAPES}")
        driver.own.check_all_used()
        cores = target.threads if target.runs_loops_in_turn and not staged else None
        fused, entries = close_loops(
            fused, _still_launched(fused, driver.entries), driver.table.functions, cores
        )
        if given.launch:
            for entry in entries:
                given.launch(entry.computation, entry.sizes)
        used = {entry.kernel.name for entry in entries}
        fused.update(tvm.IRModule({name: f for name, f in driver.table.functions.items() if name in used}))
        return fused.with_attr(PLAN, Plan(tuple(entry.kernel for entry in entries)).to_json())

    return tvm.transform.module_pass(fuse, 0, "FuseKernels")


def _still_launched(fused: tvm.IRModule, entries: Sequence[Entry]) -> list[Entry]:
    """An operator may take a tensor only for its shape. A kernel that computes no other is dead code."""
    bindings = module_bindings(fused)
    calls, alive = Counter(dps_packed_name(each.value) for each in bindings), {each.var for each in bindings}
    dropped = Counter(each.kernel.name for each in entries) - calls
    return [e for e in entries if e.call is None or e.call in alive or e.kernel.name not in dropped]


def is_partitioned(module: tvm.IRModule) -> bool:
    """Whether it has micro-graphs, or else nothing that could be part of one."""
    bindings, graph = module_bindings(module), Graph(module)
    return any(calls_micro_graph(module, each.value) for each in bindings) or not any(
        (_is_left_to_legalize(each) and known_shape(each.var) is not None) or graph.is_fusible(each)
        for each in bindings
    )


def _is_left_to_legalize(binding: relax.Binding) -> bool:
    name = op_name(binding.value)
    return name not in (None, *_RUN_BY_THE_VM) and binding.value.op.get_attr("FLegalize") is not None


def backend_of(target: Target, options: Options | None = None, staged: bool = False) -> Backend:
    """Rows are not packed for a user's own schedules or stitching, which expect plain tile loops."""
    options = options or Options()
    packs_rows = target.packs_rows and not staged and not options.schedules
    return Backend(
        recompute_pays=target.prior().recompute_pays,
        skips_work=options.skip_work,
        packs_rows=packs_rows,
        fuses=options.layers > 0,
    )


class _Driver:
    def __init__(
        self, graph: Graph, target: Target, options: Options, table: KernelTable, hooks: Hooks
    ) -> None:
        self.table, self.builder = table, relax.BlockBuilder(graph.module)
        self.own = OwnSchedules(options.schedules, target, self.builder)
        self.entries: list[Entry] = []
        self.shapeless: list[str] = []
        self._scatters = ScatterTable(target, table.functions)
        self._lines = LinesTable(target, table.functions)
        self._graph, self._tensors, self._planner = (
            graph,
            graph.tensors,
            Planner(target, options, table, hooks),
        )
        self._packed = hooks.packed or PackedWeights()
        self._panels: dict[Argument, Packing] = {}
        self._parts: dict[relax.Var, list[Part]] = {}
        """Of each block, by its first variable."""
        self._planned: dict[SubGraph, Planned] = {}
        self._tied: dict[Buffer, Panels] = {}
        self._partials: dict[Buffer, relax.Var] = {}
        self._function = ""
        self._function_of = {
            binding.var: str(name.name_hint)
            for name, function in entry_functions(graph.module)
            for binding in all_bindings(function.body)
        }

    def plan(self, blocks: Sequence[relax.BindingBlock]) -> None:
        """Plan blocks together, since a gather may come long before the product whose panels it reads."""
        try:
            parts = {each.bindings[0].var: parts_of(self._graph, each) for each in blocks if each.bindings}
        except MasksNothing as error:
            raise InputError(str(error)) from None
        planned = self._planner.plan([p for each in parts.values() for p in each if isinstance(p, SubGraph)])
        for each in planned.values():
            self._tied = panels_by_source(each.lowered.values()) | self._tied
        self._parts |= parts
        self._planned |= planned

    def rewrite(self, block: relax.BindingBlock) -> list[relax.BindingBlock]:
        old, bindings = {each.var: each for each in block.bindings}, list[relax.Binding]()
        if (first := next(iter(old), None)) is None:
            return []
        if first not in self._parts:  # it is in a branch
            self.plan([block])
        self._function = self._function_of[first]
        for part in self._parts.pop(first):
            if isinstance(part, SubGraph):
                first_kernel = len(self.entries)
                bindings += self._fused(self._planned.pop(part), part.packed)
                for entry in self.entries[first_kernel:][:1]:
                    self.entries[first_kernel] = replace(
                        entry, kernel=replace(entry.kernel, skipped=tuple(part.notes))
                    )
            else:
                bindings += (
                    self._listing(part) if isinstance(part, RowPacking) else [self._unfused(old[part])]
                )
        return [relax.BindingBlock(bindings)]

    def _unfused(self, binding: relax.Binding) -> relax.Binding:
        node = self._graph.node(binding)
        if isinstance(node, ScatterNode):
            binding, kernel = self._scatters.call(node, binding, self._tensors)
            self._record(kernel)
        elif isinstance(node, WalkNode):
            binding, kernel = self._lines.call(node, binding, self._tensors)
            self._record(kernel)
        elif isinstance(node, Loop):
            place = Kernel("loop", (), function=self._function)
            self.entries.append(Entry(place, loop=str(node.body.name_hint)))
        elif (
            isinstance(binding.value, relax.Call)
            and (packed_name(binding.value) or op_name(binding.value)) not in _BOOKKEEPING
        ):
            if _is_left_to_legalize(binding):
                self.shapeless.append(f"{op_name(binding.value)} {binding.var.name!r}")
            why = node if isinstance(node, Refusal) else Refusal("opaque", "it lies outside every sub-graph")
            self._record(describe_fallback(self._graph.module, binding, why))
        return binding

    def _listing(self, packing: RowPacking) -> Sequence[relax.Binding]:
        name, sizes = f"real_rows_{len(self.table.functions)}", sizes_of(packing)
        self.table.functions[name] = listing_kernel(packing).with_attr("global_symbol", name)
        launch = Launch(len(sizes), (packing.kept.dtype,), tuple(each.dtype for each in packing.tables))
        self._record(describe_listing(name, launch, packing, self._tensors))
        return self._bindings(KernelCall(name, launch, [*sizes, packing.kept], packing.tables), None)

    def _fused(self, planned: Planned, packed: Packed | None) -> Iterator[relax.Binding]:
        stitcher, cost, lowered = (
            planned.stitcher,
            planned.cost,
            self._with_tied_weights_once(planned.lowered),
        )
        pending = self._planner.launches(planned, list(lowered))[::-1]
        while pending:
            branches = pending.pop()
            tilings = [branch.tiling for branch in branches]
            call = self.table.call(tilings, [lowered[branch] for branch in branches], packed)
            if isinstance(call, Refusal):
                pending += [branches[len(branches) // 2 :], branches[: len(branches) // 2]]
                continue
            kernel = describe_launch(call.name, call.launch, branches, stitcher.refusals, self._tensors, cost)
            computation = Computation(tuple(s.mdh for b in branches for s in b.stages), tuple(call.outputs))
            own = None if packed else self.own.kernel(call.name, computation)
            if isinstance(own, OwnKernel):
                kernel = as_scheduled_by(kernel, own.scheduler, str(own.function.name_hint))
                self._record(kernel, computation, computation.sizes)
                yield from self.own.bindings(own, computation, self._operand)
            else:
                kernel = replace(kernel, scheduled_by=f"{OURS} ({own})") if own else kernel
                self._record(kernel, computation, [a for a in call.arguments if isinstance(a, Size)])
                bindings = self._bindings(call, packed)
                self.entries[-1] = replace(self.entries[-1], call=bindings[0].var)
                yield from bindings

    def _record(
        self, kernel: Kernel, computation: Computation | None = None, sizes: Sequence[Size] = ()
    ) -> None:
        self.entries.append(Entry(replace(kernel, function=self._function), computation, sizes))

    def _with_tied_weights_once(self, lowered: dict[Group, Scheduled]) -> dict[Group, Scheduled]:
        for group, scheduled in lowered.items():
            if panels := {each: self._tied[each] for each in scheduled.inputs if each in self._tied}:
                self._panels |= {each.buffer: each.packing for each in panels.values()}
                tiling = gathering_from(group.tiling, panels)
                if not isinstance(result := self.table.lower(tiling), Refusal):
                    group.tiling, lowered[group] = tiling, result
        return lowered

    def _bindings(self, kernel: KernelCall, packed: Packed | None) -> Sequence[relax.Binding]:
        results = [self._operand(buffer, packed) for buffer in kernel.outputs]
        operands = [self._operand(argument) for argument in kernel.arguments]
        call = relax.call_dps_packed(kernel.name, operands, [result.ty for result in results])
        if len(results) == 1:
            return [relax.VarBinding(results[0], call)]
        whole = relax.Var("results", relax.TupleType([result.ty for result in results]))
        picks = (relax.VarBinding(result, relax.TupleGetItem(whole, n)) for n, result in enumerate(results))
        return [relax.VarBinding(whole, call), *picks]

    def _operand(self, argument: Argument, packed: Packed | None = None) -> relax.Expr:
        if isinstance(argument, Size):
            return argument.variable
        argument = self._panels.get(argument, argument)
        if isinstance(argument, Packing):
            return self._packed.constant(argument, {b: self._tensors.tensor(b) for b in argument.sources})
        if isinstance(argument, Numbers):
            return as_constant(np.array([each.value for each in argument.values], argument.dtype))
        if argument in self._tensors:
            return self._tensors.tensor(argument)
        if argument not in self._partials:
            size = size_expression(packed.room(argument) if packed else argument.size)
            self._partials[argument] = relax.Var("partial", relax.TensorType([size], argument.dtype))
        return self._partials[argument]
