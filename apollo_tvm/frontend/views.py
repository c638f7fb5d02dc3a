"""Indexing and padding as single primitives that fuse, for both importers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx, topi
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.sizes import Length, require, shape_expr, shape_of, size_expr
from relay_passes.expr.index import ONE, Index, as_index, greatest
from relay_passes.expr.parse import dtype_of

SHORT_SCAN = 512  # up to here a masked sum for each element beats a launch of TVM's own scan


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
    spaced = R.reshape(x, shape_expr([n for length in lengths for n in (1, length)]))
    repeated = R.broadcast_to(spaced, shape_expr([n for pair in pairs for n in pair]))
    return R.reshape(repeated, shape_expr([length * count for count, length in pairs]))


def pad(
    builder: relax.BlockBuilder, x: Expr, widths: Sequence[tuple[Length, Length]], mode: str, fill: Expr
) -> Expr:
    """`mode` is constant, edge, reflect or wrap. A negative width cuts, before anything is added."""
    # From the widths as given, so that padding by `m - n` makes the length `m`, whichever is greater.
    shape = shape_expr([n + before + after for n, (before, after) in zip(shape_of(x), widths, strict=True)])
    for axis, (before, after) in enumerate(widths):
        start, cut = (greatest(-as_index(width), 0) for width in (before, after))
        if start.value != 0 or cut.value != 0:
            require(builder, start + cut, shape_of(x)[axis], "negative padding")
            x = builder.emit(take_range(x, axis, start, shape_of(x)[axis] - cut))
    added = [(greatest(before, 0), greatest(after, 0)) for before, after in widths]
    lengths = shape_of(x)
    padded = [axis for axis, (before, after) in enumerate(added) if (before + after).value != 0]
    for axis in padded if mode != "constant" else ():
        require(builder, 1, lengths[axis], f"{mode} padding")
    once = [all((n - 1 - w).never_negative for w in pair) for n, pair in zip(lengths, added, strict=True)]

    def compute(data: te.Tensor, outside: te.Tensor, shape: Any, starts: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = [i[axis] - starts[axis] for axis in range(len(i))]
            if mode == "constant":
                inside = [tirx.all(at[axis] >= 0, at[axis] < data.shape[axis]) for axis in padded]
                return tirx.if_then_else(tirx.all(*inside), data(*at), outside())
            for axis in padded:
                at[axis] = folded_in(at[axis], data.shape[axis], mode, once[axis])
            return data(*at)

        return te.compute(shape, element, "pad")

    starts = shape_expr([before for before, _ in added])
    return builder.call_te(compute, x, fill, shape, starts, primfunc_name_hint="pad") if padded else x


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
    if length is None or length > SHORT_SCAN:
        return R.cumsum(x, axis, dtype_of(x))

    def cumsum(data: te.Tensor) -> te.Tensor:
        k, zero = te.reduce_axis((0, data.shape[axis]), "k"), tirx.const(0, dtype_of(x))

        def element(*i: Any) -> Any:
            return te.sum(tirx.Select(k <= i[axis], data(*i[:axis], k, *i[axis + 1 :]), zero), axis=k)

        return te.compute(data.shape, element, "cumsum")

    return builder.call_te(cumsum, x)
