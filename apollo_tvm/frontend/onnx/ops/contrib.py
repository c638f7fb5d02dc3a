"""ONNX Runtime's own operators, of the domain com.microsoft, as ONNX's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, widened
from apollo_tvm.frontend.onnx.quantization import dequantized
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import stretched
from apollo_tvm.frontend.sizes.lengths import shape_of
from relay_passes import compounds
from relay_passes.bindings import as_constant, is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type

_ACTIVATIONS = frozenset(
    "Celu Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh "
    "ThresholdedRelu".split()
)


def _plus(node: Node, x: Expr, number: int) -> Expr:
    x = node.builder.normalize(x)
    if node.optional(number) is None:
        return x
    return node.builder.emit(R.add(x, stretched(node.builder, node.inputs[number], shape_of(x))))


def _layer_norm(node: Node, x: Expr, scale: int) -> relax.Tuple:
    vectors = [node.shaped(n, shape_of(x)[-1:]) for n in (scale, scale + 1) if node.optional(n) is not None]
    return node.importer.convert("LayerNormalization", x, *vectors, epsilon=node.attrs.get("epsilon", 1e-12))


def _rms_norm(node: Node, x: Expr, scale: int, axis: int, epsilon: float) -> tuple[Expr, Expr]:
    """With the reciprocal of the root."""
    axes, wide = (
        list(range(axis % x.ty.ndim, x.ty.ndim)),
        node.builder.emit(R.astype(x, value_type(dtype_of(x)))),
    )
    small = relax.const(node.attrs.get("epsilon", epsilon), dtype_of(wide))
    inverse = node.builder.emit(
        compounds.inverse_rms(wide, lambda each: R.mean(each, axes, keepdims=True), small)
    )
    weight = R.astype(stretched(node.builder, node.inputs[scale], shape_of(x)), dtype_of(wide))
    return R.astype(R.multiply(R.multiply(wide, inverse), weight), dtype_of(node.inputs[scale])), inverse


def _skip_norm(node: Node, centres: bool) -> Expr:
    dtype = dtype_of(node.inputs[0])
    node.inputs[:] = [
        x if x is None else node.builder.emit(R.astype(x, value_type(dtype))) for x in node.inputs
    ]
    total = _plus(node, _plus(node, node.inputs[0], 1), 3 + centres)
    if centres:
        normal, *statistics = _layer_norm(node, total, 2).fields
    else:
        normal, inverse = _rms_norm(node, total, 2, -1, 1e-12)
        statistics = [R.zeros_like(inverse), inverse]
    return relax.Tuple([R.astype(normal, dtype), *statistics, R.astype(total, dtype)])


def _embed_layer_norm(node: Node) -> Expr:
    (batch, length), builder = shape_of(node.inputs[0]), node.builder
    positions = node.optional(8)
    positions = builder.emit(views.arange(builder, 0, 1, length)) if positions is None else positions
    total = builder.emit(views.gather(builder, node.inputs[2], [node.inputs[0]], 0, wraps=False))
    for table, ids in ((node.inputs[3], positions), (node.optional(4), node.optional(1))):
        if ids is not None:
            rows = views.gather(builder, table, [stretched(builder, ids, [batch, length])], 0, wraps=False)
            total = builder.emit(R.add(total, stretched(builder, rows, shape_of(total))))
    mask = R.zeros_like(node.inputs[0]) if node.optional(7) is None else node.shaped(7, [batch, length])
    return relax.Tuple([_layer_norm(node, total, 5).fields[0], R.sum(mask, [1]), total])


def _quantized_embed_layer_norm(node: Node) -> Expr:
    """Its three tables, scale and shift come first, then the mask, their scales, and their zero points."""
    given = [
        None if node.optional(n) is None else dequantized(node, *map(node.optional, (n, n + 6, n + 11)))
        for n in range(2, 7)
    ]
    node.inputs[:] = [*node.inputs[:2], *given, node.optional(7)]
    return _embed_layer_norm(node)


def _fused_matmul(node: Node) -> Expr:
    operands = []
    for x, letter in zip(node.inputs, "AB", strict=True):
        order = list(range(x.ty.ndim))
        if node.attrs.get(f"transBatch{letter}") and len(order) > 2:
            order = [*order[1:-1], 0, order[-1]]
        if node.attrs.get(f"trans{letter}"):
            order[-2:] = order[-2:][::-1]
        operands.append(R.permute_dims(x, order))
    product, alpha = node.importer.convert("MatMul", *operands), node.attrs.get("alpha", 1)
    return product if alpha == 1 else R.multiply(product, node.number(alpha))


def _activated(node: Node, x: Expr, name: bytes | None, parameters: Sequence[float | None]) -> Expr:
    if name is not None and name.decode() not in _ACTIVATIONS:
        raise NotImplementedError(f"the activation {name.decode()} is not supported")
    if name == b"Clip":
        low, high = (node.number(each or 0) for each in parameters)
        return R.minimum(R.maximum(x, low), high)
    named: dict[str, Any] = {
        key: value
        for key, value in zip(("alpha", "beta", "gamma"), parameters, strict=False)
        if value is not None
    }
    return x if name is None else node.importer.convert(name.decode(), x, **named)


def _fused_gemm(node: Node) -> Expr:
    name = node.attrs.pop("activation", None)
    parameters = [node.attrs.pop(f"activation_{each}", None) for each in ("alpha", "beta", "gamma")]
    return _activated(node, node.importer.convert("Gemm", *node.inputs, **node.attrs), name, parameters)


def _fused_convolution(node: Node) -> Expr:
    name, parameters = node.attrs.pop("activation", None), node.attrs.pop("activation_params", ())
    result = _plus(node, node.importer.convert("Conv", *node.inputs[:3], **node.attrs), 3)
    return _activated(node, result, name, parameters)


def _quick_gelu(node: Node, x: Expr, number: Callable[[float], Expr]) -> Expr:
    return R.multiply(x, R.sigmoid(R.multiply(x, number(node.attrs.get("alpha", 1.702)))))


def _same_as(name: str, opset: int) -> Converter:
    """For one that ONNX has since taken over."""
    return lambda node: node.importer.convert(name, *node.inputs, as_of=opset, **node.attrs)


def _flat(node: Node, number: int) -> Expr:
    x = node.inputs[number]
    return as_constant(x.value.numpy().ravel()) if is_constant(x) else R.flatten(x)


def _pad(node: Node) -> Expr:
    """Its pads may be a matrix of one row."""
    return node.importer.convert(
        "Pad", node.inputs[0], _flat(node, 1), node.optional(2), as_of=13, **node.attrs
    )


def _range(node: Node) -> Expr:
    step = node.number(1) if node.optional(2) is None else node.inputs[2]
    return node.importer.convert("Range", *node.inputs[:2], step, as_of=11)


def _unique(node: Node) -> Expr:
    """The values are in the order in which they first occur."""
    found = node.builder.emit(node.importer.convert("Unique", node.inputs[0], as_of=11, outputs=4, sorted=0))
    return relax.Tuple([node.builder.emit(found[n]) for n in (0, 2, 3)])


CONTRIB: dict[str, Converter] = {
    "Gelu": lambda node: R.nn.gelu(node.inputs[0]),
    "GatherND": _same_as("GatherND", 13),
    "GridSample": _same_as("GridSample", 16),
    "Trilu": _same_as("Trilu", 14),
    "Pad": _pad,
    "Range": _range,
    "Unique": _unique,
    "BiasGelu": lambda node: R.nn.gelu(_plus(node, node.inputs[0], 1)),
    "FastGelu": lambda node: R.nn.gelu_tanh(_plus(node, node.inputs[0], 1)),
    "QuickGelu": widened(_quick_gelu),
    "FusedMatMul": _fused_matmul,
    "FusedGemm": _fused_gemm,
    "FusedConv": _fused_convolution,
    "EmbedLayerNormalization": _embed_layer_norm,
    "QEmbedLayerNormalization": _quantized_embed_layer_norm,
    "SkipLayerNormalization": partial(_skip_norm, centres=True),
    "SkipSimplifiedLayerNormalization": partial(_skip_norm, centres=False),
    "SimplifiedLayerNormalization": lambda node: relax.Tuple(
        _rms_norm(node, node.inputs[0], 1, node.attrs.get("axis", -1), 1e-5)
    ),
}
