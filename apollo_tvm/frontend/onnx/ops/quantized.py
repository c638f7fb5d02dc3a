"""Quantized operators, as integer or float arithmetic between a dequantization and a quantization."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, named_type
from apollo_tvm.frontend.onnx.ops.pooling import mean_of_whole_windows
from apollo_tvm.frontend.onnx.quantization import (
    Spread,
    dequantized,
    dynamically_quantized,
    quantized,
    saturated,
    scale_for,
    steps,
    zero_for,
)
from apollo_tvm.frontend.ops.broadcasting import stretched
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.expr.index import ONE, product
from relay_passes.expr.parse import dtype_of

ROWS, COLUMNS, FILTERS = Spread(-2), Spread(-1), Spread(0)


def _spread(node: Node) -> Spread:
    return Spread(node.attrs.get("axis", 1), node.attrs.get("block_size", 0))


def _result_type(node: Node, default: str) -> str:
    named = node.attrs.get("output_dtype")
    return named_type(named) if named else default


def _quantize(node: Node) -> Expr:
    if node.attrs.get("precision") not in (None, 0, 1):
        raise NotImplementedError("a precision other than float32 is not supported")
    dtype = _result_type(node, "uint8" if node.optional(2) is None else dtype_of(node.inputs[2]))
    return quantized(node, node.inputs[0], node.optional(1), node.optional(2), dtype, _spread(node))


def _dequantize(node: Node) -> Expr:
    result = dequantized(node, node.inputs[0], node.optional(1), node.optional(2), _spread(node))
    return R.astype(result, _result_type(node, dtype_of(node.inputs[1])))


def _is_batched(parameter: Any) -> bool:
    return parameter is not None and parameter.ty.ndim > 1 and product(shape_of(parameter)) is not ONE


def _matrix_steps(node: Node, x: Expr, zero: Expr | None, spread: Spread, name: str) -> Expr:
    """A matmul's zero points may also have the operand's own rank."""
    if not _is_batched(zero):
        return steps(node, x, zero, spread, f"{name}'s zero point")
    return R.subtract(R.astype(x, "int32"), R.astype(stretched(node.builder, zero, shape_of(x)), "int32"))


def _matrix_scale(node: Node, x: Expr, scale: Expr, spread: Spread, name: str) -> Expr:
    if _is_batched(scale):
        return R.astype(stretched(node.builder, scale, shape_of(x)), "float32")
    return scale_for(node, scale, shape_of(x), spread, f"{name}'s scale")


def _integer_matmul(node: Node, a: Expr, b: Expr, a_zero: Expr | None, b_zero: Expr | None) -> Expr:
    operands = _matrix_steps(node, a, a_zero, ROWS, "A"), _matrix_steps(node, b, b_zero, COLUMNS, "B")
    return node.importer.convert("MatMul", *operands)


def _both_scales(node: Node, a: Expr, b: Expr, a_scale: Expr, b_scale: Expr) -> Expr:
    return R.multiply(
        _matrix_scale(node, a, a_scale, ROWS, "A"), _matrix_scale(node, b, b_scale, COLUMNS, "B")
    )


def scaled_matmul(
    node: Node, a: Expr, b: Expr, a_scale: Expr, b_scale: Expr, a_zero: Any, b_zero: Any, bias: Any = None
) -> Expr:
    """Both scales are broadcast against the result, as the `Mul` was that ONNX Runtime took them from."""
    total = node.builder.normalize(R.astype(_integer_matmul(node, a, b, a_zero, b_zero), "float32"))
    scales = (
        _matrix_scale(node, total, scale, COLUMNS, name) for scale, name in ((a_scale, "A"), (b_scale, "B"))
    )
    result = node.builder.emit(R.multiply(total, R.multiply(*scales)))
    if bias is not None:
        result = R.add(result, R.astype(stretched(node.builder, bias, shape_of(result)), "float32"))
    return R.astype(result, dtype_of(b_scale))


def _matmul_of_words(node: Node) -> Expr:
    dtype = "uint32" if {dtype_of(x) for x in node.inputs} == {"uint16"} else "int32"
    return node.importer.convert("MatMul", *(R.astype(x, dtype) for x in node.inputs))


def _dynamic_matmul(node: Node) -> Expr:
    a, a_scale, a_zero = dynamically_quantized(node, node.inputs[0])
    return scaled_matmul(
        node, a, node.inputs[1], a_scale, node.inputs[2], a_zero, *map(node.optional, (3, 4))
    )


def _requantized(node: Node, total: Expr, scale: Expr, y_scale: Expr, y_zero: Expr) -> Expr:
    """The three scales are one factor, as in ONNX Runtime."""
    shape, dtype = shape_of(total := node.builder.normalize(total)), dtype_of(y_zero)
    factor = R.divide(scale, scale_for(node, y_scale, shape, ROWS, "result's scale"))
    origin = zero_for(node, y_zero, dtype, shape, ROWS, "result's zero point")
    return saturated(R.multiply(R.astype(total, "float32"), factor), origin, dtype)


def _linear_matmul(node: Node) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, *result = node.inputs
    total = _integer_matmul(node, a, b, a_zero, b_zero)
    return _requantized(node, total, _both_scales(node, a, b, a_scale, b_scale), *result)


def _linear_gemm(node: Node) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = map(node.optional, range(9))
    a, b = (
        node.builder.emit(R.permute_dims(x)) if node.attrs.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    total = node.builder.normalize(_integer_matmul(node, a, b, a_zero, b_zero))
    if bias is not None:
        total = R.add(total, stretched(node.builder, bias, shape_of(total)))
    scale = R.multiply(
        _both_scales(node, a, b, a_scale, b_scale), relax.const(node.attrs.get("alpha", 1), "float32")
    )
    if y_scale is None:
        return R.multiply(R.astype(total, "float32"), scale)
    return _requantized(node, total, scale, y_scale, y_zero)


def _integer_convolution(node: Node, x: Expr, w: Expr, x_zero: Any, w_zero: Any, bias: Any = None) -> Expr:
    if x_zero is not None and product(shape_of(x_zero)) is not ONE:
        raise ValueError("its image's zero point must be one number")
    operands = (
        steps(node, x, x_zero, FILTERS, "image's zero point"),
        steps(node, w, w_zero, FILTERS, "filter's zero point"),
    )
    return node.importer.convert("Conv", *operands, bias, **node.attrs)


def _linear_convolution(node: Node) -> Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = map(node.optional, range(9))
    total, shape = _integer_convolution(node, x, w, x_zero, w_zero, bias), shape_of(w)
    scales = (
        scale_for(node, x_scale, [ONE], FILTERS, "image's scale"),
        scale_for(node, w_scale, shape, FILTERS, "filter's scale"),
    )
    both = node.builder.normalize(R.multiply(*scales))
    both = R.reshape(both, shape_expr(shape_of(both)[:-1])) if both.ty.ndim else both
    return _requantized(node, total, both, y_scale, y_zero)


def _between(operator: Callable[..., Expr], count: int = 1, first: int = 0) -> Converter:
    """From input `first` on come `count` tensors, each with its scale and zero point; then the result's."""

    def convert(node: Node) -> Expr:
        starts = range(first, first + 3 * count, 3)
        operands = [dequantized(node, *map(node.optional, range(n, n + 3))) for n in starts]
        result = operator(node, *node.inputs[:first], *operands)
        scale, zero = node.optional(starts.stop), node.optional(starts.stop + 1)
        return quantized(node, result, scale, zero, dtype_of(node.inputs[first]))

    return convert


def _as_onnx(name: str) -> Callable[..., Expr]:
    return lambda node, *operands: node.importer.convert(name, *operands, **node.attrs)


def _average(node: Node, x: Expr) -> Expr:
    """With `count_include_pad`, this pool counts even what a last window covers past the padding."""
    if node.attrs.get("ceil_mode") and node.attrs.get("count_include_pad"):
        return mean_of_whole_windows(replace(node, inputs=[node.builder.normalize(x)]))
    return _as_onnx("AveragePool")(node, x)


def _pool(over_image: Callable[..., Expr]) -> Callable[..., Expr]:
    def pool(node: Node, x: Expr) -> Expr:
        if not node.attrs.pop("channels_last", 0):
            return over_image(node, x)
        inner = list(range(2, x.ty.ndim))
        pooled = over_image(node, R.permute_dims(x, [0, x.ty.ndim - 1, *(n - 1 for n in inner)]))
        return R.permute_dims(pooled, [0, *inner, 1])

    return pool


def _softmax(node: Node, x: Expr) -> Expr:
    """Before opset 13 it took all the axes from `axis` on."""
    axis, shape = node.attrs.get("axis", -1) % x.ty.ndim, shape_of(x)
    if node.attrs["opset"] >= 13:
        return R.nn.softmax(x, axis)
    rows = R.reshape(x, shape_expr([*shape[:axis], product(shape[axis:])]))
    return R.reshape(R.nn.softmax(rows, axis), shape_expr(shape))


def _concat(node: Node) -> Expr:
    parts = (dequantized(node, *node.inputs[n : n + 3]) for n in range(2, len(node.inputs), 3))
    return quantized(
        node, _as_onnx("Concat")(node, *parts), node.inputs[0], node.inputs[1], dtype_of(node.inputs[1])
    )


QUANTIZED: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda node: relax.Tuple(dynamically_quantized(node, node.inputs[0])),
    "MatMulInteger": lambda node: _integer_matmul(node, *map(node.optional, range(4))),
    "QLinearMatMul": _linear_matmul,
    "ConvInteger": lambda node: _integer_convolution(node, *map(node.optional, range(4))),
    "QLinearConv": _linear_convolution,
}
QUANTIZED_CONTRIB: dict[str, Converter] = {
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": lambda node: scaled_matmul(node, *map(node.optional, range(7))),
    "MatMulInteger16": _matmul_of_words,
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "QGemm": _linear_gemm,
    "QLinearAdd": _between(_as_onnx("Add"), 2),
    "QLinearMul": _between(_as_onnx("Mul"), 2),
    "QLinearWhere": _between(_as_onnx("Where"), 2, first=1),
    "QLinearSigmoid": _between(_as_onnx("Sigmoid")),
    "QLinearLeakyRelu": _between(_as_onnx("LeakyRelu")),
    "QLinearSoftmax": _between(_softmax),
    "QLinearAveragePool": _between(_pool(_average)),
    "QLinearGlobalAveragePool": _between(_pool(_as_onnx("GlobalAveragePool"))),
    "QLinearConcat": _concat,
}
