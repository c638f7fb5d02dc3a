"""The pass that plans, schedules and stitches micro-graphs into kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import tvm
from tvm import relax

from apollo_tvm.codegen.buffers import size_expression
from apollo_tvm.compiler.kernels import Argument, KernelCall, KernelTable
from apollo_tvm.compiler.lines import LinesTable, walks_lines
from apollo_tvm.compiler.loops.close import Entry, close_loops
from apollo_tvm.compiler.own_schedules import OwnKernel, OwnSchedules
from apollo_tvm.compiler.planner import Planners
from apollo_tvm.compiler.scatter import ScatterTable, is_scatter
from apollo_tvm.compiler.tied import Panels, gathering_from, panels_by_source
from apollo_tvm.cost.model import CostModel
from apollo_tvm.errors import FIX_SHAPES, ModelError
from apollo_tvm.frontend.sizes.conditions import CHECK_SIZES
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.options import Options
from apollo_tvm.plan.describe import as_scheduled_by, describe_fallback, describe_launch
from apollo_tvm.plan.packing import pack
from apollo_tvm.plan.sizes import typical_sizes
from apollo_tvm.plan.stages import stages_of
from apollo_tvm.plan.stitching import Group, Stitcher
from apollo_tvm.runtime.plan import OURS, PLAN, Kernel, Plan
from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.targets.target import Target
from relay_passes import Backend
from relay_passes.bindings import (
    all_bindings,
    as_constant,
    entry_functions,
    known_shape,
    module_bindings,
    op_name,
    packed_name,
    rewrite_blocks,
)
from relay_passes.effects import AFTER, FRESH_KEYS, IDENTITY, UPDATED
from relay_passes.expr.index import Size
from relay_passes.expr.scalar import Buffer
from relay_passes.extract import fusible
from relay_passes.loops import Loop
from relay_passes.micrograph import calls_micro_graph, read_micro_graphs
from relay_passes.operations import Tensors
from relay_passes.refusal import Refusal

_RUN_BY_THE_VM = ("reshape", "shape_to_tensor", "tensor_to_shape")
_BOOKKEEPING = ("shape_of", "null_value", IDENTITY, CHECK_SIZES, FRESH_KEYS, AFTER, UPDATED)


_Planned = tuple[Stitcher, CostModel, dict[Group, Scheduled]]
Launched = Callable[[Computation | None, Sequence[Size]], None]
"""Sees each kernel of the plan in turn: what it computes, if that is MDHs, and its size arguments."""


def FuseKernels(
    target: Target,
    options: Options,
    planners: Planners,
    launched: Launched | None = None,
    staged: bool = False,
) -> tvm.transform.Pass:
    """Replace micro-graphs by calls of scheduled kernels, and record the plan in the module.

    `staged` leaves the kernels as Layer I wrote them, for the stitching passes.
    """

    def fuse(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        driver = _Driver(module, target, options, planners, KernelTable(target, staged))
        driver.plan_ahead()
        fused = relax.transform.DeadCodeElimination()(rewrite_blocks(driver.builder, driver.rewrite))
        if driver.shapeless:
            raise ModelError(f"cannot infer the shape of {', '.join(driver.shapeless)}; {FIX_SHAPES}")
        driver.own.check_all_used()
        may_join = target.runs_loops_in_turn and not staged
        fused, entries = close_loops(fused, driver.entries, driver.table.functions, may_join)
        for entry in entries if launched else ():
            launched(entry.computation, entry.sizes)  # type: ignore[misc]
        used = {entry.kernel.name for entry in entries}
        fused.update(tvm.IRModule({name: f for name, f in driver.table.functions.items() if name in used}))
        return fused.with_attr(PLAN, Plan(tuple(entry.kernel for entry in entries)).to_json())

    return tvm.transform.module_pass(fuse, 0, "FuseKernels")


def is_partitioned(module: tvm.IRModule) -> bool:
    """A module in which nothing can fuse counts too."""
    bindings = module_bindings(module)
    return any(calls_micro_graph(module, each.value) for each in bindings) or not any(
        (_is_left_to_legalize(each) and known_shape(each.var) is not None)
        or not isinstance(fusible(module, each, Tensors(), Backend()), Refusal)
        for each in bindings
    )


def _is_left_to_legalize(binding: relax.Binding) -> bool:
    name = op_name(binding.value)
    return name not in (None, *_RUN_BY_THE_VM) and binding.value.op.get_attr("FLegalize") is not None


def backend_of(target: Target) -> Backend:
    return Backend(recompute_pays=target.prior().recompute_pays)


class _Driver:
    def __init__(
        self,
        module: tvm.IRModule,
        target: Target,
        options: Options,
        planners: Planners,
        table: KernelTable,
    ) -> None:
        self.table, self.builder = table, relax.BlockBuilder(module)
        self.own = OwnSchedules(options.schedules, target, self.builder)
        self.entries: list[Entry] = []
        self.shapeless: list[str] = []
        self._scatters = ScatterTable(target, table.functions)
        self._lines = LinesTable(target, table.functions)
        self._module, self._target, self._backend = module, target, backend_of(target)
        self._layers, self._planners = options.layers, planners
        self._tensors = Tensors()
        self._tensors.sizes |= typical_sizes(module)
        self._packed: dict[Packing, relax.Expr] = {}
        self._panels: dict[Argument, Packing] = {}
        self._planned: dict[relax.Var, _Planned] = {}
        self._tied: dict[Buffer, Panels] = {}
        self._partials: dict[Buffer, relax.Var] = {}
        self._function_of = {
            binding.var: str(name.name_hint)
            for name, function in entry_functions(module)
            for binding in all_bindings(function.body)
        }

    def plan_ahead(self) -> None:
        """An embedding's gather comes many blocks before the product whose panels it can read."""
        for _, function in entry_functions(self._module):
            for run, needed in (each for block in function.body.blocks for each in self._runs(block)):
                if needed is not None:
                    self._planned[run[0].var] = self._plan(run, needed)

    def rewrite(self, block: relax.BindingBlock) -> list[relax.BindingBlock]:
        bindings: list[relax.Binding] = []
        for run, needed in self._runs(block):
            bindings += map(self._left_to_tvm, run) if needed is None else self._fused(run, needed)
        return [type(block)(bindings)]

    def _runs(
        self, block: relax.BindingBlock
    ) -> Iterator[tuple[list[relax.Binding], list[relax.Var] | None]]:
        """Those of micro-graphs come with the variables that are needed afterwards."""
        calls = {b.var for b in block.bindings if calls_micro_graph(self._module, b.value)}

        def is_ours(binding: relax.Binding) -> bool:
            return getattr(binding.value, "tuple_value", binding.var) in calls

        runs = [(ours, list(run)) for ours, run in itertools.groupby(block.bindings, is_ours)]
        last_use = {
            v: n for n, (_, run) in enumerate(runs) for b in run for v in relax.analysis.free_vars(b.value)
        }
        for n, (ours, run) in enumerate(runs):
            needed = [
                b.var for b in run if last_use.get(b.var, n) > n or not isinstance(b.var, relax.DataflowVar)
            ]
            yield run, needed if ours else None

    def _left_to_tvm(self, binding: relax.Binding) -> relax.Binding:
        if is_scatter(binding.value) or walks_lines(binding.value):
            table = self._scatters if is_scatter(binding.value) else self._lines
            binding, kernel = table.call(binding, self._tensors)
            self._record(kernel, binding)
        elif loop := Loop.of(binding.value):
            place = Kernel("loop", (), function=self._function_of[binding.var])
            self.entries.append(Entry(place, loop=str(loop.body.name_hint)))
        elif (
            isinstance(binding.value, relax.Call)
            and (packed_name(binding.value) or op_name(binding.value)) not in _BOOKKEEPING
        ):
            if _is_left_to_legalize(binding):
                self.shapeless.append(f"{op_name(binding.value)} {binding.var.name!r}")
            why = fusible(self._module, binding, self._tensors, self._backend)
            why = why if isinstance(why, Refusal) else Refusal("opaque", "it lies outside every sub-graph")
            self._record(describe_fallback(self._module, binding, why), binding)
        return binding

    def _plan(self, bindings: Sequence[relax.Binding], needed: Sequence[relax.Var]) -> _Planned:
        graphs = read_micro_graphs(self._module, bindings, self._tensors)
        live = {self._tensors.buffer(variable) for variable in needed}
        planner = self._planners.of(
            stages := stages_of(graphs, self._target, live if self._layers >= 2 else None)
        )
        stitcher = Stitcher(stages, live, planner.tiler)
        if self._layers >= 2:
            stitcher.stitch()
        lowered = self._lowered(stitcher, planner.chooser.settle(stitcher))
        self._tied = panels_by_source(lowered.values()) | self._tied
        return stitcher, planner.cost, lowered

    def _fused(
        self, bindings: Sequence[relax.Binding], needed: Sequence[relax.Var]
    ) -> Iterator[relax.Binding]:
        is_planned = bindings[0].var in self._planned  # unless it is in a branch
        stitcher, cost, lowered = (
            self._planned.pop(bindings[0].var) if is_planned else self._plan(bindings, needed)
        )
        lowered = self._with_tied_weights_once(lowered)
        pending = (
            pack(list(lowered), self._target, cost) if self._layers >= 3 else [[group] for group in lowered]
        )
        pending.reverse()
        while pending:
            branches = pending.pop()
            tilings = [branch.tiling for branch in branches]
            call = self.table.call(tilings, [lowered[branch] for branch in branches])
            if isinstance(call, Refusal):
                pending += [branches[len(branches) // 2 :], branches[: len(branches) // 2]]
                continue
            kernel = describe_launch(call.name, call.launch, branches, stitcher.refusals, self._tensors, cost)
            computation = Computation(tuple(s.mdh for b in branches for s in b.stages), tuple(call.outputs))
            if isinstance(own := self.own.kernel(call.name, computation), OwnKernel):
                kernel = as_scheduled_by(kernel, own.scheduler, str(own.function.name_hint))
                self._record(kernel, bindings[0], computation, computation.sizes)
                yield from self.own.bindings(own, computation, self._operand)
            else:
                kernel = replace(kernel, scheduled_by=f"{OURS} ({own})") if own else kernel
                self._record(
                    kernel, bindings[0], computation, [a for a in call.arguments if isinstance(a, Size)]
                )
                yield from self._bindings(call)

    def _record(
        self,
        kernel: Kernel,
        at: relax.Binding,
        computation: Computation | None = None,
        sizes: Sequence[Size] = (),
    ) -> None:
        self.entries.append(Entry(replace(kernel, function=self._function_of[at.var]), computation, sizes))

    def _lowered(self, stitcher: Stitcher, groups: list[Group]) -> dict[Group, Scheduled]:
        """Upward feedback: a group that a lower layer refuses is split, and tried again."""
        lowered = {}
        pending = groups[::-1]
        while pending:
            group = pending.pop()
            result = self.table.lower(group.tiling)
            if isinstance(result, Refusal):
                pending += stitcher.split(group, result)[::-1]
            else:
                lowered[group] = result
        return lowered

    def _with_tied_weights_once(self, lowered: dict[Group, Scheduled]) -> dict[Group, Scheduled]:
        for group, scheduled in lowered.items():
            if panels := {each: self._tied[each] for each in scheduled.inputs if each in self._tied}:
                self._panels |= {each.buffer: each.packing for each in panels.values()}
                tiling = gathering_from(group.tiling, panels)
                if not isinstance(result := self.table.lower(tiling), Refusal):
                    group.tiling, lowered[group] = tiling, result
        return lowered

    def _bindings(self, kernel: KernelCall) -> Sequence[relax.Binding]:
        results = [self._operand(buffer) for buffer in kernel.outputs]
        operands = [self._operand(argument) for argument in kernel.arguments]
        call = relax.call_dps_packed(kernel.name, operands, [result.ty for result in results])
        if len(results) == 1:
            return [relax.VarBinding(results[0], call)]
        whole = relax.DataflowVar("results", relax.TupleType([result.ty for result in results]))
        picks = (relax.VarBinding(result, relax.TupleGetItem(whole, n)) for n, result in enumerate(results))
        return [relax.VarBinding(whole, call), *picks]

    def _operand(self, argument: Argument) -> relax.Expr:
        if isinstance(argument, Size):
            return argument.variable
        argument = self._panels.get(argument, argument)
        if isinstance(argument, Packing):
            if argument not in self._packed:
                arrays = {b: self._tensors.tensor(b).value.numpy() for b in argument.sources}
                self._packed[argument] = as_constant(argument.array(arrays))
            return self._packed[argument]
        if argument in self._tensors:
            return self._tensors.tensor(argument)
        if argument not in self._partials:
            size = size_expression(argument.size, lambda size: size.variable)
            self._partials[argument] = relax.DataflowVar("partial", relax.TensorType([size], argument.dtype))
        return self._partials[argument]
