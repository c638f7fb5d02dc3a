"""ONNX's Slice. TVM's is wrong for some backward slices and for negative bounds given at run time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tvm import relax

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Node
from apollo_tvm.frontend.run_time_slice import slice_at_run_time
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
        return slice_at_run_time(node.builder, x, *bounds)
    shape = shape_of(x)
    firsts, strides = [ZERO] * len(shape), [1] * len(shape)
    for start, end, axis, step in zip(starts, ends, (a.hint for a in axes), steps, strict=True):
        firsts[axis], strides[axis], taken = views.clamped_range(start, end, step.hint, shape[axis])
        shape[axis] = node.derived.named(taken)
    if node.is_symbolic and shape == shape_of(x) and set(firsts) == {ZERO} and set(strides) == {1}:
        return x
    return views.window(node.builder, x, firsts, strides, shape)
