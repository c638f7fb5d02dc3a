"""Evaluate an ONNX graph in NumPy, with no part of the compiler. It knows what the generator makes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from devtools.fuzz.bounded import (
    Bounded,
    Function,
    bilinear,
    extreme,
    is_float,
    magnitude,
    pointwise,
    rounded,
    total,
)

FUNCTION_ULPS = 4
WINOGRAD_ERROR = 2e-6
"""Of the largest result: the method mixes neighbouring pixels, whose errors do not cancel."""


def evaluate(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> dict[str, Bounded]:
    """Every tensor by name. A graph whose shapes or indices do not fit raises ValueError or IndexError."""
    tensors = {each.name: Bounded.exact(numpy_helper.to_array(each)) for each in model.graph.initializer}
    tensors |= {name: Bounded.exact(array) for name, array in inputs.items()}
    for node in model.graph.node:
        tensors |= zip(node.output, evaluate_node(node, [tensors[name] for name in node.input]), strict=True)
    return tensors


def evaluate_node(node: onnx.NodeProto, operands: Sequence[Bounded]) -> list[Bounded]:
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    with np.errstate(all="ignore"):
        made = OPERATORS[node.op_type](*operands, **attributes)
    return made if isinstance(made, list) else [made]


def _integers(x: Bounded) -> Any:
    if x.unknown.any():
        raise ValueError("an index depends on rounding")
    return np.clip(x.value, -(2**62), 2**62).astype(np.int64)  # in float64, the largest int64 rounds up


def _scalar(value: float, like: Bounded) -> Bounded:
    return Bounded(np.asarray(float(value)), np.zeros(()), like.dtype)


_add, _subtract, _multiply = (partial(pointwise, f, ulps=1) for f in (np.add, np.subtract, np.multiply))
_exp, _log = (partial(pointwise, f, ulps=FUNCTION_ULPS) for f in (np.exp, np.log))
_sqrt = partial(pointwise, np.sqrt, ulps=1)


def _divide(a: Bounded, b: Bounded) -> Bounded:
    made = pointwise(np.divide if is_float(a.dtype) else lambda x, y: np.trunc(x / y), a, b, ulps=2)
    # The sign of a zero is not tracked.
    return rounded(made.value, np.where(np.abs(b.value) <= b.error, np.inf, made.error), a.dtype)


def _equal(a: Bounded, b: Bounded) -> Bounded:
    slack = a.error + b.error
    close = (slack > 0) & (np.abs(a.value - b.value) <= slack)
    return rounded(a.value == b.value, (close | np.isinf(slack)) * 1.0, np.dtype(bool))


def _cast(x: Bounded, to: int) -> Bounded:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if dtype.kind == "b":
        return pointwise(np.logical_not, _equal(x, _scalar(0, x)))
    return pointwise((lambda v: v.astype(dtype)) if is_float(dtype) else np.trunc, x, dtype=dtype)


def _where(condition: Bounded, a: Bounded, b: Bounded) -> Bounded:
    error = np.where(condition.unknown, np.inf, np.where(condition.value, a.error, b.error))
    return Bounded(np.where(condition.value, a.value, b.value), error, a.dtype)


def _sum(x: Bounded, axes: tuple[int, ...], keep: bool = True) -> Bounded:
    return total(lambda v: v.sum(axes, keepdims=keep), x)


def _mean(x: Bounded, axes: tuple[int, ...], keep: bool = True) -> Bounded:
    return _divide(_sum(x, axes, keep), _scalar(math.prod(x.value.shape[n] for n in axes), x))


def _max(x: Bounded, axes: tuple[int, ...], keep: bool = True) -> Bounded:
    return extreme(lambda v: v.max(axes, keepdims=keep, initial=-np.inf), x)


def _min(x: Bounded, axes: tuple[int, ...], keep: bool = True) -> Bounded:
    return extreme(lambda v: v.min(axes, keepdims=keep, initial=np.inf), x)


def _reduction(reduce: Function) -> Function:
    return lambda x, axes, keepdims: reduce(x, tuple(_integers(axes)), bool(keepdims))


def _position(sign: int, x: Bounded, axis: int, keepdims: int, select_last_index: int) -> Bounded:
    order = -1 if select_last_index else 1
    value, error = (np.moveaxis(v, axis, -1)[..., ::order] for v in (sign * x.value, x.error))
    best = value.argmax(-1, keepdims=True)
    slack = error + np.take_along_axis(error, best, -1)
    rivals = (slack > 0) & ~(value + slack < np.take_along_axis(value, best, -1))
    np.put_along_axis(rivals, best, False, -1)
    unsure = (rivals | np.isnan(value)).any(-1, keepdims=True)  # ONNX does not say where NaN ranks
    made = rounded(best if order > 0 else value.shape[-1] - 1 - best, unsure * 1.0, np.dtype(np.int64))
    return made.view(lambda v: np.moveaxis(v, -1, axis) if keepdims else v[..., 0])


def _softmax(x: Bounded, axis: int, log: bool = False) -> Bounded:
    shifted = _subtract(x, _max(x, (axis,)))
    powers = _exp(shifted)
    return _subtract(shifted, _log(_sum(powers, (axis,)))) if log else _divide(powers, _sum(powers, (axis,)))


def _layer_norm(x: Bounded, scale: Bounded, axis: int, epsilon: float) -> Bounded:
    axes = tuple(range(axis, x.value.ndim))
    centred = _subtract(x, _mean(x, axes))
    deviation = _sqrt(_add(_mean(_multiply(centred, centred), axes), _scalar(epsilon, x)))
    return _multiply(_divide(centred, deviation), scale)


def _batch_norm(x: Bounded, *statistics: Bounded, epsilon: float) -> Bounded:
    shape = (-1, *[1] * (x.value.ndim - 2))
    scale, bias, mean, variance = (each.view(lambda v: v.reshape(shape)) for each in statistics)
    factor = _divide(scale, _sqrt(_add(variance, _scalar(epsilon, x))))
    return _add(_multiply(x, factor), _subtract(bias, _multiply(mean, factor)))


def _gemm(a: Bounded, b: Bounded, c: Bounded, alpha: float, beta: float, transA: int, transB: int) -> Bounded:
    product = bilinear(lambda u, v: (u.T if transA else u) @ (v.T if transB else v), a, b)
    return _add(_multiply(product, _scalar(alpha, a)), _multiply(c, _scalar(beta, a)))


def _windows(
    x: np.ndarray, fill: float, size: Sequence[int], strides: list[int], pads: list[int], dilations: list[int]
) -> np.ndarray:
    """Indexed by batch, channel, the positions and the taps."""
    rank = len(size)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(n - 1) * step + 1 for n, step in zip(size, dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))  # type: ignore
    return windows[tuple(slice(None, None, step) for step in [1, 1, *strides, *dilations])]


def _max_pool(x: Bounded, kernel_shape: list[int], **window: Any) -> Bounded:
    taps = tuple(range(-len(kernel_shape), 0))
    return extreme(lambda v: _windows(v, -np.inf, kernel_shape, **window).max(taps), x)


def _average_pool(x: Bounded, kernel_shape: list[int], count_include_pad: int, **window: Any) -> Bounded:
    def add(v: np.ndarray, fill: float = 0) -> np.ndarray:
        return _windows(v, fill, kernel_shape, **window).sum(tuple(range(-len(kernel_shape), 0)))

    return _divide(total(add, x), Bounded.exact(add(np.ones(x.value.shape), count_include_pad)))


def _convolution(
    x: Bounded, w: Bounded, bias: Bounded | None = None, *, group: int, **window: Any
) -> Bounded:
    rank = x.value.ndim - 2
    if not np.isfinite(w.value).all():
        raise ValueError("ONNX does not say whether padding is multiplied")

    def convolve(image: np.ndarray, filters: np.ndarray) -> np.ndarray:
        windows = np.split(_windows(image, 0, filters.shape[2:], **window), group, 1)
        places, taps = "ijk"[:rank], "tuv"[:rank]
        pairs = zip(windows, np.split(filters, group), strict=True)
        # Not tensordot: BLAS may skip a factor of 0, and so lose a NaN.
        parts = [np.einsum(f"nc{places}{taps},oc{taps}->n{places}o", *pair) for pair in pairs]
        return np.moveaxis(np.concatenate(parts, -1), -1, 1)

    made = bilinear(convolve, x, w)
    if w.value.shape[2:] == (3, 3) and x.dtype == np.float32:  # Winograd's method turns infinities to NaN
        error = made.error + WINOGRAD_ERROR * magnitude(made.value).max(initial=0)
        made = rounded(made.value, np.where(np.isinf(made.value), np.inf, error), x.dtype)
    return made if bias is None else _add(made, bias.view(lambda v: v.reshape(-1, *[1] * rank)))


def _reshape(x: Bounded, shape: Bounded) -> Bounded:
    if (shape.value[x.value.ndim :] == 0).any():
        raise ValueError("there is no axis to copy")
    return x.view(lambda v: v.reshape([size or v.shape[n] for n, size in enumerate(_integers(shape))]))


def _slice(x: Bounded, *bounds: Bounded) -> Bounded:
    index = [slice(None)] * x.value.ndim
    for start, end, axis, step in zip(*map(_integers, bounds), strict=True):
        index[axis] = slice(start, end, step)
    return x.view(lambda v: v[tuple(index)])


def _concat(*parts: Bounded, axis: int) -> Bounded:
    values, errors = [x.value for x in parts], [x.error for x in parts]
    return Bounded(np.concatenate(values, axis), np.concatenate(errors, axis), parts[0].dtype)


def _split(x: Bounded, sizes: Bounded, axis: int) -> list[Bounded]:
    if sizes.value.sum() != x.value.shape[axis]:
        raise ValueError("the parts do not add up")
    parts = np.split(np.arange(x.value.shape[axis]), np.cumsum(_integers(sizes))[:-1])
    return [x.view(partial(np.take, indices=part, axis=axis)) for part in parts]


def _pad(x: Bounded, pads: Bounded, fill: Bounded, mode: bytes) -> Bounded:
    widths, name = _integers(pads).reshape(2, -1).T, mode.decode()
    if name == "constant":
        return Bounded(np.pad(x.value, widths, constant_values=fill.value), np.pad(x.error, widths), x.dtype)
    if (widths.max(1) >= np.maximum(x.value.shape, 1)).any():
        raise ValueError("the padding is wider than the axis")
    return x.view(lambda v: np.pad(v, widths, name))  # type: ignore


def _scatter_add(x: Bounded, indices: Bounded, updates: Bounded, reduction: bytes) -> Bounded:
    index = tuple(np.moveaxis(_integers(indices), -1, 0))
    if reduction != b"add" or x.value[index].shape != updates.value.shape:
        raise ValueError("the updates do not fit")

    def add(both: np.ndarray) -> np.ndarray:
        result = both[: x.value.size].reshape(x.value.shape).copy()
        np.add.at(result, index, both[x.value.size :].reshape(updates.value.shape))
        return result

    return total(add, _concat(x.view(np.ravel), updates.view(np.ravel), axis=0))


def _test(function: Function) -> Function:
    return partial(pointwise, function, dtype=bool)


OPERATORS: dict[str, Function] = {
    "Tanh": partial(pointwise, np.tanh, ulps=FUNCTION_ULPS),
    "Sigmoid": partial(pointwise, lambda x: 1 / (1 + np.exp(-x)), ulps=FUNCTION_ULPS),
    "Erf": partial(pointwise, np.vectorize(math.erf, otypes=[float]), ulps=FUNCTION_ULPS),
    "Exp": _exp,
    "Log": _log,
    "Sqrt": _sqrt,
    "Relu": partial(pointwise, lambda x: np.maximum(x, 0)),
    "Neg": partial(pointwise, np.negative),
    "Abs": partial(pointwise, np.abs),
    "Floor": partial(pointwise, np.floor),
    "Ceil": partial(pointwise, np.ceil),
    "Round": partial(pointwise, np.rint),
    "Add": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _divide,
    "Mod": partial(pointwise, np.mod),
    "Max": partial(pointwise, np.maximum),
    "Min": partial(pointwise, np.minimum),
    "Less": _test(np.less),
    "LessOrEqual": _test(np.less_equal),
    "Greater": _test(np.greater),
    "GreaterOrEqual": _test(np.greater_equal),
    "Equal": _equal,
    "IsNaN": _test(np.isnan),
    "Not": _test(np.logical_not),
    "And": _test(np.logical_and),
    "Or": _test(np.logical_or),
    "Xor": _test(np.logical_xor),
    "Cast": _cast,
    "Where": _where,
    "ReduceSum": _reduction(_sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_max),
    "ReduceMin": _reduction(_min),
    "ArgMax": partial(_position, 1),
    "ArgMin": partial(_position, -1),
    "CumSum": lambda x, axis: total(lambda v: v.cumsum(int(axis.value)), x),
    "Softmax": _softmax,
    "LogSoftmax": partial(_softmax, log=True),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "MatMul": partial(bilinear, np.matmul),
    "Gemm": _gemm,
    "Conv": _convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "Transpose": lambda x, perm: x.view(lambda v: v.transpose(perm)),
    "Reshape": _reshape,
    "Unsqueeze": lambda x, axes: x.view(lambda v: np.expand_dims(v, tuple(_integers(axes)))),
    "Slice": _slice,
    "Concat": _concat,
    "Split": _split,
    "Pad": _pad,
    "Expand": lambda x, shape: x.view(lambda v: v * np.ones(_integers(shape))),
    "Tile": lambda x, repeats: x.view(lambda v: np.tile(v, _integers(repeats))),
    "Gather": lambda x, indices, axis: x.view(lambda v: v.take(_integers(indices), axis)),
    "ScatterND": _scatter_add,
}
