"""Quantization, with one scale for a tensor or for each position along an axis."""

from __future__ import annotations

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, named_type
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.expr.index import ONE, product
from relay_passes.expr.parse import dtype_of


def _parameter(node: Node, number: int, dtype: str) -> Expr:
    """A scale or a zero point, ready to be broadcast."""
    given, shape = node.optional(number), shape_of(node.inputs[0])
    if given is None:
        return relax.const(0, dtype)
    if product(shape_of(given)) is ONE:
        return R.astype(R.reshape(given, []), dtype)
    axis = range(len(shape))[node.attrs.get("axis", 1) if len(shape) > 1 else 0]
    along = shape_expr([shape[axis], *[1] * (len(shape) - 1 - axis)])
    return R.astype(R.reshape(node.shaped(number, [shape[axis]]), along), dtype)


def _result_type(node: Node, default: str) -> str:
    named = node.attrs.get("output_dtype")
    return named_type(named) if named else default


def _quantize(node: Node) -> Expr:
    """In float32, as in ONNX Runtime: float16 cannot hold the levels of 16 bits."""
    dtype = _result_type(node, "uint8" if node.optional(2) is None else dtype_of(node.inputs[2]))
    if dtype not in ("int8", "uint8", "int16", "uint16") or node.attrs.get("precision") not in (None, 0, 1):
        raise NotImplementedError(f"{dtype} is not supported, nor a precision other than float32")
    steps = R.round(R.divide(R.astype(node.inputs[0], "float32"), _parameter(node, 1, "float32")))
    levels, limits = R.add(steps, _parameter(node, 2, "float32")), np.iinfo(dtype)
    return R.astype(R.clip(levels, int(limits.min), int(limits.max)), dtype)


def _dequantize(node: Node) -> Expr:
    steps = R.astype(node.inputs[0], "int32")
    steps = steps if node.optional(2) is None else R.subtract(steps, _parameter(node, 2, "int32"))
    result = R.multiply(R.astype(steps, "float32"), _parameter(node, 1, "float32"))
    return R.astype(result, _result_type(node, dtype_of(node.inputs[1])))


def _dynamic_quantize(node: Node) -> Expr:
    """An input of zeros has scale 1."""
    x, zero, emit = node.inputs[0], node.number(0), node.builder.normalize
    low = emit(R.minimum(R.min(x), zero))
    span = emit(R.subtract(R.maximum(R.max(x), zero), low))
    scale = emit(R.where(R.equal(span, zero), node.number(1), R.divide(span, node.number(255))))
    origin = emit(R.round(R.clip(R.negative(R.divide(low, scale)), 0, 255)))
    levels = R.clip(R.add(R.round(R.divide(x, scale)), origin), 0, 255)
    return relax.Tuple([R.astype(levels, "uint8"), scale, R.astype(origin, "uint8")])


QUANTIZED: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
