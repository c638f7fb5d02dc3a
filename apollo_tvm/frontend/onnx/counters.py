"""A `while` loop that only counts up to a length takes a number of steps that is known before it starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from tvm import relax, tirx

from apollo_tvm.frontend.onnx.node import Node
from apollo_tvm.frontend.onnx.size_arithmetic import SIZE_OPERATORS
from relay_passes.bindings import array_of, as_constant, is_constant, op_name
from relay_passes.expr.index import Index, Size, greatest
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find, substitute

_COUNTING = SIZE_OPERATORS | {"CastLike", "Constant", "Shape", "Size"}
_COMPARISONS = {"less": (1, 0), "less_equal": (1, 1), "greater": (-1, 0), "greater_equal": (-1, 1)}
"""The sign of `second - first`, and what to add so that the comparison holds where that is above 0."""


@dataclass(frozen=True)
class Counting:
    steps: Index
    counters: dict[int, tuple[Index, int]]
    """By the number of a state, its first value and what each step adds."""


def counting_of(node: Node) -> Counting | None:
    """Of a `Loop`, if its condition compares lengths and counters only."""
    body, step = node.attrs["body"], Size(tirx.Var("step", "int64"))
    if (found := _deciding(body)) is None:
        return None
    deciding, states = found
    firsts = {n: _length(node, node.inputs[2 + n]) for n in states}
    if any(first is None or not first.never_negative for first in firsts.values()):
        return None
    symbols = {n: Size(tirx.Var("counter", "int64")) for n in states}
    node.builder._begin_binding_block()  # it is dropped, since only the lengths are wanted
    try:
        with node.facts.may_not_run():
            given = [counter_like(node, node.inputs[2 + n], symbols[n].index) for n in states]
            own = step_and_condition(node, step.index)
            going, *made = node.importer.run(deciding, [*own, *given])
            slack, nexts = _slack(node, going), [_length(node, each) for each in made]
    finally:
        node.builder._end_block()
    counters = {}
    for n, after in zip(states, nexts, strict=True):
        stride = None if after is None else (after - symbols[n].index).value
        if stride is None or stride < 0 or (first := firsts[n]) is None:
            return None
        counters[n] = first, stride
    if slack is None:
        return None
    at_step = {symbols[n]: first + stride * step.index for n, (first, stride) in counters.items()}
    steps = _steps(node, substitute([slack], at_step)[0], step)
    return None if steps is None else Counting(steps, counters)


def _steps(node: Node, slack: Index, step: Size) -> Index | None:
    """Another step follows while `slack` is above 0."""
    fall = -(slack.coefficient(step).value or 0)
    after_first = slack + fall * step.index
    if fall <= 0 or step in find([after_first], Size):
        return None
    given = node.optional(1)
    if given is None or (is_constant(given) and array_of(given).all()):
        return 1 + greatest(after_first, 0).ceildiv(fall)
    return (
        greatest(after_first + fall, 0).ceildiv(fall) if _slack(node, given) is after_first + fall else None
    )


def step_and_condition(node: Node, step: Index) -> list[Any]:
    """A body's first two inputs, which it may declare as scalars or as vectors of one."""
    shapes = ([1] * bool(each.type.tensor_type.shape.dim) for each in node.attrs["body"].input[:2])
    number, going = (np.full(shape, value) for shape, value in zip(shapes, (step, True), strict=True))
    return [node.importer.tensor_of(number), as_constant(going)]


def counter_like(node: Node, state: relax.Expr, value: Index) -> relax.Expr:
    return node.importer.tensor_of(np.full([1] * state.ty.ndim, value))


def _deciding(body: onnx.GraphProto) -> tuple[onnx.GraphProto, Sequence[int]] | None:
    """The part of the body that its condition depends on in any step, and the states that this reads."""
    needed, states = {body.output[0].name}, list[int]()
    while True:
        nodes = []
        for each in reversed(body.node):
            if not needed.isdisjoint(each.output):
                nodes.append(each)
                needed.update(each.input)
        read = [n for n, state in enumerate(body.input[2:]) if state.name in needed]
        if read == states:
            break
        states = read
        needed.update(body.output[1 + n].name for n in states)
    if any(each.op_type not in _COUNTING or each.domain for each in nodes):
        return None
    part = onnx.GraphProto(
        node=nodes[::-1],
        initializer=[each for each in body.initializer if each.name in needed],
        input=[*body.input[:2], *(body.input[2 + n] for n in states)],
        output=[body.output[0], *(body.output[1 + n] for n in states)],
    )
    return part, states


def _length(node: Node, value: Any) -> Index | None:
    """The one element of an int64 tensor, if that is a constant or follows from the shapes."""
    lengths = replace(node, inputs=[value]).lengths(0)
    return lengths[0] if lengths and len(lengths) == 1 and dtype_of(value) == "int64" else None


def _slack(node: Node, condition: Any) -> Index | None:
    """A length that is above 0 exactly where the condition holds."""
    call = node.builder.lookup_binding(condition) if isinstance(condition, relax.Var) else condition
    if (name := op_name(call)) in ("astype", "reshape", "squeeze") and dtype_of(call.args[0]) == "bool":
        return _slack(node, call.args[0])
    if name not in _COMPARISONS:
        return None
    (sign, more), (first, second) = _COMPARISONS[name], (_length(node, each) for each in call.args)
    return None if first is None or second is None else sign * (second - first) + more
