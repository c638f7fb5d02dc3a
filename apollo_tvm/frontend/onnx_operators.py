"""Our converters for shapes, slices, norms and variadic operators, in forms that fuse well."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.broadcasting import stretched
from apollo_tvm.frontend.onnx_additions import ADDITIONS
from apollo_tvm.frontend.onnx_contrib import CONTRIB
from apollo_tvm.frontend.onnx_corrections import CORRECTIONS
from apollo_tvm.frontend.onnx_loops import LOOPS
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.onnx_pooling import POOLING
from apollo_tvm.frontend.onnx_products import PRODUCTS
from apollo_tvm.frontend.onnx_quantized import QUANTIZED
from apollo_tvm.frontend.onnx_recurrent import RECURRENT
from apollo_tvm.frontend.onnx_resize import convert_resize, convert_upsample
from apollo_tvm.frontend.onnx_run_time import AT_RUN_TIME
from apollo_tvm.frontend.onnx_scatters import SCATTERS
from apollo_tvm.frontend.onnx_shaping import SHAPING
from apollo_tvm.frontend.onnx_slice import convert_slice
from apollo_tvm.frontend.onnx_vision import VISION
from apollo_tvm.frontend.sizes import shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type


def _layer_norm(node: Node) -> Expr:
    """It covers every axis from `axis` on, whatever the scale's rank, and returns its statistics."""
    x, scale, bias = node.inputs[0], node.inputs[1], node.optional(2)
    dtype, rank = dtype_of(x), x.ty.ndim
    wide, axes = value_type(dtype), list(range(node.attrs.get("axis", -1) % rank, rank))
    emit = node.builder.normalize
    x = emit(R.astype(x, wide))
    mean = emit(R.mean(x, axes, keepdims=True))
    centred = emit(R.subtract(x, mean))
    variance = R.mean(R.multiply(centred, centred), axes, keepdims=True)
    inverse = emit(R.rsqrt(R.add(variance, relax.const(node.attrs.get("epsilon", 1e-5), wide))))
    y = R.multiply(R.multiply(centred, inverse), R.astype(stretched(node.builder, scale, shape_of(x)), wide))
    y = y if bias is None else R.add(y, R.astype(stretched(node.builder, bias, shape_of(x)), wide))
    return relax.Tuple([R.astype(y, dtype), R.astype(mean, "float32"), R.astype(inverse, "float32")])


def _group_norm(node: Node) -> Expr | None:
    """Any `stash_type` is served, since the variance is taken around the mean."""
    if node.opset < 21 or not node.shapes_known:
        return None
    axes = list(range(2, node.inputs[0].ty.ndim))
    return R.nn.group_norm(*node.inputs, node.attrs["num_groups"], 1, axes, node.attrs.get("epsilon", 1e-5))


def _instance_norm(node: Node) -> Expr:
    axes = list(range(2, node.inputs[0].ty.ndim))
    return R.nn.instance_norm(*node.inputs, 1, axes, node.attrs.get("epsilon", 1e-5))


def _chain(operator: Callable[[Expr, Expr], Expr]) -> Converter:
    """TVM would stack the operands and reduce over the stack."""
    return lambda node: functools.reduce(operator, node.inputs) if node.shapes_known else None


def _mean(node: Node) -> Expr:
    return R.divide(
        functools.reduce(R.add, node.inputs), relax.const(len(node.inputs), dtype_of(node.inputs[0]))
    )


def _pow(node: Node) -> Expr | None:
    """The exponent may have another type than the base."""
    if not node.shapes_known:
        return None
    base, exponent = node.inputs
    dtype = dtype_of(base)
    if is_float(dtype):
        return R.power(base, R.astype(exponent, dtype))
    if is_constant(exponent) and exponent.ty.ndim == 0 and exponent.value.numpy() in (2, 3):
        return functools.reduce(R.multiply, [base] * int(exponent.value.numpy()))
    return R.astype(R.power(R.astype(base, "float64"), R.astype(exponent, "float64")), dtype)


_FUSING: dict[str, Converter] = {
    "InstanceNormalization": _instance_norm,
    "Resize": convert_resize,
    "Upsample": convert_upsample,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "Max": _chain(R.maximum),
    "Min": _chain(R.minimum),
    "Sum": _chain(R.add),
    "Mean": _mean,
    "Pow": _pow,
    "Slice": convert_slice,
}
_TABLES = (
    AT_RUN_TIME,
    CORRECTIONS,
    SHAPING,
    ADDITIONS,
    LOOPS,
    RECURRENT,
    _FUSING,
    CONTRIB,
    POOLING,
    PRODUCTS,
    QUANTIZED,
    SCATTERS,
    VISION,
)
CONVERTERS = {name: [t[name] for t in _TABLES if name in t] for table in _TABLES for name in table}
"""Each operator's converters, in the order in which they are tried. TVM's comes last."""
