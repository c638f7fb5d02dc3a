"""Operators that write by index. Those that add become one scatter of rows along the first axis."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.updates import rows_of_scatter, written_at
from apollo_tvm.frontend.sizes.lengths import Length, require, shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, axis_of
from relay_passes.expr.index import ONE, ZERO, Index, as_index, product
from relay_passes.expr.parse import dtype_of


def _whole(c: Call, number: Length) -> Expr:
    value = as_index(number).value
    return c.cast(number if value is None else value, "int64")


def never_from_the_end(c: Call, index: Expr, length: Index) -> Expr:
    """For a reader that wraps negative indices, where torch refuses them: they stay negative."""
    index = c.cast(index, "int64")
    return c.emit(R.where(R.less(index, _whole(c, 0)), R.subtract(index, _whole(c, length)), index))


def _shaped(c: Call, x: Expr, shape: Sequence[Length]) -> Expr:
    x = c.emit(x)
    return x if shape_of(x) == list(map(as_index, shape)) else c.emit(R.reshape(x, shape_expr(shape)))


def _permuted(c: Call, x: Expr, order: Sequence[int]) -> Expr:
    return x if list(order) == sorted(order) else c.emit(R.permute_dims(x, order))


def _positions(c: Call, shape: Sequence[Index], axis: int) -> Expr:
    """Each element's position along `axis`, to be broadcast to `shape`."""
    counts = views.arange(c.builder, 0, 1, shape[axis])
    return _shaped(c, counts, [shape[axis]] + [1] * (len(shape) - 1 - axis))


def _checked(c: Call, index: Expr, length: Index, wraps: bool) -> Expr:
    """The index as a position from the start. It is read from a range, since gathers check their bounds."""
    return c.emit(views.gather(c.builder, _positions(c, [length], 0), [index], 0, wraps))


def _add_rows(c: Call, x: Expr, rows: Expr, updates: Expr, axes: int = 1) -> Expr:
    """`x[rows] += updates`, with the first `axes` axes of `x` counted as one."""
    if dtype_of(x) == "bool":
        raise NotImplementedError("truth values cannot be added by index")
    shape, count = shape_of(x), product(shape_of(rows))
    if count is ZERO:
        return x
    table = _shaped(c, x, [product(shape[:axes]), *shape[axes:]])
    rows, updates = _shaped(c, c.cast(rows, "int64"), [count, 1]), _shaped(c, updates, [count, *shape[axes:]])
    return _shaped(c, R.scatter_nd(table, rows, updates, reduction="add"), shape)


def _flat_index(c: Call, positions: Sequence[Expr], lengths: Sequence[Index]) -> Expr:
    terms = (R.multiply(at, _whole(c, product(lengths[n + 1 :]))) for n, at in enumerate(positions))
    return c.emit(functools.reduce(R.add, terms))


def _add_at(c: Call, x: Expr, given: dict[int, Expr], value: Expr) -> Expr:
    """`x[:, i, j] += value`, in which repeated indices add up."""
    shape, first, rank = shape_of(x), min(given), max(index.ty.ndim for index in given.values())
    lengths, others = [shape[axis] for axis in given], [n for n in range(len(shape)) if n not in given]
    if len(given) == 1:
        rows = given[first]
    else:
        rows = _flat_index(c, [_checked(c, i, shape[axis], True) for axis, i in given.items()], lengths)
    first = first if max(given) - first < len(given) else 0  # indexed axes that are apart go to the front
    kept = [shape[axis] for axis in others]
    value = c.emit(
        R.broadcast_to(c.operand(value), shape_expr([*kept[:first], *shape_of(rows), *kept[first:]]))
    )
    value = _permuted(
        c, value, [*range(first, first + rank), *range(first), *range(first + rank, value.ty.ndim)]
    )
    order = [*given, *others]
    result = _add_rows(c, _permuted(c, c.operand(x), order), rows, value, len(given))
    return _permuted(c, result, [order.index(axis) for axis in range(len(shape))])


def _put_at(c: Call, x: Expr, given: dict[int, Expr], value: Expr) -> Expr:
    """`x[:, i, j] = value`, in which the last of repeated indices stays. `x` itself is never rearranged."""
    shape, first, end = shape_of(x), min(given), max(given) + 1
    if end - first != len(given) or dtype_of(x) == "bool":
        raise NotImplementedError("an assignment by index needs neighbouring axes, of numbers")
    checked = [_checked(c, index, shape[axis], True) for axis, index in given.items()]
    picked = shape_of(c.emit(functools.reduce(R.add, checked)))
    rows, kept = [*shape[:first], *picked], shape[end:]
    if ZERO in (*rows, *kept):
        return x
    value = c.cast(value, c.dtype)
    value = _shaped(c, value, shape_of(value)[-len(rows) - len(kept) :] if rows or kept else [])
    value = c.emit(R.broadcast_to(value, shape_expr([*rows, *kept])))
    if len(given) == 1 and product(picked) is ONE:
        require(c.builder, 1, shape[first], "an assignment by index")
        new = _shaped(c, value, [*shape[:first], 1, *kept])
        return written_at(c.builder, x, new, first, _shaped(c, checked[0], []))
    places = [*(_positions(c, rows, axis) for axis in range(first)), *checked]
    tuples = R.concat([R.expand_dims(R.broadcast_to(at, shape_expr(rows)), -1) for at in places], -1)
    return R.scatter_nd(x, c.emit(tuples), value)


def _index_put(c: Call, x: Expr, indices: Sequence[Expr | None], value: Expr, accumulate: bool) -> Expr:
    """Adds or puts through integers, or puts one number through a mask."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not any(dtype_of(index) in ("bool", "uint8") for index in given.values()):
        return (_add_at if accumulate else _put_at)(c, x, given, value)
    axis, mask = next(iter(given.items()))
    if len(given) > 1 or dtype_of(mask) != "bool" or value.ty.ndim:
        raise NotImplementedError("through a mask, only a single number can be assigned")
    trailing = x.ty.ndim - axis - mask.ty.ndim
    value = R.add(x, c.cast(value, c.dtype)) if accumulate else c.cast(value, c.dtype)
    return R.where(R.reshape(mask, shape_expr(shape_of(mask) + [1] * trailing)), value, x)


def _index_add(c: Call, x: Expr, dim: int, index: Expr, source: Expr, alpha: Any) -> Expr:
    axis, x = axis_of(x, dim), _shaped(c, x, c.shape or [1])
    index = never_from_the_end(c, _shaped(c, index, shape_of(index) or [1]), shape_of(x)[axis])
    source = source if alpha == 1 else c.emit(R.multiply(c.operand(source), c.operand(alpha)))
    return _shaped(c, _add_at(c, x, {axis: index}, source), c.shape)


def corner_under(c: Call, source: Expr, index: Expr) -> Expr:
    """The corner of a scatter's source that the index covers."""
    for axis, (taken, length) in enumerate(zip(shape_of(index), shape_of(source), strict=True)):
        if taken != length:
            source = c.emit(views.take_range(source, axis, ZERO, taken))
    return source


def _scatter_add(c: Call, x: Expr, dim: int, index: Expr, source: Expr) -> Expr:
    if ZERO in shape_of(index):
        return x
    axis = axis_of(x, dim)
    x, index, source = (_shaped(c, each, shape_of(each) or [1]) for each in (x, index, source))
    updates, shape = c.operand(corner_under(c, source, index)), shape_of(x)
    covered = shape_of(index := rows_of_scatter(c.builder, x, index, axis))
    positions = [_positions(c, covered, n) for n in range(len(covered))]
    positions[axis] = _checked(c, index, shape[axis], False)
    for other in set(range(len(covered))) - {axis}:
        require(c.builder, covered[other], shape[other], "scatter's indices")
    rows = _flat_index(c, positions, shape[: len(covered)])
    return _shaped(c, _add_rows(c, c.operand(x), rows, updates, len(covered)), c.shape)


def _scatter_one(c: Call, x: Expr, dim: int, index: Expr, source: Any) -> Expr:
    """One element of each row, as in a one-hot encoding or the gradient of a maximum, is a comparison."""
    axis = axis_of(x, dim)
    if shape_of(index) != [ONE if n == axis else length for n, length in enumerate(c.shape)] or not c.shape:
        raise NotImplementedError("a scatter must add, or write one element of every row")
    hit = R.equal(_positions(c, c.shape, axis), _checked(c, index, c.shape[axis], False))
    return R.where(
        hit, c.cast(corner_under(c, source, index) if isinstance(source, Expr) else source, c.dtype), x
    )


def _embedding_backward(c: Call, grad: Expr, ids: Expr, count: Length, padding: Length, by_use: bool) -> Expr:
    def filled(value: int, shape: Sequence[Length]) -> Expr:
        return c.emit(R.broadcast_to(c.operand(value), shape_expr(shape)))

    if ZERO in shape_of(ids):
        return filled(0, c.shape)
    rows, grad = never_from_the_end(c, ids, c.shape[0]), c.operand(grad)
    if by_use:
        uses = _add_rows(c, filled(0, [count, 1]), rows, filled(1, [*shape_of(ids), 1]))
        grad = R.divide(grad, views.gather(c.builder, uses, [ids], 0, wraps=False))
    if padding != -1:
        grad = R.where(R.expand_dims(R.equal(rows, _whole(c, padding)), -1), c.operand(0), grad)
    return _add_rows(c, filled(0, c.shape), rows, grad)


SCATTERS: dict[str, Converter] = {
    "index_put": _index_put,
    "index_add": _index_add,
    "scatter_add": _scatter_add,
    "scatter.src": _scatter_one,
    "scatter.value": _scatter_one,
    "embedding_dense_backward": _embedding_backward,
}
