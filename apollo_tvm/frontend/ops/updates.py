"""Rows laid into a tensor. `lower/updates.py` has them written in place where the tensor is given up."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr

from apollo_tvm.frontend.sizes.lengths import Length, shape_expr, shape_of, size_tensor
from relay_passes.expr.index import as_index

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
