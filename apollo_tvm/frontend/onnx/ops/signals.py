"""DFT and STFT."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.fourier import Complex, transform
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of, size_tensor
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ONE, ZERO, Index, least
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _length(node: Node, number: int) -> Index:
    known = node.lengths(number)
    (length,) = known or node.computed_lengths(
        lambda _, n: (n, []), "lengths of at least 1", R.astype(node.inputs[number], "int64")
    )
    require(node.builder, 1, length, node.title, "lengths of at least 1")
    return length


def _parts(node: Node, x: Expr) -> Complex:
    """In float32 at least."""
    x = node.builder.emit(R.astype(x, value_type(dtype_of(node.inputs[0]))))
    if (count := shape_of(x)[-1].value) not in (1, 2):
        raise ValueError("the last axis must have length 1 or 2")
    parts = [R.squeeze(views.take_range(x, x.ty.ndim - 1, ZERO + n, ONE + n), [-1]) for n in range(count)]
    return parts[0], parts[1] if count == 2 else None


def _joined(node: Node, parts: list[Expr]) -> Expr:
    return R.astype(R.concat([R.expand_dims(part, -1) for part in parts], -1), dtype_of(node.inputs[0]))


def _fitted(node: Node, x: Expr, given: Index, length: Index) -> Expr:
    """The first `given` along the last axis but one, and zeros up to `length`."""

    def compute(data: te.Tensor, sides: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            return te.if_then_else(i[-2] < sides[0], data(*i), te.const(0, data.dtype))

        return te.compute([*data.shape[:-2], sides[1], data.shape[-1]], element, "fitted")

    return node.builder.emit_te(compute, x, shape_expr([given, length]), primfunc_name_hint="fitted")


def _dft(node: Node) -> Expr:
    builder, rank = node.builder, node.inputs[0].ty.ndim
    axis = node.attrs.get("axis", 1) if node.opset < 20 else -2
    if node.optional(2) is not None:
        if not is_constant(node.inputs[2]):
            raise NotImplementedError("its axis must be a constant")
        axis = int(node.inputs[2].value.numpy().item())
    order = [*(n for n in range(rank - 1) if n != range(rank)[axis]), range(rank)[axis], rank - 1]
    x = builder.emit(R.permute_dims(node.inputs[0], order))
    given, inverse, onesided = shape_of(x)[-2], node.attrs.get("inverse"), node.attrs.get("onesided")
    to_real = inverse and onesided
    length = _length(node, 1) if node.optional(1) is not None else (given - 1) * 2 if to_real else given
    half = length // 2 + 1
    x = _fitted(node, x, node.derived.named(least(given, half if to_real else length)), length)
    real, imaginary = _parts(node, x)
    if inverse:
        dtype = value_type(dtype_of(x))
        size = size_tensor(builder, np.array(length, object))
        scale = R.divide(relax.const(1, dtype), R.astype(size, dtype))
        if to_real:  # each term but the first and the middle one stands for its mirror image too
            twice = builder.emit(views.arange(builder, 0, 2, length))
            alone = R.logical_or(R.equal(twice, size), R.equal(twice, relax.const(0, "int64")))
            scale = R.where(alone, scale, R.add(scale, scale))
        real, imaginary = (part if part is None else R.multiply(part, scale) for part in (real, imaginary))
    parts = transform(
        builder, (real, imaginary), half if onesided and not inverse else length, 1 if inverse else -1
    )
    return R.permute_dims(_joined(node, list(parts[: 1 if to_real else 2])), np.argsort(order).tolist())


def _stft(node: Node) -> Expr:
    builder, window, step = node.builder, node.optional(2), _length(node, 1)
    signal = (
        node.inputs[0] if node.inputs[0].ty.ndim == 3 else builder.emit(R.expand_dims(node.inputs[0], -1))
    )
    batch, samples, parts = shape_of(signal)
    length = (
        shape_of(window)[0]
        if window is not None
        else samples
        if node.optional(3) is None
        else _length(node, 3)
    )
    require(builder, length, samples, node.title, "a signal at least as long as a frame")

    def compute(data: te.Tensor, sides: Any, by: Any) -> te.Tensor:
        return te.compute(sides, lambda b, frame, n, part: data[b, frame * by[0] + n, part], "frames")

    shape = shape_expr([batch, (samples - length) // step + 1, length, parts])
    frames = builder.emit_te(compute, signal, shape, shape_expr([step]), primfunc_name_hint="frames")
    frames = frames if window is None else R.multiply(frames, R.expand_dims(window, -1))
    count = length // 2 + 1 if node.attrs.get("onesided", 1) else length
    return _joined(node, list(transform(builder, _parts(node, frames), count, -1)))


SIGNALS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
