"""Converters whose result's shape is an operand, fixed or symbolic, and those that index."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.broadcasting import expanded, joinable
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.sizes import Length, require, require_equal, shape_expr, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, Size, as_index, greatest, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find


def _reshape(node: Node) -> Expr | None:
    wanted = node.lengths(1)
    if wanted is None or not node.shapes_known or not (node.is_symbolic or node.attrs.get("allowzero")):
        return None
    own = shape_of(node.inputs[0])
    if not node.attrs.get("allowzero"):
        wanted = [own[axis] if length is ZERO else length for axis, length in enumerate(wanted)]
    node.importer.same_size(own, wanted)
    known = product(length for length in wanted if length.value != -1)
    rest = product(own).exact_quotient(known) or product(own) // known
    shape = [node.derived.named(rest if length.value == -1 else length) for length in wanted]
    if ZERO not in shape:
        return R.reshape(node.inputs[0], shape_expr(shape))
    require(node.builder, product(own), 0, "an empty reshape")
    return R.zeros(shape_expr(shape), dtype_of(node.inputs[0]))  # Relax reads a 0 as "keep"


def _expand(node: Node) -> Expr | None:
    """A 1 in the wanted shape keeps the input's own length."""
    if not node.shapes_known:
        return None
    wanted = node.lengths(1)
    if wanted is None:
        wanted = node.computed_lengths(lambda _, n: (n, []), "a shape of natural numbers", node.inputs[1])
    return expanded(node.builder, node.derived, node.inputs[0], list(map(node.derived.named, wanted)))


def _flatten(node: Node) -> Expr | None:
    """TVM's divides by the first length, which may be 0."""
    if not node.is_symbolic:
        return None
    shape, axis = shape_of(node.inputs[0]), node.attrs.get("axis", 1)
    return views.reshape(node.builder, node.inputs[0], [product(shape[:axis]), product(shape[axis:])])


def _squeeze(node: Node) -> Expr | None:
    given = (
        node.lengths(1) if node.optional(1) is not None else list(map(as_index, node.attrs.get("axes", ())))
    )
    if given is None or find(given, Size) or not node.is_symbolic:
        return None
    shape = shape_of(node.inputs[0])
    if not given:
        raise NotImplementedError("without axes, its result's rank depends on the open dimensions")
    axes = {range(len(shape))[axis.hint] for axis in given}
    for axis in axes:
        require_equal(node.builder, shape[axis], 1, node.title)
    return views.reshape(
        node.builder, node.inputs[0], [n for axis, n in enumerate(shape) if axis not in axes]
    )


def _concat(node: Node) -> Expr | None:
    if not node.shapes_known or not any(find(shape_of(x), Size) for x in node.inputs):
        return None
    axis = range(node.inputs[0].ty.ndim)[node.attrs.get("axis", 0)]
    first, *others = ([n for at, n in enumerate(shape_of(x)) if at != axis] for x in node.inputs)
    for other in others:
        node.importer.same_size(first, other)
    return R.concat(joinable(node.builder, node.inputs, axis, node.title), axis)


def _constant_of_shape(node: Node) -> Expr | None:
    shape = node.lengths(0)
    if shape is None:
        return None
    given = node.attrs.get("value")
    value = np.zeros((), np.float32) if given is None else onnx.numpy_helper.to_array(given).reshape(())
    return R.broadcast_to(
        relax.const(tvm.runtime.tensor(value)), shape_expr(list(map(node.derived.named, shape)))
    )


def _float_range(node: Node) -> Expr:
    """TVM would make it a constant, whatever its length."""
    start, stop, delta = (float(each.value.numpy().item()) for each in node.inputs)
    counted = views.arange(node.builder, 0, 1, max(math.ceil((stop - start) / delta), 0))
    steps = R.multiply(R.astype(counted, "float64"), relax.const(delta, "float64"))
    return R.astype(R.add(steps, relax.const(start, "float64")), dtype_of(node.inputs[0]))


def _range(node: Node) -> Expr | None:
    if all(map(is_constant, node.inputs)) and "float" in dtype_of(node.inputs[0]):
        return _float_range(node)
    start, stop, delta = map(node.lengths, range(3))
    if start is None or stop is None or delta is None or not (step := delta[0].value):
        return None
    distance = stop[0] - start[0] if step > 0 else start[0] - stop[0]
    count = node.derived.named(greatest(distance, 0).ceildiv(abs(step)))
    counted = views.arange(node.builder, start[0], step, count)
    return R.astype(counted, dtype_of(node.inputs[0]))


def _tile(node: Node) -> Expr | None:
    times = node.lengths(1)
    if times is None or not node.shapes_known:
        return None
    if ZERO in times:
        shape = [count * length for count, length in zip(times, shape_of(node.inputs[0]), strict=True)]
        return R.zeros(shape_expr(shape), dtype_of(node.inputs[0]))
    return views.tile(node.inputs[0], times)


def _split(node: Node) -> Expr | None:
    """Slices fuse one by one, where a tuple would be computed whole."""
    sizes = node.lengths(1) if node.optional(1) is not None else node.attrs.get("split")
    if not node.shapes_known or (sizes is None and node.optional(1) is not None):
        return None
    x, count = node.inputs[0], node.output_count
    axis = node.attrs.get("axis", 0) % x.ty.ndim
    length = shape_of(x)[axis]
    if sizes is not None:
        require_equal(node.builder, sum(sizes, ZERO), length, node.title)
    elif node.opset < 18:
        require_equal(node.builder, length // count * count, length, node.title)
    sizes = [length.ceildiv(count)] * count if sizes is None else sizes
    starts = list(itertools.accumulate(sizes[:-1], lambda a, b: a + b, initial=ZERO))
    for size in sizes[:-1]:
        require(node.builder, 0, size, "a part of a split")
    require(node.builder, starts[-1], length, "a split")
    parts = [views.take_range(x, axis, *bounds) for bounds in itertools.pairwise([*starts, length])]
    return relax.Tuple([node.builder.emit(part) for part in parts]) if count > 1 else x


def _pad(node: Node) -> Expr | None:
    x, attrs = node.inputs[0], node.attrs
    if not node.shapes_known:
        return None
    pads = node.lengths(1) if node.opset >= 11 else attrs.get("pads", attrs.get("paddings"))
    axes = node.lengths(3) if node.optional(3) is not None else list(map(as_index, range(x.ty.ndim)))
    if pads is None or axes is None or find(axes, Size):
        return None
    widths: list[tuple[Length, Length]] = [(0, 0)] * x.ty.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis.hint] = before, after
    fill = node.number(attrs.get("value", 0)) if node.optional(2) is None else node.inputs[2]
    fill = node.builder.normalize(R.reshape(fill, []) if fill.ty.ndim else fill)
    return views.pad(node.builder, x, widths, attrs.get("mode", b"constant").decode(), fill)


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


SHAPING: dict[str, Converter] = {
    "Reshape": _reshape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Tile": _tile,
    "Split": _split,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
}
