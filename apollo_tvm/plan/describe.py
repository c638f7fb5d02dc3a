"""Write the planner's decisions down as a plan."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax

from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.traffic import bytes_moved
from apollo_tvm.mdh.canonical import Form, form_of
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.mdh.notation import notation
from apollo_tvm.plan.stages import Stage
from apollo_tvm.plan.stitching import Group
from apollo_tvm.runtime.plan import HIT, TVM, Boundary, Kernel, Launch, Operator, StageReport
from apollo_tvm.schedule.function import ScatterSchedule
from apollo_tvm.schedule.layout import TiledStage
from relay_passes.expr.scalar import Buffer, Constant, Weight
from relay_passes.needed.packed import RowPacking
from relay_passes.nodes import LARGEST, PRODUCT, SMALLEST, SUM
from relay_passes.operations import Tensors, operator_of, plain_name
from relay_passes.refusal import Refusal

_SPLIT = Refusal("split", "partial results of a long reduction are combined in a second step")
_SCATTER = Refusal("scatter", "a scatter finds its rows at run time, so it reads stored operands")
_WALK = Refusal("lines", "a line is walked in order, so it is read from a stored operand")
_LINES = {
    LARGEST: ("topk", "the {} largest"),
    SMALLEST: ("topk", "the {} smallest"),
    SUM: ("cumsum", "the running sum"),
    PRODUCT: ("cumprod", "the running product"),
}


def describe_launch(
    name: str,
    launch: Launch,
    branches: Sequence[Group],
    refusals: Mapping[tuple[Buffer, Stage], Refusal],
    tensors: Tensors,
    cost: CostModel,
) -> Kernel:
    def label(buffer: Buffer) -> str:
        if isinstance(buffer, Weight):
            return "constant"
        return tensors.name(buffer) if buffer in tensors else "partial results"

    stages = [stage for branch in branches for stage in branch.stages]
    operations = dict.fromkeys(operation for stage in stages for operation in stage.source.operations)
    operators = [
        Operator(
            label(o.result),
            plain_name(o.operator),
            tuple(label(b) for b in o.inputs if not isinstance(b, Weight)),
        )
        for o in operations
    ]
    boundaries = {}
    for branch in branches:
        for stage, buffer in (
            (s, b) for s in branch.stages for b in s.mdh.inputs if b in branch.tiling.inputs
        ):
            why = (
                (refusals.get((buffer, stage)) or stage.source.refusals.get(buffer))
                if buffer in tensors
                else _SPLIT
            )
            if why:
                boundaries[buffer] = Boundary(label(buffer), why.code, why.detail)
    reports = []
    for tiled in (tiled for branch in branches for tiled in branch.tiling.stages):
        buffers = (*tiled.mdh.inputs, *tiled.mdh.outputs)
        labels = {b: (label(b), tensors.shape_of(b) if b in tensors else [b.size]) for b in buffers}
        reports.append(StageReport(form_of(tiled.mdh).value, *notation(tiled.mdh, labels), _tile(tiled)))
    rules = [rule for stage in stages for rule in stage.source.rules]
    rules += [rule for branch in branches for rule in _stitching_rules(branch)]
    rules += ["parallelism: independent branches share a launch"] * (len(branches) > 1)
    outputs = [buffer for branch in branches for buffer in branch.tiling.outputs]
    return Kernel(
        name=name,
        launch=launch,
        operators=tuple(dict.fromkeys(operators)),
        stages=tuple(reports),
        rules=tuple(dict.fromkeys(rules)),
        boundaries=tuple(boundaries.values()),
        outputs=tuple(map(label, outputs)),
        bytes_moved=sum(bytes_moved(branch.tiling) for branch in branches),
        bytes_written=sum(buffer.byte_count for buffer in outputs),
        estimated_seconds=cost.seconds([branch.tiling for branch in branches]),
        chosen_by=_decider(branches, cost),
        tuning=tuple(branch.tuning for branch in branches if branch.tuning),
    )


def as_scheduled_by(kernel: Kernel, scheduler: str, name: str) -> Kernel:
    """Without what only our schedule would have made true."""
    stages = tuple(replace(stage, tile="its schedule's") for stage in kernel.stages)
    unknown: dict[str, Any] = {"launch": None, "tuning": (), "estimated_seconds": 0}
    return replace(kernel, name=name, stages=stages, scheduled_by=scheduler, chosen_by=scheduler, **unknown)


def describe_fallback(module: tvm.IRModule, binding: relax.Binding, why: Refusal) -> Kernel:
    op, name = operator_of(module, binding.value), str(binding.var.name)
    inputs = tuple(str(variable.name) for variable in relax.analysis.free_vars(binding.value))
    operators = (Operator(name, plain_name(op), inputs),)
    return Kernel(op, operators, outputs=(name,), fallback=why.detail, scheduled_by=TVM)


def describe_scatter(name: str, launch: Launch, schedule: ScatterSchedule, labels: Sequence[str]) -> Kernel:
    """`labels` name the kernel's inputs, and then its result."""
    scatter, (*inputs, result) = schedule.scatter, labels
    *data, indices, updates = inputs
    start = scatter.start.value if isinstance(scatter.start, Constant) else data[0] if data else result
    tile = f"1/{schedule.owners} of {scatter.rows} rows × 1/{schedule.strips} of {scatter.columns} columns"
    stage = StageReport(
        form="scatter-add" if scatter.adds else "scatter",
        space=f"i1 < {scatter.count}, i2 < {scatter.columns}",
        mdh=f"{result} = {start}; {result}[{indices}[i1], i2] {'+' * scatter.adds}= {updates}[i1, i2]",
        tile="any updates, added atomically" if schedule.atomic else tile,
    )
    written = (scatter.updates if scatter.start is None else scatter.result).byte_count
    moved = written + sum(buffer.byte_count for buffer in scatter.inputs)
    return Kernel(
        name=name,
        launch=launch,
        operators=(Operator(result, "scatter_nd", tuple(inputs)),),
        stages=(stage,),
        boundaries=(Boundary(updates, _SCATTER.code, _SCATTER.detail),),
        outputs=(result,),
        bytes_moved=moved,
        bytes_written=written,
        estimated_seconds=moved / schedule.bytes_per_second,
    )


def describe_lines(name: str, launch: Launch, lines: Lines, source: str, result: str) -> Kernel:
    op, what = _LINES[lines.op]
    stage = StageReport(
        form="lines",
        space=f"i1 < {lines.outer}, i2 < {lines.inner}",
        mdh=f"{result}[i1, :, i2] = {what.format(lines.count)} of {source}[i1, :{lines.length}, i2]",
        tile="whole lines",
    )
    return Kernel(
        name=name,
        launch=launch,
        operators=(Operator(result, op, (source,)),),
        stages=(stage,),
        boundaries=(Boundary(source, _WALK.code, _WALK.detail),),
        outputs=(result,),
        bytes_moved=sum(buffer.byte_count for buffer in (lines.source, *lines.results)),
        bytes_written=sum(buffer.byte_count for buffer in lines.results),
    )


def describe_listing(name: str, launch: Launch, packing: RowPacking, tensors: Tensors) -> Kernel:
    source, tables = tensors.name(packing.kept), tuple(map(tensors.name, packing.tables))
    stage = StageReport(
        form="lines",
        space=f"i1 < {packing.samples}, i2 < {packing.length}",
        mdh=f"{packing.rows} = the number of tokens at which {source}[i1, i2] holds; the tables list them",
        tile="whole",
    )
    written = sum(each.byte_count for each in packing.tables)
    operators = tuple(Operator(each, "list_rows", (source,)) for each in tables)
    return Kernel(
        name, operators, (stage,), outputs=tables, bytes_moved=written, bytes_written=written, launch=launch
    )


def _decider(branches: Sequence[Group], cost: CostModel) -> str:
    if all(branch.tuning == HIT for branch in branches):
        return "tuning log"
    return "timing" if any(branch.raced for branch in branches) else cost.name


def _tile(stage: TiledStage) -> str:
    return " × ".join(f"{cut.length} of {cut.axis.extent}" for cut in stage.cuts) or "whole"


def _stitching_rules(group: Group) -> list[str]:
    reductions = (Form.X_REDUCE, Form.Y_REDUCE, Form.ALL_REDUCE)
    rules = ["halo: a tile computes the lines around its own again"] * group.tiling.has_halos
    for first, second in itertools.combinations((stage.mdh for stage in group.stages), 2):
        if not set(first.outputs).isdisjoint(second.inputs):
            forms = form_of(first), form_of(second)
            if forms[0] in reductions and not second.reduced:
                rules.append("7: reduction into element-wise or broadcast")
            elif forms[0] in reductions and forms[0] is forms[1]:
                rules.append("8: reduction into reduction")
            else:
                rules.append("tile: the consumer reads only its own tile")
        elif not set(first.inputs).isdisjoint(second.inputs):
            rules.append("tile: readers of one input share a sweep")
    return rules
