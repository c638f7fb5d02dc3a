"""Operators that read or write by index. A write is a `scatter_nd` whose indices are known to be valid."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.run_time_slice import slice_at_run_time
from apollo_tvm.frontend.ops.updates import rows_of_scatter, written_at
from apollo_tvm.frontend.sizes.lengths import (
    require,
    shape_expr,
    shape_of,
)
from relay_passes.bindings import is_constant
from relay_passes.compounds import scattered_places
from relay_passes.expr.index import ZERO, Size, as_index
from relay_passes.expr.term import find
from relay_passes.limits import MAX_ELEMENTS


def _slice(node: Node) -> relax.Expr | None:
    """TVM's is wrong for some backward slices, and for negative bounds given at run time."""
    if not node.shapes_known:
        return None
    if node.opset < 10:
        named = (node.attrs.get(name) for name in ("starts", "ends", "axes"))
        node = replace(
            node, inputs=[node.inputs[0], *(each and relax.const(list(each), "int64") for each in named)]
        )
    # A list of bounds whose length is open is checked to be as long as the others, or else to hold one.
    lists = [n for n in range(1, 5) if node.optional(n) is not None]
    fixed = (shape_of(node.inputs[n])[0].value for n in lists)
    x, count = node.inputs[0], next((length for length in fixed if length is not None), 1)
    defaults = {3: np.arange(count), 4: np.ones(count)}
    bounds = [
        node.shaped(n, [count]) if n in lists else relax.const(defaults[n], "int64") for n in range(1, 5)
    ]
    starts, ends, axes, steps = map(replace(node, inputs=bounds).lengths, range(4))
    if starts is None or ends is None or axes is None or steps is None or find([*axes, *steps], Size):
        return slice_at_run_time(node.builder, x, *bounds)
    shape = shape_of(x)
    firsts, strides = [ZERO] * len(shape), [1] * len(shape)
    for start, end, axis, step in zip(starts, ends, (a.hint for a in axes), steps, strict=True):
        first, strides[axis], taken = views.clamped_range(start, end, step.hint, shape[axis])
        firsts[axis], shape[axis] = (
            node.facts.unclamped(node.builder, first, node.title),
            node.derived.named(node.facts.unclamped(node.builder, taken, node.title)),
        )
    if node.is_symbolic and shape == shape_of(x) and set(firsts) == {ZERO} and set(strides) == {1}:
        return x
    return views.window(node.builder, x, firsts, strides, shape)


def _gather(node: Node) -> Expr | None:
    """One primitive, so that the index is normalised where it is used."""
    if not node.shapes_known:
        return None
    x, indices = node.inputs
    return views.gather(node.builder, x, [indices], node.attrs.get("axis", 0) % x.ty.ndim)


def _gather_elements(node: Node) -> Expr | None:
    if not node.shapes_known:
        return None
    x, indices = node.inputs
    return views.gather_elements(node.builder, x, indices, node.attrs.get("axis", 0) % x.ty.ndim)


def _gather_nd(node: Node) -> Expr | None:
    if not node.shapes_known:
        return None
    if node.attrs.get("batch_dims"):
        return _gather_nd_in_batches(node)
    (x, indices), last = node.inputs, node.inputs[1].ty.ndim - 1
    count = shape_of(indices)[last].value
    if count is None:
        raise NotImplementedError("its indices must name a fixed number of axes")
    if not count:
        return None
    columns = (views.take_range(indices, last, as_index(n), as_index(n + 1)) for n in range(count))
    return views.gather(node.builder, x, [node.builder.emit(R.squeeze(each, [last])) for each in columns], 0)


def _gather_nd_in_batches(node: Node) -> Expr:
    (x, indices), batch = node.inputs, node.attrs["batch_dims"]
    for taken, length in zip(shape_of(indices)[:batch], shape_of(x), strict=False):
        require(node.builder, taken, length, "gather's indices")

    def gather(data: te.Tensor, positions: te.Tensor) -> te.Tensor:
        last, count = len(positions.shape) - 1, int(positions.shape[-1])

        def element(*i: Any) -> Any:
            found = (views.from_the_end(positions(*i[:last], n), data.shape[batch + n]) for n in range(count))
            return data(*i[:batch], *found, *i[last:])

        return te.compute([*positions.shape[:last], *data.shape[batch + count :]], element, "gather")

    return node.builder.call_te(gather, x, indices)


def _reverse_sequence(node: Node) -> Expr:
    (x, lengths), time, batch = node.inputs, node.attrs.get("time_axis", 0), node.attrs.get("batch_axis", 1)
    require(node.builder, shape_of(x)[batch], shape_of(lengths)[0], "sequence_lens")

    def reverse(data: te.Tensor, used: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            step = tirx.Select(i[time] < used[i[batch]], used[i[batch]] - 1 - i[time], i[time])
            return data(*i[:time], step, *i[time + 1 :])

        return te.compute(data.shape, element, "reverse_sequence")

    return node.builder.call_te(reverse, x, lengths)


def _reduction(node: Node) -> str:
    return str(node.attrs.get("reduction", b"none").decode()).replace("none", "update")


def _scatter_nd(node: Node) -> Expr:
    x, indices, _ = node.inputs
    (*positions, depth), shape = shape_of(indices), shape_of(x)
    if not depth.value:
        raise NotImplementedError("its indices must name a fixed number of axes, and at least one")
    updates = node.shaped(2, [*positions, *shape[depth.value :]])
    if _reduction(node) == "add":  # our own kernel wraps and checks
        return R.scatter_nd(x, indices, updates, "add")
    for axis in range(depth.value):
        if is_constant(indices):
            column = relax.const(indices.value.numpy()[..., axis], "int64")
        else:
            column = views.take_range(indices, len(positions), as_index(axis), as_index(axis + 1))
        node.require_positions(column, shape[axis], True, "its indices")

    def from_the_start(given: te.Tensor, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            length = sum(n * (i[-1] == axis).astype("int64") for axis, n in enumerate(lengths))
            return views.from_the_end(given(*i), length)

        return te.compute(given.shape, element, "indices")

    rows = node.builder.emit_te(from_the_start, indices, shape_expr(shape[: depth.value]))
    return R.scatter_nd(x, rows, updates, _reduction(node))


def _scatter_elements(node: Node) -> Expr:
    x, indices, _ = node.inputs
    shape, covered = shape_of(x), shape_of(indices)
    axis = range(len(shape))[node.attrs.get("axis", 0)]
    for other, (taken, length) in enumerate(zip(covered, shape, strict=True)):
        if other != axis:
            require(node.builder, taken, length, node.title)
    indices, adds = rows_of_scatter(node.builder, x, indices, axis), _reduction(node) == "add"
    if not adds:  # our own kernel wraps and checks
        node.require_positions(indices, shape[axis], True, "its indices")
    rows = node.builder.emit(scattered_places(node.builder, x, indices, axis, wraps=not adds))
    return R.scatter_nd(x, rows, node.shaped(2, covered), _reduction(node))


def _tensor_scatter(node: Node) -> Expr:
    base, builder = node.inputs[0], node.builder
    shape, axis = shape_of(base), range(base.ty.ndim)[node.attrs.get("axis", -2)]
    if axis == 0:
        raise ValueError("its axis must not be the batch")
    count = shape_of(node.inputs[1])[axis]
    require(builder, count, shape[axis], node.title)
    start = relax.const(0, "int64") if node.optional(2) is None else node.shaped(2, shape[:1])
    new = node.shaped(1, [*shape[:axis], count, *shape[axis + 1 :]])
    if node.attrs.get("mode") != b"circular" or node.optional(2) is None:
        node.require_positions(start, shape[axis] - count + 1, False, "its write_indices")
        return written_at(builder, base, new, axis, start)
    node.require_positions(start, as_index(MAX_ELEMENTS), False, "its write_indices")

    def places(first: te.Tensor, lengths: Any, ring: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            own = [*i[:axis], (first[i[0]] + i[axis]) % ring[0]]
            return sum(at * (i[-1] == n).astype("int64") for n, at in enumerate(own))

        return te.compute([*lengths, axis + 1], element, "places")

    rows = builder.emit_te(places, start, shape_expr([*shape[:axis], count]), shape_expr([shape[axis]]))
    return R.scatter_nd(base, rows, new, "update")


INDEXING: dict[str, Converter] = {
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ReverseSequence": _reverse_sequence,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
