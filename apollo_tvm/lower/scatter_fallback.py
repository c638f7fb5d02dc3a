"""Make the scatters that are left to TVM safe. Its kernels check no index, and its extremes drop NaN."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op as R

from relay_passes.bindings import Editor, known_shape, op_name
from relay_passes.expr.parse import CHECKED, dtype_of
from relay_passes.expr.scalar import is_float

_OUTSIDE = "a scatter's index is out of bounds"
Claim = Callable[[relax.Var], relax.Expr | None]
"""Gives our own kernel for the scatter that a variable is bound to, if there is one."""


def made_safe(editor: Editor, variable: relax.Var, scatter: relax.Call, claim: Claim) -> relax.Expr | None:
    if not all(known_shape(each) is not None for each in scatter.args):
        return None
    x, indices, updates = scatter.args
    is_nd, name = op_name(scatter) == "scatter_nd", variable.name
    lengths = list(x.ty.shape.values) if is_nd else [x.ty.shape.values[int(scatter.attrs.axis)]]
    places = editor.builder.call_te(_from_the_start, indices, relax.ShapeExpr(lengths), is_nd)
    result = relax.Call(scatter.op, [x, editor.emit(places, f"{name}/places"), updates], scatter.attrs)
    if not is_nd or scatter.attrs.reduction not in ("max", "min") or not is_float(dtype_of(x)):
        return result
    counted = (
        editor.emit(R.astype(R.isnan(R.astype(each, "float32")), "float32"), f"{name}/nan")
        for each in (x, updates)
    )
    count = editor.emit(R.scatter_nd(next(counted), indices, next(counted), "add"), f"{name}/count")
    if (own := claim(count)) is not None:
        count = editor.emit(own, count.name)
    is_clean = R.equal(count, relax.const(0, "float32"))
    return R.where(is_clean, result, R.astype(relax.const(math.nan, "float32"), dtype_of(x)))


def _from_the_start(indices: te.Tensor, lengths: Any, names_axes: bool) -> te.Tensor:
    """Checked indices that are not negative. With `names_axes`, the last axis picks one of the `lengths`."""

    def place(*i: Any) -> Any:
        picked = (n * (i[-1] == axis).astype("int64") for axis, n in enumerate(lengths))
        at, length = indices(*i).astype("int64"), sum(picked) if names_axes else lengths[0]
        if not str(indices.dtype).startswith("u"):
            at = tirx.Select(at < 0, at + length, at)
        return tirx.call_pure_extern("int64", CHECKED, at, tirx.all(at >= 0, at < length), _OUTSIDE)

    return te.compute(indices.shape, place, "places")
