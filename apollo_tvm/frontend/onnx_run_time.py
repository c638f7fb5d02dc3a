"""Operators whose result's shape depends on an input's elements.

A small kernel works out the lengths and checks them. From there on they are symbolic sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Converter, Node, results
from apollo_tvm.frontend.sizes import Computed, shape_expr, shape_of, size_tensor
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.limits import MAX_ELEMENTS

_ZERO, _ONE = tirx.const(0, "int64"), tirx.const(1, "int64")
_POSSIBLE = f"lengths of at least 0, and at most {MAX_ELEMENTS:,} elements"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()


def _is_late(node: Node, *numbers: int) -> bool:
    """Whether one of these inputs is neither a constant nor follows from the shapes."""
    given = [value for value in map(node.optional, numbers) if value is not None]
    return node.shapes_known and not all(is_constant(value) or value in node.sizes for value in given)


def _count(lengths: Sequence[Any]) -> Any:
    """In float64, which cannot wrap around."""
    return functools.reduce(operator.mul, (n.astype("float64") for n in lengths), tirx.const(1, "float64"))


def _fits(shape: Sequence[Any]) -> Any:
    return _count([tirx.max(length, 1) for length in shape]) <= float(MAX_ELEMENTS)


def _chosen(rank: int, axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The axes counted from the front, and the conditions that they exist and differ."""
    axes = [views.from_the_end(axis, rank) for axis in axes]
    exist = [tirx.all(axis >= 0, axis < rank) for axis in axes]
    return axes, exist + [a != b for a, b in itertools.combinations(axes, 2)]


def _reshape(node: Node) -> Expr | None:
    def rule(own: list[Any], wanted: list[Any]) -> Computed:
        if not node.attrs.get("allowzero"):
            wanted = [tirx.Select(n == 0, m, n) for n, m in zip(wanted, own, strict=False)] + wanted[
                len(own) :
            ]
        known = _count([tirx.Select(n == -1, _ONE, n) for n in wanted])
        rest = (_count(own) / tirx.max(known, 1.0)).astype("int64")
        lengths = [tirx.Select(n == -1, rest, n) for n in wanted]
        unknown = sum(((n == -1).astype("int64") for n in wanted), _ZERO)
        return lengths, [_count(lengths) == _count(own), unknown <= 1]

    if not _is_late(node, 1):
        return None
    return views.reshape(
        node.builder,
        node.inputs[0],
        node.computed_lengths(rule, "a shape with as many elements as its input", node.inputs[1]),
    )


def _constant_of_shape(node: Node) -> Expr | None:
    if not _is_late(node, 0):
        return None
    shape = node.computed_lengths(lambda _, wanted: (wanted, [_fits(wanted)]), _POSSIBLE, node.inputs[0])
    value = node.importer.convert("ConstantOfShape", relax.const([1], "int64"), **node.attrs)
    return R.broadcast_to(R.reshape(value, []), shape_expr(shape))


def _tile(node: Node) -> Expr | None:
    if not _is_late(node, 1):
        return None
    return views.tile(
        node.inputs[0],
        node.computed_lengths(lambda own, times: (times, [_fits([*own, *times])]), _POSSIBLE, node.inputs[1]),
    )


def _split(node: Node) -> Expr | None:
    if not _is_late(node, 1):
        return None
    x, axis = node.inputs[0], node.attrs.get("axis", 0) % node.inputs[0].ty.ndim

    def rule(own: list[Any], sizes: list[Any]) -> Computed:
        return sizes, [sum(sizes, _ZERO) == own[axis], *(size <= own[axis] for size in sizes)]

    bounds = itertools.accumulate(
        node.computed_lengths(rule, "parts that add up to its axis", node.inputs[1]), initial=ZERO
    )
    return results(
        *(node.builder.emit(views.take_range(x, axis, *pair)) for pair in itertools.pairwise(bounds))
    )


def _pad(node: Node) -> Expr | None:
    if not _is_late(node, 1, 3):
        return None
    x, rank, mode = node.inputs[0], node.inputs[0].ty.ndim, node.attrs.get("mode", b"constant").decode()
    named = relax.const(list(range(rank)), "int64") if node.optional(3) is None else node.inputs[3]

    def rule(own: list[Any], pads: list[Any], axes: list[Any]) -> Computed:
        if len(pads) != 2 * len(axes):
            raise ValueError(f"it has {len(pads)} pads for {len(axes)} axes")
        axes, valid = _chosen(rank, axes)
        lengths = []
        for number, length in enumerate(own):
            before, after = (
                sum(
                    (tirx.Select(axis == number, n, _ZERO) for axis, n in zip(axes, side, strict=True)), _ZERO
                )
                for side in (pads[: len(axes)], pads[len(axes) :])
            )
            kept = length + tirx.min(before, 0) + tirx.min(after, 0)
            lengths += [tirx.max(-before, 0), tirx.max(kept, 0), tirx.max(before, 0), length + before + after]
            if mode != "constant":
                valid.append(tirx.any(kept > 0, length + before + after == 0))
        return lengths, [*valid, _fits(lengths[3::4])]

    lengths = node.computed_lengths(
        rule, "distinct axes, and pads that cut no more than there is", node.inputs[1], named
    )

    def pad(data: te.Tensor, fill: te.Tensor, cuts: Any, kept: Any, added: Any, shape: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = [i[n] - added[n] for n in range(rank)]
            if mode != "constant":
                return data(*(cuts[n] + views.folded_in(at[n], kept[n], mode, False) for n in range(rank)))
            inside = tirx.all(*(tirx.all(at[n] >= 0, at[n] < kept[n]) for n in range(rank)))
            return tirx.if_then_else(inside, data(*(cuts[n] + at[n] for n in range(rank))), fill())

        return te.compute(shape, element, "pad")

    fill = node.builder.emit(node.number(0) if node.optional(2) is None else R.reshape(node.inputs[2], []))
    return node.builder.call_te(pad, x, fill, *(shape_expr(lengths[part::4]) for part in range(4)))


def _reduction(name: str) -> Converter:
    """Each axis is split into a kept and a reduced part, of which one has length 1."""

    def convert(node: Node) -> Expr | None:
        if not _is_late(node, 1):
            return None
        x, rank, keeps = node.inputs[0], node.inputs[0].ty.ndim, node.attrs.get("keepdims", 1)

        def rule(own: list[Any], axes: list[Any]) -> Computed:
            axes, valid = _chosen(rank, axes)
            reduced = [tirx.any(*(axis == n for axis in axes)) for n in range(rank)]
            kept = [tirx.Select(gone, _ONE, length) for gone, length in zip(reduced, own, strict=True)]
            parts = [tirx.Select(gone, length, _ONE) for gone, length in zip(reduced, own, strict=True)]
            places = [n - sum(((axis < n).astype("int64") for axis in axes), _ZERO) for n in range(rank)]
            left = [
                sum(
                    (tirx.Select(tirx.all(~reduced[n], places[n] == to), own[n], _ZERO) for n in range(rank)),
                    _ZERO,
                )
                for to in range(0 if keeps else rank - len(axes))
            ]
            return [*itertools.chain(*zip(kept, parts, strict=True)), *left], valid

        lengths = node.computed_lengths(rule, "distinct axes of its input", node.inputs[1])
        split = views.reshape(node.builder, x, lengths[: 2 * rank])
        odd = relax.const(list(range(1, 2 * rank, 2)), "int64")
        result = node.importer.convert(name, split, odd, keepdims=0)
        return result if keeps else views.reshape(node.builder, result, lengths[2 * rank :])

    return convert


def _top_k(node: Node) -> Expr | None:
    """The first `k` of all."""
    if not _is_late(node, 1):
        return None
    x, axis = node.inputs[0], node.attrs.get("axis", -1) % node.inputs[0].ty.ndim
    if (length := shape_of(x)[axis].value) is None:
        raise NotImplementedError("it needs a constant k, or an axis of fixed length")
    (k,) = node.computed_lengths(
        lambda _, k: (k, [k[0] <= length]), f"a k from 0 to {length}", node.inputs[1]
    )
    ordered = node.builder.emit(
        node.importer.convert("TopK", x, relax.const([length], "int64"), **node.attrs)
    )
    return results(*(views.take_range(node.builder.emit(ordered[n]), axis, ZERO, k) for n in range(2)))


def _range(node: Node) -> Expr | None:
    """Of floats too, constant or not, so that a long one is never stored."""
    dtype = dtype_of(node.inputs[0])
    if not node.shapes_known or all(node.lengths(n) is not None for n in range(3)):
        return None
    wide = "int64" if "int" in dtype else "float64" if dtype == "float64" else "float32"
    start, stop, step = (node.builder.emit(R.astype(R.reshape(value, []), wide)) for value in node.inputs)

    def rule(_: list[Any], first: list[Any], last: list[Any], by: list[Any]) -> Computed:
        steps = (last[0] - first[0]).astype("float64") / by[0].astype("float64")
        return [tirx.ceil(tirx.max(steps, 0.0)).astype("int64")], [by[0] != 0, steps < 2.0**53]

    if all(map(is_constant, node.inputs)):
        first, last, by = (value.value.numpy().astype(wide).reshape(()) for value in node.inputs)
        count = as_index(max(math.ceil(float(last - first) / float(by)), 0))
    else:
        (count,) = node.computed_lengths(rule, "a step other than 0, and a finite length", start, stop, step)
    return R.astype(
        R.add(R.multiply(R.astype(views.arange(node.builder, 0, 1, count), wide), step), start), dtype
    )


def one_hot_depth(node: Node) -> Any:
    if is_constant(node.inputs[1]):
        return int(node.inputs[1].value.numpy().item())
    return (
        node.lengths(1)
        or node.computed_lengths(
            lambda _, n: (n, []), "a depth of at least 0", R.astype(node.inputs[1], "int64")
        )
    )[0]


def checked_axis(node: Node, number: int) -> Expr:
    """An axis of the first input, counted from the front."""
    rank = node.inputs[0].ty.ndim
    (axis,) = node.computed_lengths(
        lambda _, axes: _chosen(rank, axes), "an axis of its input", node.inputs[number]
    )
    return size_tensor(node.builder, np.array(axis, object))


AT_RUN_TIME: dict[str, Converter] = {
    "Reshape": _reshape,
    "ConstantOfShape": _constant_of_shape,
    "Tile": _tile,
    "Split": _split,
    "Pad": _pad,
    "TopK": _top_k,
    "Range": _range,
    **{f"Reduce{name}": _reduction(f"Reduce{name}") for name in _REDUCTIONS},
}
