"""Operators that make, move and pick elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import equalized, joinable
from apollo_tvm.frontend.ops.updates import position, written_at
from apollo_tvm.frontend.sizes.lengths import Length, require, shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, axis_of
from apollo_tvm.frontend.torch.scatters import SCATTERS, never_from_the_end
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float


def _same(c: Call, x: Expr, *_: Any) -> Expr:
    return x


def _reshape(c: Call, x: Expr, *_: Any) -> Expr:
    return R.reshape(x, shape_expr(c.shape))


def _fill(c: Call, value: Any, *_: Any) -> Expr:
    return R.broadcast_to(c.cast(value, c.dtype), shape_expr(c.shape))


def _arange(c: Call, start: Any, end: Any, step: Any, *_: Any) -> Expr:
    if isinstance(start, int | Index) and isinstance(step, int):
        return views.arange(c.builder, start, step, c.shape[0])
    counts = c.cast(views.arange(c.builder, 0, 1, c.shape[0]), "float64")
    return R.add(R.multiply(counts, c.cast(step, "float64")), c.cast(start, "float64"))


def _slice_start(start: Length | None, length: Index) -> Index:
    """Past the end, nothing is read."""
    return greatest(views.from_the_end_if_negative(as_index(start or 0), length), 0)


def _along(c: Call, x: Expr, axis: int, first: Index, count: Index, step: int = 1) -> Expr:
    if first.value is not None and count.value is not None and shape_of(x)[axis].value is not None:
        return views.take_range(x, axis, first, first + (count - 1) * step + 1, step)
    shape, firsts, steps = shape_of(x), [ZERO] * x.ty.ndim, [1] * x.ty.ndim
    shape[axis], firsts[axis], steps[axis] = count, first, step
    return views.window(c.builder, x, firsts, steps, shape)


def _slice(c: Call, x: Expr, dim: int, start: Length | None, end: Length | None, step: Length) -> Expr:
    axis = axis_of(x, dim)
    length, count, step = shape_of(x)[axis], c.shape[axis], _fixed(step, "step")
    first = _slice_start(start, length)
    # torch worked the count out, so the two agree unless one of us has clamped wrongly.
    require(c.builder, (first + (count - 1) * step + 1) * least(count, 1), length, "a slice")
    return _along(c, x, axis, first, count, step)


def _select(c: Call, x: Expr, dim: int, index: Length) -> Expr:
    axis = axis_of(x, dim)
    length = shape_of(x)[axis]
    at = views.from_the_end_if_negative(as_index(index), length)
    require(
        c.builder, 0, least(at, length - 1 - at), "an index", f"{index} to lie on an axis of length {length}"
    )
    return _reshape(c, c.emit(_along(c, x, axis, at, ONE)))


def _fixed(number: Length, what: str) -> int:
    if isinstance(number, Index):
        raise NotImplementedError(f"its {what} must be fixed")
    return number


def _split(c: Call, x: Expr, sizes: Sequence[Length], dim: int) -> list[Expr]:
    ends = itertools.accumulate(map(as_index, sizes), initial=ZERO)
    return [views.take_range(x, axis_of(x, dim), *bounds) for bounds in itertools.pairwise(ends)]


def _cat(c: Call, tensors: Sequence[Expr], dim: int) -> Expr:
    parts = [c.cast(x, c.dtype) for x in tensors if ZERO not in shape_of(x)]
    return R.concat(joinable(c.builder, parts, dim, "cat"), dim) if len(parts) > 1 else parts[0]


def _slice_scatter(
    c: Call, x: Expr, part: Expr, dim: int, start: Any, end: Any, step: int, in_place: bool = False
) -> Expr:
    """The form that can be written `in_place` fuses less well with its readers where it is not."""
    axis = axis_of(x, dim)
    length, count = shape_of(x)[axis], shape_of(part)[axis]
    if count is ZERO:
        return x
    first, step = least(_slice_start(start, length), length), _fixed(step, "step")
    require(c.builder, (first + (count - 1) * step + 1) * least(count, 1), length, "a slice")
    if step == 1 and None not in (first.value, count.value, length.value) and not in_place:
        before, after = (
            views.take_range(x, axis, *span) for span in ((ZERO, first), (first + count, length))
        )
        return _cat(c, [c.emit(before), part, c.emit(after)], axis)

    def slice_scatter(whole: te.Tensor, new: te.Tensor, firsts: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            offset = i[axis] - firsts[0]
            hit = tirx.all(offset >= 0, offset // step < new.shape[axis], offset % step == 0)
            return tirx.if_then_else(hit, new(*i[:axis], offset // step, *i[axis + 1 :]), whole(*i))

        return te.compute(whole.shape, element, "slice_scatter")

    part = equalized(
        c.builder, c.cast(part, c.dtype), [*shape_of(x)[:axis], count, *shape_of(x)[axis + 1 :]], "a slice"
    )
    if in_place:
        return written_at(c.builder, x, part, axis, position(c.builder, first), step)
    return c.builder.call_te(slice_scatter, x, part, shape_expr([first]))


def _select_scatter(c: Call, x: Expr, part: Expr, dim: int, index: Any, in_place: bool = False) -> Expr:
    axis = axis_of(x, dim)
    return _slice_scatter(c, x, c.emit(R.expand_dims(part, axis)), axis, index, None, 1, in_place)


def _flip(c: Call, x: Expr, dims: Sequence[int]) -> Expr:
    for dim in dims if c.shape else ():
        x = c.emit(R.flip(x, axis_of(x, dim)))
    return x


def _index(c: Call, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    """As in NumPy, indexed axes that are not neighbours go to the front."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(dtype_of(index) in ("bool", "uint8") for index in given.values()):
        raise NotImplementedError("a mask as an index gives a shape that depends on the data")
    first, rank = min(given), max(index.ty.ndim for index in given.values())
    if max(given) - first >= len(given):
        x, first = c.emit(R.permute_dims(x, [*given, *(n for n in range(x.ty.ndim) if n not in given)])), 0
    shape = shape_expr(c.shape[first : first + rank])
    return views.gather(c.builder, x, [c.emit(R.broadcast_to(i, shape)) for i in given.values()], first)


def _gather(c: Call, x: Expr, dim: int, index: Expr, sparse: bool) -> Expr:
    x, index = (each if each.ty.ndim else c.emit(R.expand_dims(each, 0)) for each in (x, index))
    axis = axis_of(x, dim)
    index = never_from_the_end(c, index, shape_of(x)[axis])
    picked = views.gather_elements(c.builder, x, index, axis)
    return picked if c.shape else _reshape(c, picked)


def _index_select(c: Call, x: Expr, dim: int, index: Expr) -> Expr:
    x = x if x.ty.ndim else c.emit(R.expand_dims(x, 0))
    return _reshape(c, c.emit(views.gather(c.builder, x, [index], axis_of(x, dim), wraps=False)))


def _pad(c: Call, x: Expr, widths: Sequence[Length], mode: str, value: Any = None) -> Expr:
    """torch lists the widths from the last axis on."""
    pairs: list[tuple[Length, Length]] = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    pairs = [(0, 0)] * (x.ty.ndim - len(pairs)) + pairs
    if mode != "constant" and not all(as_index(width).never_negative for width in widths):
        raise NotImplementedError(f"negative widths are not supported in mode {mode}")
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return views.pad(c.builder, x, pairs, mode, c.cast(value or 0, c.dtype))


def _unfold(c: Call, x: Expr, dim: int, size: Length, step: int) -> Expr:
    axis = axis_of(x, dim)
    require(c.builder, size, shape_of(x)[axis], "unfold's window")
    starts = R.expand_dims(c.emit(views.arange(c.builder, 0, step, c.shape[axis])), 1)
    positions = c.emit(R.add(starts, c.emit(views.arange(c.builder, 0, 1, size))))
    windows = c.emit(views.gather(c.builder, x, [positions], axis, wraps=False))
    return R.permute_dims(windows, [*(n for n in range(len(c.shape)) if n != axis + 1), axis + 1])


def _to_copy(c: Call, x: Expr, *_: Any) -> Expr:
    """A float goes to a narrow integer by way of int64, so that it wraps as in torch."""
    narrows = is_float(dtype_of(x)) and c.dtype in ("int8", "uint8", "int16")
    return c.cast(x, "int64") if narrows else x


SHAPING: dict[str, Converter] = {
    **SCATTERS,
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze.dim", "squeeze.dims"), _reshape),
    **dict.fromkeys(("_to_copy", "prims.convert_element_type"), _to_copy),
    "copy": lambda c, _, source, non_blocking: _fill(c, source),
    "expand": _fill,
    "scalar_tensor": _fill,
    "full": lambda c, shape, value, *_: _fill(c, value),
    "full_like": lambda c, x, value, *_: _fill(c, value),
    **dict.fromkeys(("empty.memory_format", "empty_strided", "empty_permuted"), lambda c, *_: _fill(c, 0)),
    "arange.start_step": _arange,
    "permute": lambda c, x, dims: R.permute_dims(x, [axis_of(x, dim) for dim in dims]) if dims else x,
    "repeat": lambda c, x, times: views.tile(x, times),
    "flip": _flip,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split_with_sizes": _split,
    "cat": _cat,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "unfold": _unfold,
    "embedding": lambda c, table, ids, *_: views.gather(c.builder, table, [ids], 0, wraps=False),
    "index_select": _index_select,
    "index.Tensor": _index,
    "gather": _gather,
    "pad": _pad,
    "constant_pad_nd": lambda c, x, widths, value: _pad(c, x, widths, "constant", value),
}
IN_PLACE: dict[str, Converter] = {
    "slice_scatter": partial(_slice_scatter, in_place=True),
    "select_scatter": partial(_select_scatter, in_place=True),
}
