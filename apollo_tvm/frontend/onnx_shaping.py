"""Converters whose result's shape is an operand, fixed or symbolic, and those that index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.sizes import Length, emit_named, require, shape_expr, shape_of
from relay_passes.bindings import is_constant, known_shape
from relay_passes.expr.index import ONE, ZERO, Index, Size, as_index, greatest, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find

_NO_BOUND = 2**31 - 1  # and anything beyond: how exporters write an open end


def _reshape(node: Node) -> Expr | None:
    wanted = node.lengths(1)
    if wanted is None or not node.shapes_known or not (node.is_symbolic or node.attrs.get("allowzero")):
        return None
    own = shape_of(node.inputs[0])
    if not node.attrs.get("allowzero"):
        wanted = [own[axis] if length is ZERO else length for axis, length in enumerate(wanted)]
    known = product(length for length in wanted if length.value != -1)
    rest = product(own).exact_quotient(known) or product(own) // known
    shape = [rest if length.value == -1 else length for length in wanted]
    if ZERO not in shape:
        return R.reshape(node.inputs[0], shape_expr(shape))
    require(node.builder, product(own), 0, "an empty reshape")
    return R.zeros(shape_expr(shape), dtype_of(node.inputs[0]))  # Relax reads a 0 as "keep"


def expand_by_sizes(node: Node) -> Expr | None:
    """None where it depends on the sizes which side is broadcast."""
    wanted = node.lengths(1)
    if wanted is None or not node.is_symbolic:
        return None
    pairs = list(itertools.zip_longest(shape_of(node.inputs[0])[::-1], wanted[::-1], fillvalue=ONE))[::-1]
    if not all(own is new or ONE in (own, new) for own, new in pairs):
        return None
    return R.broadcast_to(node.inputs[0], shape_expr([new if own is ONE else own for own, new in pairs]))


def aligned(builder: relax.BlockBuilder, operands: Sequence[Expr], given: Set[Size]) -> list[Expr]:
    """Operands to broadcast, of which each axis has one length or 1.

    A mask of length `total` may meet scores of length `past + new`. Each call then checks that they agree.
    """
    result = list(operands)
    if any(known_shape(x) is None for x in operands):
        return result
    shapes = list(map(shape_of, operands))
    for back in range(1, max(map(len, shapes)) + 1):
        lengths = {n: s[-back] for n, s in enumerate(shapes) if len(s) >= back and s[-back] is not ONE}
        sizes = set(find(list(lengths.values()), Size))
        if not sizes or not sizes <= given:
            continue
        common = min(lengths.values(), key=lambda length: length.value is None)
        for n, length in lengths.items():
            if length is not common:
                require(builder, length, common, "broadcasting")
                cut = views.take_range(result[n], len(shapes[n]) - back, ZERO, common)
                result[n] = emit_named(builder, builder.normalize(cut), "broadcasting")
    return result


def _constant_of_shape(node: Node) -> Expr | None:
    shape = node.lengths(0)
    if shape is None:
        return None
    given = node.attrs.get("value")
    value = np.zeros((), np.float32) if given is None else onnx.numpy_helper.to_array(given).reshape(())
    return R.broadcast_to(relax.const(tvm.runtime.tensor(value)), shape_expr(shape))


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
    counted = views.arange(node.builder, start[0], step, greatest(distance, 0).ceildiv(abs(step)))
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
    sizes = [length.ceildiv(count)] * count if sizes is None else sizes
    starts = list(itertools.accumulate(sizes[:-1], lambda a, b: a + b, initial=ZERO))
    for size in sizes[:-1]:
        require(node.builder, 0, size, "a part of a split")
    require(node.builder, starts[-1], length, "a split")
    parts = [views.take_range(x, axis, *bounds) for bounds in itertools.pairwise([*starts, length])]
    return relax.Tuple([node.builder.emit(part) for part in parts]) if count > 1 else x


def slice_by_sizes(node: Node) -> Expr | None:
    """Flips and forward slices with symbolic bounds or lengths, which are taken to need no clamping."""
    starts, ends = node.lengths(1), node.lengths(2)
    if starts is None or ends is None or not node.is_symbolic:
        return None
    axes = node.lengths(3) if node.optional(3) is not None else list(map(as_index, range(len(starts))))
    steps = node.lengths(4) if node.optional(4) is not None else [ONE] * len(starts)
    if axes is None or steps is None or not all(map(_is_forward_or_flip, starts, ends, steps)):
        return None
    x = node.inputs[0]
    for start, end, named, step in zip(starts, ends, axes, steps, strict=True):
        axis = named.hint % x.ty.ndim
        length = shape_of(x)[axis]
        if step.hint < 0:
            x, start, end, step = node.builder.normalize(R.flip(x, axis)), ZERO, length, -step
        first, last = _bound(start, length), _bound(end, length)
        if first.value is not None and last.value is not None:
            last = greatest(first, last)
        if first is not ZERO or last is not length or step is not ONE:
            x = views.take_range(node.builder.normalize(x), axis, first, last, step.hint)
            x = node.builder.normalize(x)
    return x


def _is_forward_or_flip(start: Index, end: Index, step: Index) -> bool:
    whole = start.value == -1 and end.value is not None and end.value <= -_NO_BOUND
    return step.value is not None and (step.value > 0 or (step.value < 0 and whole))


def _bound(bound: Index, length: Index) -> Index:
    if bound.value is not None and length.value is not None:
        return as_index(slice(bound.value, None).indices(length.value)[0])
    if bound.value is not None and abs(bound.value) >= _NO_BOUND:
        return length if bound.value > 0 else ZERO
    return bound + length if bound is not ZERO and (-bound).never_negative else bound


def _pad(node: Node) -> Expr | None:
    x, attrs = node.inputs[0], node.attrs
    if not node.shapes_known:
        return None
    pads = node.lengths(1) if node.opset >= 11 else attrs.get("pads", attrs.get("paddings"))
    axes = node.lengths(3) if node.optional(3) is not None else list(map(as_index, range(x.ty.ndim)))
    if pads is None or axes is None:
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
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Tile": _tile,
    "Split": _split,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
}
