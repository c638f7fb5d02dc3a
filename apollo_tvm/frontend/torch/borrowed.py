"""Operators that `compile` takes through their ONNX twins. Under `torch.compile`, PyTorch runs them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.importer import emit_operator
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import Length, shape_expr, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter, axis_of
from apollo_tvm.frontend.torch.scatters import SCATTERS, corner_under, never_from_the_end
from relay_passes.expr.index import ZERO, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _onnx(c: Call, operator: str, *inputs: Any, **attrs: Any) -> Expr:
    return emit_operator(c.builder, operator, *inputs, **attrs)[0]


def _top_k(c: Call, x: Expr, k: Length, dim: int, largest: bool, *_: Any) -> list[Expr]:
    """Equal elements keep their order, and NaN is the largest."""
    if not x.ty.ndim:
        return [x, c.cast(0, "int64")]
    axis, taken = axis_of(x, dim), np.array([as_index(k)], object)
    _, positions = emit_operator(c.builder, "TopK", x, taken, outputs=2, axis=axis, largest=int(largest))
    return [views.gather_elements(c.builder, x, positions, axis), positions]


def _sort(c: Call, x: Expr, dim: int, descending: bool) -> list[Expr]:
    return _top_k(c, x, shape_of(x)[dim] if x.ty.ndim else 1, dim, descending)


def _scattered(c: Call, x: Expr, dim: int, index: Expr, source: Any, reduction: str = "none") -> Expr:
    if ZERO in shape_of(index):
        return x
    if not x.ty.ndim or not index.ty.ndim:
        raise NotImplementedError("it needs tensors with an axis")
    if isinstance(source, Expr):
        source = corner_under(c, c.emit(source), index)
    else:
        source = R.broadcast_to(c.cast(source, dtype_of(x)), shape_expr(shape_of(index)))
    index = never_from_the_end(c, index, shape_of(x)[dim])
    return _onnx(c, "ScatterElements", x, index, source, axis=dim, reduction=reduction)


def _scatter(c: Call, x: Expr, dim: int, index: Expr, source: Any) -> Expr:
    try:
        return SCATTERS["scatter.src"](c, x, dim, index, source)
    except NotImplementedError:
        return _scattered(c, x, dim, index, source)


def _scatter_reduce(c: Call, x: Expr, dim: int, index: Expr, source: Expr, how: str, with_x: bool) -> Expr:
    x, source, reduction = c.operand(x), c.operand(source), _REDUCTIONS[how]
    if not is_float(c.dtype) and (how == "mean" or c.dtype == "bool"):
        raise NotImplementedError(f"{how} of {c.dtype} is not supported")

    def total(values: Any) -> Expr:
        return _scattered(c, c.emit(R.zeros_like(x)), dim, index, values, "add")

    if not with_x:  # any of a place's new values can start its maximum
        x = _scattered(c, x, dim, index, {"add": 0, "mul": 1}.get(reduction, source))
    result = _scattered(c, x, dim, index, source, reduction)
    if how == "mean":
        return R.divide(result, R.maximum(R.add(total(1), c.operand(int(with_x))), c.operand(1)))
    return result


def _grid_sample(c: Call, x: Expr, grid: Expr, mode: int, padding: int, corners: bool) -> Expr:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return _onnx(
        c, "GridSample", x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=int(corners)
    )


def _running_product(c: Call, x: Expr, dim: int, dtype: Any) -> Expr:
    return _onnx(c, "CumProd", c.operand(x), c.cast(dim, "int64")) if x.ty.ndim else x


def _recurrent(
    operator: str,
    gates: Sequence[int],
    attrs: dict[str, Any],
    c: Call,
    x: Expr,
    states: Any,
    weights: Sequence[Expr],
    *options: Any,
) -> list[Expr]:
    """`gates` are PyTorch's, in ONNX's order."""
    has_biases, layers, dropout, is_training, both_ways, batch_first = options
    states, ways, own = [states] if isinstance(states, Expr) else states, 1 + both_ways, 2 + 2 * has_biases
    if dropout and is_training and layers > 1:
        raise NotImplementedError("a model must not be random, so call .eval() on a module with dropout")
    if len(weights) != layers * ways * own:
        raise NotImplementedError("proj_size is not supported")
    width = int(weights[1].ty.shape[1])
    rows = relax.const(np.arange(len(gates) * width).reshape(-1, width)[list(gates)].reshape(1, -1), "int64")
    weights = [_onnx(c, "Gather", each, rows) for each in weights]
    attrs = {name: value * ways if isinstance(value, list) else value for name, value in attrs.items()}
    attrs |= {"hidden_size": width, "direction": "bidirectional" if both_ways else "forward"}
    x, last = c.emit(R.permute_dims(x, [1, 0, 2])) if batch_first else x, []
    for first in range(0, layers * ways, ways):
        layer = weights[first * own : (first + ways) * own]
        w, r, *biases = (_onnx(c, "Concat", *layer[n::own], axis=0) for n in range(own))
        bias = _onnx(c, "Concat", *biases, axis=1) if biases else None
        start = [views.take_range(each, 0, as_index(first), as_index(first + ways)) for each in states]
        y, *ends = emit_operator(
            c.builder, operator, x, w, r, bias, None, *start, outputs=1 + len(states), **attrs
        )
        x = c.emit(
            views.reshape(
                c.builder, c.emit(R.permute_dims(y, [0, 2, 1, 3])), [*shape_of(x)[:2], ways * width]
            )
        )
        last.append(ends)
    return [
        R.permute_dims(x, [1, 0, 2]) if batch_first else x,
        *(R.concat(each, 0) for each in zip(*last, strict=True)),
    ]


BORROWED: dict[str, Converter] = {
    "topk": _top_k,
    "sort": _sort,
    "sort.stable": lambda c, x, _, *rest: _sort(c, x, *rest),
    **dict.fromkeys(("scatter.src", "scatter.value"), _scatter),
    "scatter_reduce.two": _scatter_reduce,
    **{f"grid_sampler_{n}d": _grid_sample for n in (2, 3)},
    "cumprod": _running_product,
    "lstm.input": functools.partial(_recurrent, "LSTM", (0, 3, 1, 2), {}),
    "gru.input": functools.partial(_recurrent, "GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh.input": functools.partial(_recurrent, "RNN", (0,), {}),
    "rnn_relu.input": functools.partial(_recurrent, "RNN", (0,), {"activations": ["Relu"]}),
}
