"""Scan and Loop. A few fixed steps are unrolled, and then fuse like any other nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.counters import Counting, counter_like, counting_of, step_and_condition
from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.loop import at_step, emit_loop
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index, as_index, least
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
        range(x.ty.ndim)[a]
        for a, x in zip(per_tensor("scan_input_axes", len(sequences)), sequences, strict=True)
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
    order.insert(range(stack.ty.ndim)[axis], 0)
    return R.permute_dims(R.flip(stack, 0) if backward else stack, order)


def _looped(
    node: Node, count: Index, states: Sequence[Expr], step: Any, ends_early: bool = False
) -> list[Expr]:
    def bounded(at: Index, before: Sequence[Expr]) -> Any:
        with node.facts.in_step(at, count):
            return step(at, before)

    return emit_loop(node.builder, node.derived, count, states, bounded, ends_early)


def _loop(node: Node) -> Expr:
    """As in ONNX Runtime, the body's condition ends it even if it has none among its inputs."""
    limit, states = node.optional(0), node.inputs[2:]
    body, true = node.attrs["body"], relax.const(True, "bool")
    given = true if node.optional(1) is None else node.inputs[1]
    is_counted = is_constant(given) and _known(given) and _stays_true(body)

    def run(at: Index, before: Sequence[Expr]) -> list[Expr]:
        return node.importer.run(body, [*step_and_condition(node, at), *before])

    def unrolled() -> list[Expr]:
        going, made = given, list(states)
        rows: list[list[Expr]] = []
        while (limit is None or len(rows) < _known(limit)) and _known(going):
            if len(rows) >= min(MOST_STEPS, MOST_NODES // max(len(body.node), 1)):
                raise NotImplementedError("it takes too many steps to be unrolled")
            going, *made = run(as_index(len(rows)), made[: len(states)])
            going = true if is_counted else going
            rows.append(made[len(states) :])
        if not rows:
            raise NotImplementedError("it takes no step")
        return [*made[: len(states)], *(stacked(steps, 0) for steps in zip(*rows, strict=True))]

    def looped() -> list[Expr]:
        def step(at: Index, before: Sequence[Expr]) -> list[Expr]:
            going, *made = run(at, before[1:])
            return [R.reshape(going, []), *made]

        count = _step_count(node, limit)
        if not is_counted and (counting := counting_of(node)):
            return _counted(node, counting, count, run)
        if is_counted:
            return _looped(node, count, states, lambda at, before: run(at, before)[1:])
        return _looped(node, count, [R.reshape(given, []), *states], step, ends_early=True)[1:]

    most = max(_known(limit), 0) if is_constant(limit) else None
    return results(
        *_either(node, most if most is None or is_counted else min(most, MOST_STEPS), unrolled, looped)
    )


def _counted(
    node: Node, counting: Counting, limit: Index, run: Callable[[Index, Sequence[Expr]], list[Expr]]
) -> list[Expr]:
    """A counter is no state: each step knows it as a length."""
    states, counters = node.inputs[2:], counting.counters
    steps = counting.steps if limit.value == MAX_ELEMENTS else least(counting.steps, limit)
    count, carried = node.derived.named(steps), [n for n in range(len(states)) if n not in counters]

    def all_states(at: Index, others: Sequence[Expr]) -> list[Expr]:
        known = {
            n: counter_like(node, states[n], first + at * stride) for n, (first, stride) in counters.items()
        }
        return [each for _, each in sorted((known | dict(zip(carried, others, strict=True))).items())]

    def step(at: Index, before: Sequence[Expr]) -> list[Expr]:
        made = run(at, all_states(at, before))[1:]
        return [*(made[n] for n in carried), *made[len(states) :]]

    has_work = len(node.attrs["body"].output) > 1 + len(counters)
    last = _looped(node, count, [states[n] for n in carried], step) if has_work else []
    return [*all_states(count, last[: len(carried)]), *last[len(carried) :]]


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


def _concat_from_stack(node: Node) -> Expr | None:
    """Of a sequence that `with_stacked_sequences` has made a tensor."""
    if not isinstance((stack := node.inputs[0]).ty, relax.TensorType):
        return None
    keeps = node.attrs.get("new_axis", 0)
    axis = range(stack.ty.ndim - (not keeps))[node.attrs["axis"]]
    moved = node.builder.emit(_laid_out(stack, axis, 0))
    if keeps:
        return moved
    shape = shape_of(moved)
    return views.reshape(
        node.builder, moved, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]]
    )


CONTROL: dict[str, Converter] = {
    "Scan": _scan,
    "Loop": _loop,
    "ConcatFromSequence": _concat_from_stack,
    "OptionalHasElement": lambda node: None if node.optional(0) is not None else relax.const(False),
}
