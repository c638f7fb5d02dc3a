"""A slice whose bounds are the elements of tensors."""

from __future__ import annotations

from typing import Any

from tvm import relax, te, tirx
from tvm.relax import op as R

from relay_passes.bindings import is_constant, known_shape


def slice_at_run_time(
    builder: relax.BlockBuilder, data: Any, *bounds: Any, python: bool = False
) -> relax.Expr:
    """`bounds` are the starts, ends, axes and steps. For `python`, see `views.clamped_range`."""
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
                        _clamped(start, end, step, extent, python)[part],
                        result,
                    )
                return result

            return te.compute([rank], element, "bounds")

        return builder.emit_te(slice_bounds, data, *bounds)

    sizes = [tirx.Var(f"sliced{n}", "int64") for n in range(rank)]
    builder.match_cast(builder.emit(R.tensor_to_shape(per_axis(2))), relax.ShapeType(sizes))
    is_told = is_constant(bounds[2]) and known_shape(data) is not None
    sliced = set((bounds[2].value.numpy() % rank).flat) if is_told else range(rank)
    lengths = [size if n in sliced else data.ty.shape[n] for n, size in enumerate(sizes)]

    def dynamic_slice(x: te.Tensor, first: te.Tensor, stride: te.Tensor, shape: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            return x(*(first[n] + i[n] * stride[n] if n in sliced else i[n] for n in range(rank)))

        return te.compute(shape, element, "slice")

    return builder.call_te(dynamic_slice, data, per_axis(0), per_axis(1), relax.ShapeExpr(lengths))


def _clamped(start: Any, end: Any, step: Any, extent: Any, python: bool) -> tuple[Any, Any, Any]:
    """First index, stride and length."""
    backward = (step < 0).astype("int64")
    start = tirx.min(
        tirx.max(tirx.Select(start < 0, start + extent, start), -backward if python else 0), extent - backward
    )
    end = tirx.min(tirx.max(tirx.Select(end < 0, end + extent, end), -backward), extent - backward)
    distance = tirx.Select(step < 0, start - end, end - start)
    return (
        start,
        step,
        tirx.Select(distance > 0, tirx.truncdiv(distance - 1, tirx.abs(step)) + 1, tirx.const(0, "int64")),
    )
