"""Operators that give the same elements another shape, or repeat, join, cut or pad them."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.late_lengths import (
    POSSIBLE,
    UNIT_LENGTH,
    ZERO_LENGTH,
    chosen_axes,
    element_count,
    fits,
)
from apollo_tvm.frontend.onnx.node import Converter, Node, first_of, results
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import expanded, joinable
from apollo_tvm.frontend.sizes.lengths import (
    Computed,
    Length,
    require,
    require_equal,
    shape_expr,
    shape_of,
)
from relay_passes.bindings import array_of, as_constant, is_constant
from relay_passes.expr.index import ONE, ZERO, Index, Size, as_index, least, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.term import find
from relay_passes.limits import MAX_NODES


def _late_reshape(node: Node) -> Expr | None:
    def rule(own: list[Any], wanted: list[Any]) -> Computed:
        if not node.attrs.get("allowzero"):
            wanted = [tirx.Select(n == 0, m, n) for n, m in zip(wanted, own, strict=False)] + wanted[
                len(own) :
            ]
        known = element_count([tirx.Select(n == -1, UNIT_LENGTH, n) for n in wanted])
        rest = (element_count(own) / tirx.max(known, 1.0)).astype("int64")
        lengths = [tirx.Select(n == -1, rest, n) for n in wanted]
        unknown = sum(((n == -1).astype("int64") for n in wanted), ZERO_LENGTH)
        return lengths, [element_count(lengths) == element_count(own), unknown <= 1]

    if not node.is_late(1):
        return None
    return views.reshape(
        node.builder,
        node.inputs[0],
        node.computed_lengths(rule, "a shape with as many elements as its input", node.inputs[1]),
    )


def _reshape(node: Node) -> Expr | None:
    wanted = node.lengths(1)
    if wanted is None or not node.shapes_known or not (node.is_symbolic or node.attrs.get("allowzero")):
        return None
    own = shape_of(node.inputs[0])
    if not node.attrs.get("allowzero"):
        wanted = [own[axis] if length is ZERO else length for axis, length in enumerate(wanted)]
        if as_index(-1) in wanted:
            wanted[: len(own)] = map(partial(_unless_empty, node), wanted, own)
    node.facts.same_size(own, wanted)
    rest = _quotient(product(own), [length for length in wanted if length.value != -1])
    shape = [node.derived.named(rest if length.value == -1 else length) for length in wanted]
    node.facts.splits(own, shape, node.title, node.importer.feeds_a_product())
    if ZERO not in shape:
        return R.reshape(node.inputs[0], shape_expr(shape))
    require(node.builder, product(own), 0, "an empty reshape")
    return R.zeros(shape_expr(shape), dtype_of(node.inputs[0]))


def _quotient(whole: Index, factors: list[Index]) -> Index:
    """The factors that cancel go first, so `b * h * w` over `b`, 2 and `w` is `h // 2`."""
    divisor = ONE
    for factor in factors:
        exact = whole.exact_quotient(factor)
        whole, divisor = (whole, divisor * factor) if exact is None else (exact, divisor)
    return whole // divisor


def _unless_empty(node: Node, wanted: Index, own: Index) -> Index:
    """An open length that turns out to be 0 stands for the input's `own`, and the -1 then makes up for it.

    A length that says so cancels against no other, which would slow every later product. Before one, such a
    call is refused.
    """
    if wanted.value is not None or own.exact_quotient(wanted) is not None or (wanted - 1).never_negative:
        return wanted
    if node.importer.feeds_a_product():
        require(
            node.builder, least(own, 1), wanted * wanted, node.title, f"{wanted} not to be 0, or allowzero=1"
        )
        return wanted
    return node.derived.named(wanted + own * (1 - least(wanted, 1))) if wanted.never_negative else wanted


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
        node.facts.joins(first, other, node.title)
    return R.concat(joinable(node.builder, node.inputs, axis, node.title), axis)


def _late_tile(node: Node) -> Expr | None:
    if not node.is_late(1):
        return None
    return views.tile(
        node.inputs[0],
        node.computed_lengths(lambda own, times: (times, [fits([*own, *times])]), POSSIBLE, node.inputs[1]),
    )


def _tile(node: Node) -> Expr | None:
    times = node.lengths(1)
    if times is None or not node.shapes_known:
        return None
    if ZERO in times:
        shape = [count * length for count, length in zip(times, shape_of(node.inputs[0]), strict=True)]
        return R.zeros(shape_expr(shape), dtype_of(node.inputs[0]))
    return views.tile(node.inputs[0], times)


def _late_split(node: Node) -> Expr | None:
    if not node.is_late(1):
        return None
    x, axis = node.inputs[0], node.attrs.get("axis", 0) % node.inputs[0].ty.ndim

    def rule(own: list[Any], sizes: list[Any]) -> Computed:
        return sizes, [sum(sizes, ZERO_LENGTH) == own[axis], *(size <= own[axis] for size in sizes)]

    bounds = itertools.accumulate(
        node.computed_lengths(rule, "parts that add up to its axis", node.inputs[1]), initial=ZERO
    )
    return results(
        *(node.builder.emit(views.take_range(x, axis, *pair)) for pair in itertools.pairwise(bounds))
    )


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


def _split_to_sequence(node: Node) -> Expr:
    """TVM's makes its chunks equal, where only the last should be short."""
    x, given = node.inputs[0], node.optional(1)
    axis, sizes = range(x.ty.ndim)[node.attrs.get("axis", 0)], [ONE] if given is None else node.lengths(1)
    length = shape_of(x)[axis]
    if sizes is not None and (given is None or not given.ty.ndim):
        chunk = sizes[0]
        count = (
            (length.exact_quotient(chunk) or length.ceildiv(chunk)).value
            if (chunk.value or 1) > 0 and chunk is not ZERO
            else None
        )
        sizes = (
            None
            if count is None or count > MAX_NODES
            else [*[chunk] * (count - 1), length - chunk * (count - 1)][:count]
        )
    if sizes is None:
        raise NotImplementedError("the number of its parts and their lengths must follow from the shapes")
    require_equal(node.builder, sum(sizes, ZERO), length, node.title)
    for size in sizes:
        require(node.builder, 0, size, "a part of a split")
    parts = (
        views.take_range(x, axis, *ends)
        for ends in itertools.pairwise(itertools.accumulate(sizes, initial=ZERO))
    )
    drops = given is None and not node.attrs.get("keepdims", 1)
    return relax.Tuple([node.builder.emit(R.squeeze(part, [axis]) if drops else part) for part in parts])


def _late_pad(node: Node) -> Expr | None:
    if not node.is_late(1, 3):
        return None
    x, rank, mode = node.inputs[0], node.inputs[0].ty.ndim, node.attrs.get("mode", b"constant").decode()
    named = relax.const(list(range(rank)), "int64") if node.optional(3) is None else node.inputs[3]

    def rule(own: list[Any], pads: list[Any], axes: list[Any]) -> Computed:
        if len(pads) != 2 * len(axes):
            raise ValueError(f"it has {len(pads)} pads for {len(axes)} axes")
        axes, valid = chosen_axes(rank, axes)
        lengths = []
        for number, length in enumerate(own):
            before, after = (
                sum(
                    (tirx.Select(axis == number, n, ZERO_LENGTH) for axis, n in zip(axes, side, strict=True)),
                    ZERO_LENGTH,
                )
                for side in (pads[: len(axes)], pads[len(axes) :])
            )
            kept = length + tirx.min(before, 0) + tirx.min(after, 0)
            lengths += [tirx.max(-before, 0), tirx.max(kept, 0), tirx.max(before, 0), length + before + after]
            if mode != "constant":
                valid.append(tirx.any(kept > 0, length + before + after == 0))
        return lengths, [*valid, fits(lengths[3::4])]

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


def _transpose(node: Node) -> Expr | None:
    """TVM would copy a weight three times."""
    x = node.inputs[0]
    return (
        as_constant(array_of(x).transpose(node.attrs.get("perm"))) if is_constant(x) and x.ty.ndim else None
    )


SHAPING: dict[str, Converter] = {
    "Transpose": _transpose,
    "Reshape": first_of(_late_reshape, _reshape),
    "Expand": _expand,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Concat": _concat,
    "Tile": first_of(_late_tile, _tile),
    "SplitToSequence": _split_to_sequence,
    "Split": first_of(_late_split, _split),
    "Pad": first_of(_late_pad, _pad),
}
