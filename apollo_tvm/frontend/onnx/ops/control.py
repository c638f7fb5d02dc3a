"""Scan and Loop. A few fixed steps are unrolled, and then fuse like any other nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.ops.loop import at_step, emit_loop
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_of, size_tensor
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index, as_index
from relay_passes.limits import MAX_ELEMENTS

FEW_NODES = 64  # up to here the steps are unrolled
MOST_STEPS, MOST_NODES = 1024, 2000  # and up to here, if a body can be imported only for each step apart


def stacked(steps: Sequence[Expr], axis: int) -> Expr:
    return R.concat([R.expand_dims(each, axis) for each in steps], axis)


def _either(
    node: Node, count: int | None, unrolled: Callable[[], list[Expr]], looped: Callable[[], list[Expr]]
) -> list[Expr]:
    body: onnx.GraphProto = node.attrs["body"]
    nodes = (count or 0) * max(len(body.node), 1)
    if count is not None and not (0 < count <= MOST_STEPS and nodes <= MOST_NODES):
        return looped()
    if count is not None and nodes <= FEW_NODES:
        return node.importer.first_that_works(unrolled, looped)
    return node.importer.first_that_works(looped, unrolled)


def _scan(node: Node) -> Expr:
    body, carried = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    states, sequences, builder = node.inputs[:carried], node.inputs[carried:], node.builder

    def per_tensor(name: str, count: int) -> Sequence[int]:
        return node.attrs.get(name) or [0] * count

    axes = [
        a % x.ty.ndim for a, x in zip(per_tensor("scan_input_axes", len(sequences)), sequences, strict=True)
    ]
    count, *others = (shape_of(x)[axis] for x, axis in zip(sequences, axes, strict=True))
    for other in others:
        require_equal(builder, other, count, node.title)
    scanned = list(zip(sequences, axes, per_tensor("scan_input_directions", len(sequences)), strict=True))

    def step(at: Index, before: Sequence[Expr]) -> list[Expr]:
        items = [at_step(builder, x, axis, count - 1 - at if back else at) for x, axis, back in scanned]
        return node.importer.run(body, [*before, *items])

    def unrolled() -> list[Expr]:
        if count.value is None:
            raise NotImplementedError("the number of steps is not fixed")
        made, rows = list(states), []
        for at in range(count.value):
            made = step(as_index(at), made[:carried])
            rows.append(made[carried:])
        return [*made[:carried], *(stacked(steps, 0) for steps in zip(*rows, strict=True))]

    made = _either(node, count.value, unrolled, lambda: _looped(node, count, states, step))
    stacks = list(map(builder.normalize, made[carried:]))
    layouts = (per_tensor(f"scan_output_{what}", len(stacks)) for what in ("axes", "directions"))
    return results(*made[:carried], *(_laid_out(*each) for each in zip(stacks, *layouts, strict=True)))


def _laid_out(stack: Expr, axis: int, backward: int) -> Expr:
    order = list(range(1, stack.ty.ndim))
    order.insert(axis % stack.ty.ndim, 0)
    return R.permute_dims(R.flip(stack, 0) if backward else stack, order)


def _looped(
    node: Node, count: Index, states: Sequence[Expr], step: Any, ends_early: bool = False
) -> list[Expr]:
    with node.importer.may_not_run():
        return emit_loop(node.builder, node.derived, count, states, step, ends_early)


def _loop(node: Node) -> Expr:
    """With no condition as an input, the body's is passed on but ends nothing."""
    limit, given, states, builder = node.optional(0), node.optional(1), node.inputs[2:], node.builder
    body, true = node.attrs["body"], relax.const(True, "bool")
    most = max(_known(limit), 0) if is_constant(limit) else None

    def unrolled() -> list[Expr]:
        going, made = true if given is None else given, list(states)
        rows: list[list[Expr]] = []
        while len(rows) != (_known(limit) if limit is not None else -1) and (given is None or _known(going)):
            if len(rows) >= min(MOST_STEPS, MOST_NODES // max(len(body.node), 1)):
                raise NotImplementedError("it takes too many steps to be unrolled")
            going, *made = node.importer.run(
                body, [relax.const(len(rows), "int64"), going, *made[: len(states)]]
            )
            rows.append(made[len(states) :])
        if not rows:
            raise NotImplementedError("it takes no step")
        return [*made[: len(states)], *(stacked(steps, 0) for steps in zip(*rows, strict=True))]

    def looped() -> list[Expr]:
        def run(at: Index, going: Expr, before: Sequence[Expr]) -> list[Expr]:
            return node.importer.run(body, [size_tensor(builder, np.array(at, object)), going, *before])

        def step(at: Index, before: Sequence[Expr]) -> list[Expr]:
            going, *made = run(at, before[0] if given is None else true, before[1:])
            return [R.reshape(going, []), *made]

        count = _step_count(node, limit)
        if (given is None or (is_constant(given) and _known(given))) and _stays_true(body):
            return _looped(node, count, states, lambda at, before: run(at, true, before)[1:])
        first = true if given is None else R.reshape(given, [])
        return _looped(node, count, [first, *states], step, ends_early=given is not None)[1:]

    return results(
        *_either(node, most if most is None or given is None else min(most, MOST_STEPS), unrolled, looped)
    )


def _stays_true(body: onnx.GraphProto) -> bool:
    """As exporters write a `for` loop: the condition is handed on, or is a constant."""
    name = body.output[0].name
    for node in reversed(body.node):
        if name in node.output and node.op_type in ("Identity", "Cast"):
            name = node.input[0]
        elif name in node.output and node.op_type == "Constant" and node.attribute[0].name == "value":
            return bool(onnx.numpy_helper.to_array(node.attribute[0].t).all())
    return bool(name == body.input[1].name)


def _step_count(node: Node, limit: Expr | None) -> Index:
    """No loop lives to take as many steps as a tensor may have elements."""
    if limit is None or is_constant(limit):
        return as_index(MAX_ELEMENTS if limit is None else min(max(_known(limit), 0), MAX_ELEMENTS))
    if (lengths := node.lengths(0)) and lengths[0].never_negative:
        return lengths[0]

    def rule(_: Any, given: Sequence[Any]) -> Any:
        return [tirx.min(tirx.max(given[0], 0), tirx.const(MAX_ELEMENTS, "int64"))], []

    return node.computed_lengths(rule, "a number of steps", limit)[0]


def _known(value: Any) -> int:
    if not is_constant(value):
        raise NotImplementedError("the number of steps depends on the inputs")
    return int(value.value.numpy().item())


CONTROL: dict[str, Converter] = {
    "Scan": _scan,
    "Loop": _loop,
    "OptionalHasElement": lambda node: None if node.optional(0) is not None else relax.const(False),
}
