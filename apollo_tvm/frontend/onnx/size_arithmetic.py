"""Evaluate an ONNX graph's arithmetic on symbolic sizes, so that none of it is left to run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from relay_passes.expr.index import Index, as_index, greatest, least, product, total

_MOVES = frozenset(
    "Concat Expand Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)
SIZE_OPERATORS = _MOVES | frozenset(
    "Abs Add Cast Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg ReduceProd ReduceSum "
    "Sub Where".split()
)
DIVISIONS = ("Div", "Mod")
NotNegative = Callable[[Index], bool]
"""Whether a length is at least 0 for all sizes that the model takes."""


class _Undecided(Exception):
    """The result depends on the sizes in a way that no polynomial says."""


def as_lengths(array: np.ndarray) -> np.ndarray:
    """An array of `Index`."""
    return np.array([as_index(each) for each in array.flat], object).reshape(array.shape)


def is_symbolic(array: np.ndarray | None) -> bool:
    return array is not None and array.dtype == object


def plain_if_fixed(lengths: np.ndarray) -> np.ndarray:
    values = [each.value for each in lengths.flat]
    return lengths if None in values else np.array(values, np.int64).reshape(lengths.shape)


def run_node(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in names] for names in (arrays, node.output))
    graph = onnx.GraphProto(node=[node], input=inputs, output=outputs)
    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(graph, opsets={"": opset}).run(None, arrays)))


def run_on_sizes(
    node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int, not_negative: NotNegative
) -> list[np.ndarray] | None:
    """The results of a node of which some inputs are symbolic, or None if it has to run."""
    if node.op_type in _MOVES:
        return _move(node, arrays, opset)
    attrs = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    try:
        return [_compute(node.op_type, [arrays[name] for name in node.input if name], attrs, not_negative)]
    except _Undecided:
        return None


def _move(node: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray] | None:
    """ONNX's own evaluator moves the elements' numbers in their place."""
    data = node.input if node.op_type == "Concat" else node.input[:1]
    if any(is_symbolic(arrays[name]) for name in node.input[len(data) :] if name):
        return None
    pool: list[Index] = []
    numbered = dict(arrays)
    for name in data:
        numbered[name] = len(pool) + np.arange(arrays[name].size).reshape(arrays[name].shape)
        pool.extend(as_lengths(arrays[name]).flat)
    moved = (
        np.array(pool, object)[each.ravel()].reshape(each.shape) for each in run_node(node, numbered, opset)
    )
    return list(map(plain_if_fixed, moved))


def _compute(
    name: str, operands: Sequence[np.ndarray], attrs: dict[str, Any], not_negative: NotNegative
) -> np.ndarray:
    first = operands[0]
    if name == "Cast" and attrs["to"] == onnx.TensorProto.INT64:
        return first
    if name == "Where":
        return plain_if_fixed(as_lengths(np.where(first, *map(as_lengths, operands[1:]))))
    if name in ("ReduceProd", "ReduceSum") and first.ndim == 1 and not attrs.get("noop_with_empty_axes"):
        result = (product if name == "ReduceProd" else total)(first)
        return plain_if_fixed(np.array([result] if attrs.get("keepdims", 1) else result, object))
    if name not in _ELEMENTWISE:
        raise _Undecided
    function = functools.partial(_ELEMENTWISE[name], *[not_negative] * (name in DIVISIONS))
    broadcast = np.broadcast(*map(as_lengths, operands), False)
    results = np.array([function(*each[:-1]) for each in broadcast]).reshape(broadcast.shape)
    return plain_if_fixed(results) if is_symbolic(results) else results


def _at_most(a: Index, b: Index) -> bool:
    if not (b - a).never_negative and not (a - b - 1).never_negative:
        raise _Undecided
    return (b - a).never_negative


def _equal(a: Index, b: Index) -> bool:
    if a is not b and not any((gap - 1).never_negative for gap in (a - b, b - a)):
        raise _Undecided
    return a is b


def _quotient(not_negative: NotNegative, a: Index, b: Index) -> Index:
    """Rounded toward zero."""
    if b.value == 0 or not b.never_negative:
        raise _Undecided
    return a // b if not_negative(a) else greatest(a, 0) // b - greatest(-a, 0) // b


def _remainder(not_negative: NotNegative, a: Index, b: Index) -> Index:
    if not not_negative(a):
        raise _Undecided
    return a - _quotient(not_negative, a, b) * b


_ELEMENTWISE: dict[str, Callable[..., Index | bool]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Mod": _remainder,
    "Abs": lambda a: greatest(a, -a),
    "Min": lambda *lengths: functools.reduce(least, lengths),
    "Max": lambda *lengths: functools.reduce(greatest, lengths),
    "Equal": _equal,
    "LessOrEqual": _at_most,
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Less": lambda a, b: not _at_most(b, a),
    "Greater": lambda a, b: not _at_most(a, b),
}
