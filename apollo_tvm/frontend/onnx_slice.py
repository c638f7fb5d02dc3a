"""ONNX's Slice. TVM's is wrong for some backward slices and for negative bounds given at run time."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op as R

from apollo_tvm.frontend.sizes import shape_expr, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, Index, as_index, greatest, least
from relay_passes.limits import MAX_ELEMENTS


def convert_slice(builder: relax.BlockBuilder, data: Any, *bounds: Any) -> relax.Expr:
    """`bounds` are the starts, ends, axes and steps; the last two may be None."""
    starts, ends, axes, steps = bounds
    count = int(starts.ty.shape[0])
    axes = relax.const(np.arange(count), "int64") if axes is None else axes
    steps = relax.const(np.ones(count), "int64") if steps is None else steps
    if not all(map(is_constant, (starts, ends, axes, steps))):
        return _at_run_time(builder, data, starts, ends, axes, steps)
    shape = shape_of(data)
    first, stride = [ZERO] * len(shape), [1] * len(shape)
    for start, end, axis, step in zip(
        *(b.value.numpy().tolist() for b in (starts, ends, axes, steps)), strict=True
    ):
        first[axis], stride[axis], shape[axis] = _taken(start, end, step, shape[axis])

    def strided_slice(x: te.Tensor, shape: Any, first: Any) -> te.Tensor:
        return te.compute(shape, lambda *i: x(*(first[n] + i[n] * s for n, s in enumerate(stride))), "slice")

    return builder.call_te(strided_slice, data, shape_expr(shape), shape_expr(first))


def _taken(start: int, end: int, step: int, length: Index) -> tuple[Index, int, Index]:
    """First index, stride and length, for constant bounds."""
    if length.value is not None:
        taken = range(*slice(max(start, -length.value), end, step).indices(length.value))
        return as_index(max(taken.start, 0)), step if len(taken) > 1 else 1, as_index(len(taken))
    backward, step = int(step < 0), max(-MAX_ELEMENTS, min(step, MAX_ELEMENTS))

    def clamped(bound: int, low: int) -> Index:
        if abs(bound) >= MAX_ELEMENTS:  # beyond any axis, and a sum with it might overflow
            return length - backward if bound > 0 else least(low, length - backward)
        return least(greatest(length + bound if bound < 0 else bound, low), length - backward)

    first, stop = clamped(start, 0), clamped(end, -backward)
    return first, step, greatest(first - stop if backward else stop - first, 0).ceildiv(abs(step))


def _at_run_time(builder: relax.BlockBuilder, data: Any, *bounds: Any) -> relax.Expr:
    """Work out each axis' first index and length, then gather."""
    rank, count = data.ty.ndim, int(bounds[0].ty.shape[0])
    zero, one = tirx.const(0, "int64"), tirx.const(1, "int64")

    def per_axis(part: int) -> relax.Var:
        def slice_bounds(x: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
            def element(axis: Any) -> Any:
                extent = zero
                for n in range(rank):
                    extent = tirx.Select(axis == n, x.shape[n].astype("int64"), extent)
                result = (zero, one, extent)[part]
                for n in range(count):
                    start, end, named, step = (tensor[n].astype("int64") for tensor in tensors)
                    result = tirx.Select(
                        tirx.any(named == axis, named + rank == axis),
                        _clamped(start, end, step, extent)[part],
                        result,
                    )
                return result

            return te.compute([rank], element, "bounds")

        return builder.emit_te(slice_bounds, data, *bounds)

    sizes = [tirx.Var(f"sliced{n}", "int64") for n in range(rank)]
    lengths = builder.match_cast(builder.emit(R.tensor_to_shape(per_axis(2))), relax.ShapeType(sizes))

    def dynamic_slice(x: te.Tensor, first: te.Tensor, stride: te.Tensor, shape: Any) -> te.Tensor:
        return te.compute(shape, lambda *i: x(*(first[n] + i[n] * stride[n] for n in range(rank))), "slice")

    return builder.call_te(dynamic_slice, data, per_axis(0), per_axis(1), relax.ShapeExpr(lengths.ty.values))


def _clamped(start: Any, end: Any, step: Any, extent: Any) -> tuple[Any, Any, Any]:
    """First index, stride and length."""
    backward = (step < 0).astype("int64")
    start = tirx.min(tirx.max(tirx.Select(start < 0, start + extent, start), 0), extent - backward)
    end = tirx.min(tirx.max(tirx.Select(end < 0, end + extent, end), -backward), extent - backward)
    distance = tirx.Select(step < 0, start - end, end - start)
    return (
        start,
        step,
        tirx.Select(distance > 0, tirx.truncdiv(distance - 1, tirx.abs(step)) + 1, tirx.const(0, "int64")),
    )
