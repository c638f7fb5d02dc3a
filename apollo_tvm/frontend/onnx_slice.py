"""ONNX's Slice. TVM's is wrong for some backward slices and for negative bounds given at run time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Node
from apollo_tvm.frontend.sizes import shape_of
from relay_passes.expr.index import ZERO, Size
from relay_passes.expr.term import find


def convert_slice(node: Node) -> relax.Expr | None:
    if not node.shapes_known:
        return None
    if node.opset < 10:
        named = (node.attrs.get(name) for name in ("starts", "ends", "axes"))
        node = replace(
            node, inputs=[node.inputs[0], *(each and relax.const(list(each), "int64") for each in named)]
        )
    x, count = node.inputs[0], int(node.inputs[1].ty.shape[0])
    defaults = {3: np.arange(count), 4: np.ones(count)}
    bounds = [
        relax.const(defaults[n], "int64") if node.optional(n) is None else node.inputs[n] for n in range(1, 5)
    ]
    starts, ends, axes, steps = map(replace(node, inputs=bounds).lengths, range(4))
    if starts is None or ends is None or axes is None or steps is None or find([*axes, *steps], Size):
        return _at_run_time(node.builder, x, *bounds)
    shape = shape_of(x)
    firsts, strides = [ZERO] * len(shape), [1] * len(shape)
    for start, end, axis, step in zip(starts, ends, (a.hint for a in axes), steps, strict=True):
        firsts[axis], strides[axis], taken = views.clamped_range(start, end, step.hint, shape[axis])
        shape[axis] = node.derived.named(taken)
    if node.is_symbolic and shape == shape_of(x) and set(firsts) == {ZERO} and set(strides) == {1}:
        return x
    return views.window(node.builder, x, firsts, strides, shape)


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
