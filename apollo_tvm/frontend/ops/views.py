"""Indexing and padding as single primitives that fuse, for both importers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx, topi
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.sizes.lengths import Length, require, shape_expr, shape_of, size_expr
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least, product
from relay_passes.expr.parse import dtype_of
from relay_passes.limits import MAX_ELEMENTS

CORNER = "apollo.corner"  # on a PrimFunc: it takes the first elements along each axis
_NO_BOUND = (2**31 - 1, 1 - 2**31, -(2**31))  # how some exporters write an open end
SHORT_SCAN, FEW_TERMS = 512, 1 << 22  # up to both, a masked sum for each element beats a launch of a scan


def from_the_end(index: Any, extent: Any) -> Any:
    index = index.astype("int64")
    return tirx.Select(index < 0, index + extent, index)


def gather(
    builder: relax.BlockBuilder, x: Expr, indices: Sequence[Expr], axis: int, wraps: bool = True
) -> Expr:
    """`x[:, i, j, :]`: index tensors of one shape replace as many axes, from `axis` on."""

    def compute(data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        end = axis + len(tensors[0].shape)
        shape = [*data.shape[:axis], *tensors[0].shape, *data.shape[axis + len(tensors) :]]

        def element(*i: Any) -> Any:
            found = [tensor(*i[axis:end]) for tensor in tensors]
            if wraps:
                found = list(map(from_the_end, found, data.shape[axis:]))
            return data(*i[:axis], *found, *i[end:])

        return te.compute(shape, element, "gather")

    return builder.call_te(compute, x, *indices, primfunc_name_hint="gather")


def gather_elements(builder: relax.BlockBuilder, x: Expr, indices: Expr, axis: int) -> Expr:
    for other, (taken, length) in enumerate(zip(shape_of(indices), shape_of(x), strict=True)):
        if other != axis:
            require(builder, taken, length, "gather's indices")

    def compute(data: te.Tensor, positions: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            return data(*i[:axis], from_the_end(positions(*i), data.shape[axis]), *i[axis + 1 :])

        return te.compute(positions.shape, element, "gather")

    return builder.call_te(compute, x, indices, primfunc_name_hint="gather_elements")


def arange(builder: relax.BlockBuilder, start: Length, step: int, count: Length) -> Expr:
    def compute(shape: Any, first: Any) -> te.Tensor:
        return te.compute(shape, lambda i: first[0] + i * step, "arange")

    return builder.call_te(compute, shape_expr([count]), shape_expr([start]), primfunc_name_hint="arange")


def take_range(x: Expr, axis: int, start: Index, stop: Index, step: int = 1) -> Expr:
    """Symbolic bounds that leave the axis are refused when the model is called."""
    return R.strided_slice(x, [axis], [size_expr(start)], [size_expr(stop)], [step], assume_inbound=True)


def from_the_end_if_negative(bound: Index, length: Index) -> Index:
    if bound.never_negative:
        return bound
    return bound + length * least(greatest(-bound, 0), 1)


def window(
    builder: relax.BlockBuilder,
    x: Expr,
    firsts: Sequence[Length],
    steps: Sequence[int],
    shape: Sequence[Length],
) -> Expr:
    """A slice of every axis. The caller has clamped it."""

    def strided_slice(data: te.Tensor, shape: Any, first: Any) -> te.Tensor:
        return te.compute(
            shape, lambda *i: data(*(first[n] + i[n] * s for n, s in enumerate(steps))), "slice"
        )

    marks = {CORNER: [1]} if set(map(as_index, firsts)) == {as_index(0)} and set(steps) == {1} else {}
    return builder.call_te(
        strided_slice, builder.normalize(x), shape_expr(shape), shape_expr(firsts), primfunc_attrs=marks
    )


def clamped_range(
    start: Index, end: Index, step: int, length: Index, python: bool = False
) -> tuple[Index, int, Index]:
    """The first position, the step and the count of `x[start:end:step]`.

    Going backward from before the first element, ONNX takes that element, and `python` nothing.
    """
    if start.value is not None and end.value is not None and length.value is not None:
        taken = range(*slice(max(start.value, -length.value - python), end.value, step).indices(length.value))
        return as_index(max(taken.start, 0)), step if len(taken) > 1 else 1, as_index(len(taken))
    step = max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))

    def position(bound: Index) -> Index:
        if bound.value is not None and (abs(bound.value) >= MAX_ELEMENTS or bound.value in _NO_BOUND):
            return length if bound.value > 0 else as_index(-1 if step < 0 else 0)
        return from_the_end_if_negative(bound, length)

    start, end = position(start), position(end)
    if step < 0:
        first = least(greatest(start, -python), length - 1)
        return first, step, greatest(least(first - end, first + 1), 0).ceildiv(-step)
    end = least(end, length)
    return greatest(start, 0), step, greatest(least(end - start, end), 0).ceildiv(step)


def reshape(builder: relax.BlockBuilder, x: Expr, shape: Sequence[Length]) -> Expr:
    """To lengths whose product the caller has checked."""

    def compute(data: te.Tensor, lengths: Any) -> te.Tensor:
        return topi.reshape(data, [lengths[n] for n in range(len(shape))])

    return builder.emit_te(
        compute, builder.normalize(x), shape_expr([*shape, 0]), primfunc_name_hint="reshape"
    )


def tile(x: Expr, times: Sequence[Length]) -> Expr:
    lengths = [ONE] * (len(times) - x.ty.ndim) + shape_of(x)
    pairs = list(zip(times, lengths, strict=True))
    if any((length * count).value == 0 for count, length in pairs):  # to a reshape, 0 means "keep this axis"
        return R.zeros(shape_expr([length * count for count, length in pairs]), dtype_of(x))
    if all(ONE in (as_index(count), length) for count, length in pairs):
        return R.broadcast_to(x, shape_expr([length * count for count, length in pairs]))
    spaced = R.reshape(x, shape_expr([n for length in lengths for n in (1, length)]))
    repeated = R.broadcast_to(spaced, shape_expr([n for pair in pairs for n in pair]))
    return R.reshape(repeated, shape_expr([length * count for count, length in pairs]))


def pad(
    builder: relax.BlockBuilder, x: Expr, widths: Sequence[tuple[Length, Length]], mode: str, fill: Expr
) -> Expr:
    """`mode` is constant, edge, reflect or wrap. A negative width cuts, before anything is added."""
    # From the widths as given, so that padding by `m - n` makes the length `m`, whichever is greater.
    shape = [n + before + after for n, (before, after) in zip(shape_of(x), widths, strict=True)]
    if all(as_index(width) is ZERO for pair in widths for width in pair):
        return x
    if mode == "constant":
        return framed(builder, x, [before for before, _ in widths], shape, fill)
    cuts = [[greatest(-as_index(width), 0) for width in pair] for pair in widths]
    kept = [n - start - end for n, (start, end) in zip(shape_of(x), cuts, strict=True)]
    added = [(greatest(before, 0), greatest(after, 0)) for before, after in widths]
    padded = [axis for axis, (before, after) in enumerate(added) if (before + after).value != 0]
    for axis, length in enumerate(kept):
        require(builder, int(axis in padded), length, f"{mode} padding")
    once = [all((n - 1 - w).never_negative for w in pair) for n, pair in zip(kept, added, strict=True)]

    def compute(data: te.Tensor, shape: Any, firsts: Any, lengths: Any, starts: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = [i[axis] - starts[axis] for axis in range(len(i))]
            for axis in padded:
                at[axis] = folded_in(at[axis], lengths[axis], mode, once[axis])
            return data(*(first + position for first, position in zip(firsts, at, strict=True)))

        return te.compute(shape, element, "pad")

    lists = shape, [start for start, _ in cuts], kept, [before for before, _ in added]
    return builder.call_te(compute, x, *map(shape_expr, lists), primfunc_name_hint="pad")


def framed(
    builder: relax.BlockBuilder,
    x: Expr,
    starts: Sequence[Length],
    shape: Sequence[Length],
    fill: Expr | None = None,
) -> Expr:
    """A tensor of this shape that holds `fill`, or zeros, with as much of `x` as fits laid in at `starts`."""
    spans = zip(map(as_index, starts), shape_of(x), map(as_index, shape), strict=True)
    edged = [
        a for a, (start, own, new) in enumerate(spans) if not least(-start, own + start - new).never_negative
    ]

    def frame(data: te.Tensor, outside: te.Tensor, shape: Any, starts: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = [position - start for position, start in zip(i, starts, strict=True)]
            inside = [tirx.all(at[axis] >= 0, at[axis] < data.shape[axis]) for axis in edged]
            return tirx.if_then_else(tirx.all(*inside), data(*at), outside()) if edged else data(*at)

        return te.compute(shape, element, "pad")

    fill = relax.const(0, dtype_of(x)) if fill is None else fill
    return builder.call_te(frame, x, fill, shape_expr(shape), shape_expr(starts), primfunc_name_hint="pad")


def folded_in(at: Any, length: Any, mode: str, once: bool) -> Any:
    last = length - 1
    if mode == "edge":
        return tirx.min(tirx.max(at, 0), last)
    if mode == "wrap":
        return at % length
    if mode != "reflect":
        raise NotImplementedError(f"padding mode {mode!r} is not supported")
    at = tirx.max(at, -at) if once else at % tirx.max(2 * last, 1)
    return tirx.min(at, 2 * last - at)


def running_sum(builder: relax.BlockBuilder, x: Expr, axis: int) -> Expr:
    length = shape_of(x)[axis].value
    if length is None or length > SHORT_SCAN or length * (product(shape_of(x)).value or 0) > FEW_TERMS:
        return R.cumsum(x, axis, dtype_of(x))

    def cumsum(data: te.Tensor) -> te.Tensor:
        k, zero = te.reduce_axis((0, data.shape[axis]), "k"), tirx.const(0, dtype_of(x))

        def element(*i: Any) -> Any:
            return te.sum(tirx.Select(k <= i[axis], data(*i[:axis], k, *i[axis + 1 :]), zero), axis=k)

        return te.compute(data.shape, element, "cumsum")

    return builder.call_te(cumsum, x)
