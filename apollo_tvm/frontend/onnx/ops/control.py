"""Scan and Loop, unrolled: the steps then fuse like any other nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.ops.views import take_range
from apollo_tvm.frontend.sizes.lengths import shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import as_index

MOST_STEPS = 1024
MOST_UNROLLED_NODES = 2000  # of one Scan or Loop: each takes about 10 ms to compile


def step_count(count: int | None, body: onnx.GraphProto | None = None) -> int:
    if count is None:
        raise NotImplementedError("it is unrolled, so the number of steps must be fixed")
    most = min(MOST_STEPS, MOST_UNROLLED_NODES // max(len(body.node), 1)) if body else MOST_STEPS
    if not 1 <= count <= most:
        raise NotImplementedError(f"it is unrolled, so it must take 1 to {most} steps, not {count}")
    return count


def at_step(builder: relax.BlockBuilder, x: Expr, axis: int, step: int) -> Expr:
    return builder.emit(R.squeeze(take_range(x, axis, as_index(step), as_index(step + 1)), [axis]))


def stacked(steps: Sequence[Expr], axis: int) -> Expr:
    return R.concat([R.expand_dims(each, axis) for each in steps], axis)


def _scan(node: Node) -> Expr:
    body, carried = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    states, sequences = node.inputs[:carried], node.inputs[carried:]

    def per_tensor(name: str, count: int) -> Sequence[int]:
        return node.attrs.get(name) or [0] * count

    axes = [
        a % x.ty.ndim for a, x in zip(per_tensor("scan_input_axes", len(sequences)), sequences, strict=True)
    ]
    lengths = {shape_of(x)[axis].value for x, axis in zip(sequences, axes, strict=True)}
    if len(lengths) > 1 and None not in lengths:
        raise ValueError("its sequences differ in length")
    count = step_count(None if None in lengths else lengths.pop(), body)
    scanned = list(zip(sequences, axes, per_tensor("scan_input_directions", len(sequences)), strict=True))
    rows = []
    for step in range(count):
        items = [
            at_step(node.builder, x, axis, count - 1 - step if back else step) for x, axis, back in scanned
        ]
        made = node.importer.run(body, [*states, *items])
        states = made[:carried]
        rows.append(made[carried:])
    layouts = (per_tensor(f"scan_output_{what}", len(rows[0])) for what in ("axes", "directions"))
    columns = zip(zip(*rows, strict=True), *layouts, strict=True)
    return results(*states, *(stacked(steps[:: -1 if back else 1], axis) for steps, axis, back in columns))


def _loop(node: Node) -> Expr:
    """With no condition as an input, the body's is passed on but ends nothing."""
    limit, given, states = node.optional(0), node.optional(1), node.inputs[2:]
    body = node.attrs["body"]
    most = None if limit is None else _known(limit, "number of steps")
    if given is None:
        step_count(most, body)
    going = relax.const(True, "bool") if given is None else given
    rows: list[list[Expr]] = []
    while (most is None or len(rows) < most) and (given is None or _known(going, "condition")):
        step_count(len(rows) + 1, body)
        going, *made = node.importer.run(body, [relax.const(len(rows), "int64"), going, *states])
        states = made[: len(states)]
        rows.append(made[len(states) :])
    if len(body.output) > 1 + len(states):
        step_count(len(rows))
    return results(*states, *(stacked(steps, 0) for steps in zip(*rows, strict=True)))


def _known(value: Any, what: str) -> int:
    if not is_constant(value):
        raise NotImplementedError(f"it is unrolled, so its {what} must not depend on the inputs")
    return int(value.value.numpy().item())


CONTROL: dict[str, Converter] = {"Scan": _scan, "Loop": _loop}
