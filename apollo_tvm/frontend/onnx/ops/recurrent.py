"""RNN, GRU and LSTM, unrolled. The inputs of all steps pass their weights in one matmul."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.onnx.ops.control import at_step, stacked, step_count
from apollo_tvm.frontend.ops.views import take_range
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.expr.index import as_index

_ACTIVATIONS = {b"sigmoid": R.sigmoid, b"tanh": R.tanh, b"relu": R.nn.relu}
_NODES_PER_GATE = 5


@dataclass(frozen=True)
class _Direction:
    node: Node
    number: int
    activations: Sequence[bytes]

    @property
    def width(self) -> int:
        return int(self.node.inputs[2].ty.shape[2])

    def operand(self, position: int, axis: int = 0) -> Any:
        whole = self.node.optional(position)
        return None if whole is None else at_step(self.node.builder, whole, axis, self.number)

    def gates(self, x: Expr, first: int, count: int = 1, axis: int = -1) -> Expr:
        x = self.node.builder.normalize(x)
        start, stop = as_index(first * self.width), as_index((first + count) * self.width)
        return self.node.builder.emit(take_range(x, axis % x.ty.ndim, start, stop))

    def activate(self, number: int, x: Expr, clipped: bool = True) -> Expr:
        if clipped and (limit := self.node.attrs.get("clip")) is not None:
            x = R.minimum(R.maximum(x, self.node.number(-limit)), self.node.number(limit))
        return self.node.builder.emit(_ACTIVATIONS[self.activations[number].lower()](x))


Step = Callable[[Expr, Sequence[Expr]], list[Expr]]
"""From a step's weighted input and the states, to the new states. The first is the output."""


def _linear(d: _Direction, weights: Expr, bias: Expr | None) -> Callable[[Expr], Expr]:
    transposed = d.node.builder.emit(R.permute_dims(weights, [1, 0]))
    return lambda x: d.node.builder.emit(
        R.matmul(x, transposed) if bias is None else R.add(R.matmul(x, transposed), bias)
    )


def _recurrence(d: _Direction, total: int, first: int, count: int) -> Callable[[Expr], Expr]:
    """The recurrent weights and bias of `count` of the `total` gates."""
    bias = d.operand(3)
    bias = None if bias is None else d.gates(bias, total + first, count)
    return _linear(d, d.gates(d.operand(2), first, count, axis=0), bias)


def _rnn(d: _Direction) -> Step:
    recur = _recurrence(d, 1, 0, 1)
    return lambda x, states: [d.activate(0, R.add(x, recur(states[0])))]


def _gru(d: _Direction) -> Step:
    recur_gates, recur_hidden = _recurrence(d, 3, 0, 2), _recurrence(d, 3, 2, 1)

    def step(x: Expr, states: Sequence[Expr]) -> list[Expr]:
        both = d.activate(0, R.add(d.gates(x, 0, 2), recur_gates(states[0])))
        update, reset = d.gates(both, 0), d.gates(both, 1)
        if d.node.attrs.get("linear_before_reset"):
            recalled = R.multiply(reset, recur_hidden(states[0]))
        else:
            recalled = recur_hidden(R.multiply(reset, states[0]))
        new = d.activate(1, R.add(d.gates(x, 2), recalled))
        return [R.add(R.multiply(R.subtract(d.node.number(1), update), new), R.multiply(update, states[0]))]

    return step


def _lstm(d: _Direction) -> Step:
    recur, peepholes = _recurrence(d, 4, 0, 4), d.operand(7)

    def step(x: Expr, states: Sequence[Expr]) -> list[Expr]:
        sums = d.node.builder.emit(R.add(x, recur(states[0])))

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

    return step


def _unrolled(cell: Callable[[_Direction], Step], gates: int, state_count: int, *usual: bytes) -> Converter:
    def run(d: _Direction, backward: bool) -> tuple[Expr, list[Expr]]:
        node, time = d.node, d.node.attrs.get("layout", 0)
        x, bias, lengths, emit = node.inputs[0], d.operand(3), node.optional(4), node.builder.emit
        steps, step = range(step_count(shape_of(x)[time].value)), cell(d)
        node.importer.count_opened(len(steps) * gates * _NODES_PER_GATE)
        weighted = _linear(d, d.operand(1), None if bias is None else d.gates(bias, 0, gates))(x)
        zeros = emit(R.broadcast_to(node.number(0), shape_expr([shape_of(x)[1 - time], d.width])))
        states = [
            zeros if node.optional(5 + n) is None else d.operand(5 + n, time) for n in range(state_count)
        ]
        outputs = {}
        for at in reversed(steps) if backward else steps:
            new = list(map(emit, step(at_step(node.builder, weighted, time, at), states)))
            outputs[at] = new[0]
            if lengths is not None:  # past its end a sequence keeps its states, and its outputs are 0
                live = emit(R.expand_dims(R.less(relax.const(at, "int32"), lengths), 1))
                outputs[at] = emit(R.where(live, new[0], zeros))
                new = [emit(R.where(live, now, before)) for now, before in zip(new, states, strict=True)]
            states = new
        return stacked([outputs[at] for at in steps], time), states

    def convert(node: Node) -> Expr:
        direction, layout = node.attrs.get("direction", b"forward"), node.attrs.get("layout", 0)
        ways = {b"forward": [False], b"reverse": [True], b"bidirectional": [False, True]}[direction]
        names = node.attrs.get("activations", usual * len(ways))
        if others := [name.decode() for name in names if name.lower() not in _ACTIVATIONS]:
            raise NotImplementedError(f"the activation {others[0]} is not supported")
        runs = [run(_Direction(node, n, names[n * len(usual) :]), way) for n, way in enumerate(ways)]
        outputs, states = zip(*runs, strict=True)
        return results(
            stacked(outputs, 1 + layout), *(stacked(each, layout) for each in zip(*states, strict=True))
        )

    return convert


RECURRENT: dict[str, Converter] = {
    "RNN": _unrolled(_rnn, 1, 1, b"Tanh"),
    "GRU": _unrolled(_gru, 3, 1, b"Sigmoid", b"Tanh"),
    "LSTM": _unrolled(_lstm, 4, 2, b"Sigmoid", b"Tanh", b"Tanh"),
}
