"""Rows laid into a tensor. `lower/updates.py` has them written in place where the tensor is given up."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.sizes.lengths import Length, shape_expr, shape_of, size_tensor
from relay_passes.bindings import known_shape, op_name
from relay_passes.expr.index import ONE, as_index

WRITES_ALONG = "apollo.writes_along"  # on the PrimFunc of `written_at`: the axis and the step
APPENDS = "apollo.appends"  # on the same: nothing that it overwrites is in use


def written_at(
    builder: relax.BlockBuilder,
    base: Expr,
    new: Expr,
    axis: int,
    start: Expr,
    step: int = 1,
    length: Length | None = None,
    appends: bool = False,
) -> Expr:
    """`base`, with `new` from `start` on: one int64, or one for each sample. The caller checks that it fits.

    With a `length`, the axis gets that length, and all that follows the new rows is 0.
    """
    shape = shape_of(base)
    shape[axis] = shape[axis] if length is None else as_index(length)

    def write(old: te.Tensor, rows: te.Tensor, first: te.Tensor, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            offset, kept = i[axis] - first(*i[: first.ndim]), old(*i)
            if length is not None:
                kept = tirx.if_then_else(
                    tirx.all(offset < 0, i[axis] < old.shape[axis]), kept, tirx.const(0, old.dtype)
                )
            hit = tirx.all(offset >= 0, offset // step < rows.shape[axis], offset % step == 0)
            return tirx.if_then_else(hit, rows(*i[:axis], offset // step, *i[axis + 1 :]), kept)

        return te.compute(lengths, element, "write")

    attributes = {WRITES_ALONG: [axis, step]} | ({APPENDS: [1]} if appends else {})
    return builder.emit_te(write, base, new, start, shape_expr(shape), primfunc_attrs=attributes)


def position(builder: relax.BlockBuilder, at: Length) -> Expr:
    """A `start` that follows from the shapes."""
    at = as_index(at)
    return size_tensor(builder, np.array(at, object)) if at.value is None else relax.const(at.value, "int64")


def rows_of_scatter(builder: relax.BlockBuilder, x: Expr, indices: Expr, axis: int) -> Expr:
    """The indices of a scatter of elements, less the last axes along which they were only broadcast.

    The scatter then moves whole rows, as when a graph network sums the messages that reach each node.
    """
    source = indices
    while isinstance(source, relax.Var) and (made := builder.lookup_binding(source)) is not None:
        source = made
    if op_name(source) != "broadcast_to" or known_shape(source.args[0]) is None:
        return indices
    covered, given, rank = shape_of(indices), shape_of(source.args[0]), indices.ty.ndim
    given = [ONE] * (rank - len(given)) + given
    while rank > axis + 1 and given[rank - 1] is ONE and covered[rank - 1] is shape_of(x)[rank - 1]:
        rank -= 1
    return builder.emit(
        R.broadcast_to(R.reshape(source.args[0], shape_expr(given[:rank])), shape_expr(covered[:rank]))
    )
