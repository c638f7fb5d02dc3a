"""ONNX Runtime's own operators, of the domain com.microsoft, as ONNX's."""

from __future__ import annotations

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import stretched
from apollo_tvm.frontend.sizes.lengths import require, shape_of
from relay_passes.expr.index import as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _plus(node: Node, x: Expr, number: int) -> Expr:
    x = node.builder.normalize(x)
    if node.optional(number) is None:
        return x
    return node.builder.emit(R.add(x, stretched(node.builder, node.inputs[number], shape_of(x))))


def _layer_norm(node: Node, x: Expr, scale: int) -> relax.Tuple:
    vectors = [node.shaped(n, shape_of(x)[-1:]) for n in (scale, scale + 1) if node.optional(n) is not None]
    return node.importer.convert("LayerNormalization", x, *vectors, epsilon=node.attrs.get("epsilon", 1e-12))


def _skip_layer_norm(node: Node) -> Expr:
    dtype = dtype_of(node.inputs[0])
    node.inputs[:] = [
        x if x is None else node.builder.emit(R.astype(x, value_type(dtype))) for x in node.inputs
    ]
    total = _plus(node, _plus(node, node.inputs[0], 1), 4)
    normal, *statistics = _layer_norm(node, total, 2).fields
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


def _attention(node: Node) -> Expr:
    attrs, builder = node.attrs, node.builder
    if node.output_count > 1 or node.optional(4) is not None or attrs.get("do_rotary"):
        raise NotImplementedError("past keys and values, and rotary embeddings, are not supported")
    (batch, length, _), heads, dtype = shape_of(node.inputs[0]), attrs["num_heads"], dtype_of(node.inputs[0])
    projected = _plus(node, R.matmul(*node.inputs[:2]), 2)
    if (total := shape_of(projected)[2].value) is None:
        raise NotImplementedError("its weights' width must be fixed")
    widths = attrs.get("qkv_hidden_sizes") or [total // 3] * 3
    require(builder, sum(widths), shape_of(projected)[2], node.title)
    if any(width % heads for width in widths):
        raise ValueError(f"its widths {list(widths)} cannot be shared among {heads} heads")

    def by_head(number: int, order: list[int]) -> Expr:
        part = views.take_range(
            projected, 2, as_index(sum(widths[:number])), as_index(sum(widths[: number + 1]))
        )
        return R.permute_dims(
            views.reshape(builder, part, [batch, length, heads, widths[number] // heads]), order
        )

    scale = relax.const(attrs.get("scale") or (widths[0] // heads) ** -0.5, dtype)
    scores = _plus(node, R.multiply(R.matmul(by_head(0, [0, 2, 1, 3]), by_head(1, [0, 2, 3, 1])), scale), 5)
    keys = builder.emit(views.arange(builder, 0, 1, length))
    if node.optional(3) is not None:
        penalty = relax.const(attrs.get("mask_filter_value", -10000), dtype)
        scores = R.add(scores, R.where(_visible(node, keys), relax.const(0, dtype), penalty))
    if attrs.get("unidirectional"):
        scores = R.where(R.less_equal(keys, R.expand_dims(keys, 1)), scores, relax.const(-np.inf, dtype))
    mixed = R.permute_dims(R.matmul(R.nn.softmax(scores), by_head(2, [0, 2, 1, 3])), [0, 2, 1, 3])
    return views.reshape(builder, mixed, [batch, length, widths[2]])


def _visible(node: Node, keys: Expr) -> Expr:
    """The mask is each sample's length, or a flag for each key, or one for each query and key."""
    (batch, length, _), rank = shape_of(node.inputs[0]), node.inputs[3].ty.ndim
    mask = R.astype(node.shaped(3, [batch, length, length][:rank]), "int64")
    mask = R.expand_dims(mask, list(range(1, 5 - rank)))
    return R.less(keys, mask) if rank == 1 else R.greater(mask, relax.const(0, "int64"))


CONTRIB: dict[str, Converter] = {
    "Attention": _attention,
    "BiasGelu": lambda node: R.nn.gelu(_plus(node, node.inputs[0], 1)),
    "FastGelu": lambda node: R.nn.gelu_tanh(_plus(node, node.inputs[0], 1)),
    "EmbedLayerNormalization": _embed_layer_norm,
    "SkipLayerNormalization": _skip_layer_norm,
}
