"""RNN, GRU and LSTM as a loop. The inputs of all steps pass their weights in one matmul before it.

Tensors in a step are `[direction, batch, units]`, so that both directions run side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.checks import checked
from apollo_tvm.frontend.ops.loop import emit_loop
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of, size_tensor
from relay_passes.bindings import as_constant, is_constant
from relay_passes.expr.index import Index, as_index, product
from relay_passes.expr.parse import dtype_of

Activation = tuple[bytes, tuple[float, ...]]
"""A name in lower case, with the alpha and the beta that it takes."""
_DEFAULTS: dict[bytes, tuple[float, ...]] = {
    **dict.fromkeys((b"sigmoid", b"tanh", b"relu", b"softsign", b"softplus"), ()),
    b"leakyrelu": (0.01,),
    b"thresholdedrelu": (1.0,),
    b"elu": (1.0,),
    b"hardsigmoid": (0.2, 0.5),
    b"affine": (1.0, 0.0),
    b"scaledtanh": (1.0, 1.0),
}
_AS_OPERATORS = "Sigmoid Tanh Relu Softsign Softplus LeakyRelu ThresholdedRelu Elu HardSigmoid".split()


def _activations(node: Node, usual: Sequence[bytes]) -> list[Activation]:
    """Each takes the next alpha and beta, if it has any."""
    lists, found = [iter(node.attrs.get(f"activation_{each}", ())) for each in ("alpha", "beta")], []
    for name in node.attrs.get("activations", usual):
        if name.lower() not in _DEFAULTS:
            raise NotImplementedError(f"the activation {name.decode()} is not supported")
        found.append((name.lower(), tuple(map(next, lists, _DEFAULTS[name.lower()]))))
    if len(found) < len(usual):
        raise ValueError(f"it needs {len(usual)} activations, not {len(found)}")
    return found


def _activated(node: Node, x: Expr, name: bytes, numbers: Sequence[float]) -> Expr:
    if name == b"affine":
        return R.add(R.multiply(x, node.number(numbers[0])), node.number(numbers[1]))
    if name == b"scaledtanh":
        return R.multiply(R.tanh(R.multiply(x, node.number(numbers[1]))), node.number(numbers[0]))
    operator = next(each for each in _AS_OPERATORS if each.lower() == name.decode())
    attrs: dict[str, Any] = dict(zip(("alpha", "beta"), numbers, strict=False))
    return node.importer.convert(operator, x, as_of=13, **attrs)


@dataclass(frozen=True)
class _Directions:
    """Those that have the same activations."""

    node: Node
    first: int
    backward: Sequence[bool]
    activations: Sequence[Activation]

    @property
    def width(self) -> int:
        return int(self.node.inputs[2].ty.shape[2])

    def part(self, x: Expr, axis: int, start: int, count: int) -> Expr:
        x = self.node.builder.normalize(x)
        return self.node.builder.emit(views.take_range(x, axis, as_index(start), as_index(start + count)))

    def operand(self, position: int) -> Any:
        """A matrix for each direction."""
        if (whole := self.node.optional(position)) is None:
            return None
        if position in (5, 6) and self.node.attrs.get("layout"):
            whole = R.permute_dims(whole, [1, 0, 2])
        whole = whole if position in (1, 2, 5, 6) else R.expand_dims(whole, 1)
        return self.part(whole, 0, self.first, len(self.backward))

    def gates(self, x: Expr, first: int, count: int = 1, axis: int = 2) -> Expr:
        return self.part(x, axis, first * self.width, count * self.width)

    def activate(self, number: int, x: Expr, clipped: bool = True) -> Expr:
        if clipped and (limit := self.node.attrs.get("clip")) is not None:
            x = R.minimum(R.maximum(x, self.node.number(-limit)), self.node.number(limit))
        return self.node.builder.emit(_activated(self.node, x, *self.activations[number]))

    def recur(self, x: Expr, total: int, first: int, count: int) -> Expr:
        """Through the recurrent weights and bias of `count` of the `total` gates."""
        sums = R.matmul(x, R.permute_dims(self.gates(self.operand(2), first, count, axis=1), [0, 2, 1]))
        bias = self.operand(3)
        return self.node.builder.emit(
            sums if bias is None else R.add(sums, self.gates(bias, total + first, count))
        )


Cell = Callable[[_Directions, Expr, Sequence[Expr]], list[Expr]]
"""From a step's weighted input and the states, to the new states. The first is the output."""


def _rnn(d: _Directions, x: Expr, states: Sequence[Expr]) -> list[Expr]:
    return [d.activate(0, R.add(x, d.recur(states[0], 1, 0, 1)))]


def _gru(d: _Directions, x: Expr, states: Sequence[Expr]) -> list[Expr]:
    at_once = d.node.attrs.get("linear_before_reset")
    sums = d.recur(states[0], 3, 0, 3 if at_once else 2)
    update, reset = (d.activate(0, R.add(d.gates(x, n), d.gates(sums, n))) for n in range(2))
    recalled = (
        R.multiply(reset, d.gates(sums, 2)) if at_once else d.recur(R.multiply(reset, states[0]), 3, 2, 1)
    )
    new = d.activate(1, R.add(d.gates(x, 2), recalled))
    return [R.add(R.multiply(R.subtract(d.node.number(1), update), new), R.multiply(update, states[0]))]


def _lstm(d: _Directions, x: Expr, states: Sequence[Expr]) -> list[Expr]:
    sums, peepholes = d.node.builder.emit(R.add(x, d.recur(states[0], 4, 0, 4))), d.operand(7)

    def gate(number: int, cell: Expr) -> Expr:
        own = d.gates(sums, number)
        return d.activate(
            0, own if peepholes is None else R.add(own, R.multiply(d.gates(peepholes, number), cell))
        )

    admit = gate(0, states[1])
    keep = R.subtract(d.node.number(1), admit) if d.node.attrs.get("input_forget") else gate(2, states[1])
    added = R.multiply(admit, d.activate(1, d.gates(sums, 3)))
    cell = d.node.builder.emit(R.add(R.multiply(keep, states[1]), added))
    return [R.multiply(gate(1, cell), d.activate(2, cell, clipped=False)), cell]


def _weighted(d: _Directions, x: Expr, gates: int) -> Expr:
    """`[time, batch, direction * gates]`."""
    units = len(d.backward) * gates * d.width
    sums = R.matmul(x, R.permute_dims(R.reshape(d.operand(1), shape_expr([units, shape_of(x)[2]])), [1, 0]))
    bias = d.operand(3)
    return d.node.builder.emit(
        sums if bias is None else R.add(sums, R.reshape(d.gates(bias, 0, gates), [units]))
    )


def _at_times(d: _Directions, weighted: Expr, times: Sequence[Index]) -> Expr:
    def compute(x: te.Tensor, at: Any) -> te.Tensor:
        units = int(x.shape[2]) // len(times)
        shape = [len(times), x.shape[1], units]
        return te.compute(shape, lambda n, b, u: x[at[0] + n * (at[1] - at[0]), b, n * units + u], "item")

    return d.node.builder.emit_te(
        compute, weighted, shape_expr([times[0], times[-1]]), primfunc_name_hint="item"
    )


def _run(d: _Directions, cell: Cell, gates: int, state_count: int) -> list[Expr]:
    """The outputs as `[time, direction, batch, units]`, and the last states."""
    node, emit, lengths = d.node, d.node.builder.emit, d.node.optional(4)
    x = emit(R.permute_dims(node.inputs[0], [1, 0, 2])) if node.attrs.get("layout") else node.inputs[0]
    (count, batch, _), weighted = shape_of(x), _weighted(d, x, gates)
    zeros = R.broadcast_to(node.number(0), shape_expr([len(d.backward), batch, d.width]))

    def step(at: Index, states: Sequence[Expr]) -> list[Expr]:
        times = [count - 1 - at if back else at for back in d.backward]
        new = list(map(emit, cell(d, _at_times(d, weighted, times), states)))
        if lengths is None:
            return [*new, new[0]]
        # Past its end a sequence keeps its states, and its outputs are 0.
        now = size_tensor(node.builder, np.array(times, object).reshape(-1, 1, 1))
        live = emit(R.less(now, R.expand_dims(R.astype(lengths, "int64"), 1)))
        kept = (R.where(live, after, before) for after, before in zip(new, states, strict=True))
        return [*kept, R.where(live, new[0], node.number(0))]

    first = [zeros if node.optional(5 + n) is None else d.operand(5 + n) for n in range(state_count)]
    *last, outputs = emit_loop(node.builder, node.derived, count, first, step)
    if lengths is not None:  # in ONNX Runtime, a sequence of no steps ends in states of 0
        ran = emit(R.expand_dims(R.greater(lengths, relax.const(0, dtype_of(lengths))), 1))
        last = [emit(R.where(ran, state, node.number(0))) for state in last]
    each = [d.part(outputs, 1, n, 1) for n in range(len(d.backward))]
    return [
        R.concat([R.flip(y, 0) if back else y for y, back in zip(each, d.backward, strict=True)], 1),
        *last,
    ]


def _check_operands(node: Node, ways: int, gates: int) -> None:
    count, batch, depth = (
        shape_of(node.inputs[0])[n] for n in ((1, 0, 2) if node.attrs.get("layout") else range(3))
    )
    width = as_index(node.attrs.get("hidden_size") or shape_of(node.inputs[2])[2])
    state = [batch, ways, width] if node.attrs.get("layout") else [ways, batch, width]
    rows = [ways, gates * width]
    shapes: list[Any] = [
        [*rows, depth],
        [*rows, width],
        [ways, 2 * gates * width],
        [batch],
        state,
        state,
        [ways, 3 * width],
    ]
    if (own := shape_of(node.inputs[1])[2]) is not depth:
        node.inputs[0], shapes[0] = node.shaped(0, [*shape_of(node.inputs[0])[:2], own]), [*rows, own]
    for number, shape in enumerate(shapes, 1):
        if node.optional(number) is not None:
            node.inputs[number] = node.shaped(number, shape)
    if node.optional(4) is not None:
        lengths, most = R.astype(node.inputs[4], "int64"), size_tensor(node.builder, np.array(count, object))
        fit = R.logical_and(R.greater_equal(lengths, relax.const(0, "int64")), R.less_equal(lengths, most))
        complaint = f"{node.title} needs its sequence_lens to lie from 0 to the number of steps"
        node.inputs[4] = checked(node.builder, node.inputs[4], fit, complaint)


def _layer(cell: Cell, gates: int, state_count: int, *usual: bytes) -> Converter:
    def convert(node: Node) -> Expr:
        direction = node.attrs.get("direction", b"forward")
        ways = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}[direction]
        names = _activations(node, usual * len(ways))
        _check_operands(node, len(ways), gates)
        groups = [_Directions(node, n, [way], names[n * len(usual) :]) for n, way in enumerate(ways)]
        if names[: len(usual)] == names[len(usual) :]:
            groups = [_Directions(node, 0, ways, names)]
        outputs, *states = zip(*(_run(each, cell, gates, state_count) for each in groups), strict=True)
        made = [R.concat(outputs, 1), *(R.concat(each, 0) for each in states)]
        if node.attrs.get("layout"):
            made = [R.permute_dims(made[0], [2, 0, 1, 3]), *(R.permute_dims(x, [1, 0, 2]) for x in made[1:])]
        return results(*made)

    return convert


def _quantized_lstm(node: Node) -> Expr:
    """Its weights are widened once, and its activations stay float32, where ONNX Runtime rounds them too."""

    def widened(levels: Expr, scale: Expr, zero: Expr) -> Expr:
        ways = shape_expr([shape_of(levels)[0], 1, product(shape_of(scale)[1:])])
        if all(map(is_constant, (levels, scale, zero))):  # `Simplify` would leave it to each step
            steps, factor, origin = (each.value.numpy().astype("float32") for each in (levels, scale, zero))
            factor, origin = (each.reshape(len(steps), 1, -1) for each in (factor, origin))
            return as_constant(((steps - origin) * factor).transpose(0, 2, 1))
        steps = R.subtract(R.astype(levels, "float32"), R.reshape(R.astype(zero, "float32"), ways))
        return R.permute_dims(R.multiply(steps, R.reshape(scale, ways)), [0, 2, 1])

    weights = (widened(node.inputs[n], *node.inputs[6 + 2 * n : 8 + 2 * n]) for n in (1, 2))
    return node.importer.convert("LSTM", node.inputs[0], *weights, *node.inputs[3:8], **node.attrs)


RECURRENT_CONTRIB: dict[str, Converter] = {"DynamicQuantizeLSTM": _quantized_lstm}
RECURRENT: dict[str, Converter] = {
    "RNN": _layer(_rnn, 1, 1, b"Tanh"),
    "GRU": _layer(_gru, 3, 1, b"Sigmoid", b"Tanh"),
    "LSTM": _layer(_lstm, 4, 2, b"Sigmoid", b"Tanh", b"Tanh"),
}
