"""ONNX Runtime's attention operators."""

from __future__ import annotations

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.onnx.ops.quantized import scaled_matmul
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import equalized, joinable, stretched
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_of
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def by_head(node: Node, x: Expr, heads: int) -> Expr:
    """From (batch, position, feature) to (batch, head, position, feature)."""
    batch, length, width = shape_of(x := node.builder.normalize(x))
    if heads < 1 or width.value is None or width.value % heads:
        raise ValueError(f"its width {width} cannot be shared among {heads} heads")
    split = views.reshape(node.builder, x, [batch, length, heads, width // heads])
    return node.builder.emit(R.permute_dims(split, [0, 2, 1, 3]))


def _parts(x: Expr, widths: list[int]) -> list[Expr]:
    ends = [as_index(sum(widths[:n])) for n in range(4)]
    return [views.take_range(x, x.ty.ndim - 1, ends[n], ends[n + 1]) for n in range(3)]


def _attend(node: Node, q: Expr, k: Expr, v: Expr, mask: Expr | None, bias: Expr | None) -> Expr:
    attrs, builder, dtype = node.attrs, node.builder, dtype_of(q)
    (batch, heads, queries, depth), keys, wide = shape_of(q), shape_of(k)[2], value_type(dtype)
    k = equalized(builder, k, [batch, heads, keys, depth], node.title)
    v = equalized(builder, v, [batch, heads, keys, shape_of(v)[3]], node.title)
    q, k, v = (R.astype(each, wide) for each in (q, k, v))
    scale = relax.const(attrs.get("scale") or depth.hint**-0.5, wide)
    scores = builder.emit(R.multiply(R.matmul(q, R.permute_dims(k, [0, 1, 3, 2])), scale))
    if bias is not None:
        scores = R.add(scores, R.astype(stretched(builder, bias, shape_of(scores)), wide))
    positions = builder.emit(views.arange(builder, 0, 1, keys))
    if mask is not None:
        penalty = relax.const(attrs.get("mask_filter_value", -10000), wide)
        visible = _visible(node, mask, positions, [batch, queries, keys])
        scores = R.add(scores, R.where(visible, relax.const(0, wide), penalty))
    if attrs.get("unidirectional"):
        latest = R.expand_dims(builder.emit(views.arange(builder, keys - queries, 1, queries)), 1)
        scores = R.where(R.less_equal(positions, latest), scores, relax.const(-np.inf, wide))
    mixed = builder.emit(R.permute_dims(R.matmul(R.nn.softmax(scores), v), [0, 2, 1, 3]))
    return R.astype(views.reshape(builder, mixed, [batch, queries, heads * shape_of(mixed)[3]]), dtype)


def _visible(node: Node, mask: Expr, positions: Expr, shape: list[Index]) -> Expr:
    """The mask is each sample's length, or a flag for each key, or one for each query and key."""
    rank = mask.ty.ndim
    wanted = [shape[0], shape[2]] if rank == 2 else shape[:rank]
    mask = R.expand_dims(
        R.astype(equalized(node.builder, mask, wanted, node.title), "int64"), list(range(1, 5 - rank))
    )
    return R.less(positions, mask) if rank == 1 else R.greater(mask, relax.const(0, "int64"))


def _self_attention(
    node: Node, projected: Expr, mask: Expr | None, past: Expr | None, bias: Expr | None
) -> Expr:
    if node.output_count > 1 or past is not None or node.attrs.get("do_rotary"):
        raise NotImplementedError("past keys and values, and rotary embeddings, are not supported")
    if (total := shape_of(projected := node.builder.emit(projected))[2].value) is None:
        raise NotImplementedError("its weights' width must be fixed")
    widths = list(node.attrs.get("qkv_hidden_sizes") or [total // 3] * 3)
    require_equal(node.builder, sum(widths), total, node.title)
    q, k, v = (by_head(node, part, node.attrs["num_heads"]) for part in _parts(projected, widths))
    return _attend(node, q, k, v, mask, bias)


def _attention(node: Node) -> Expr:
    projected = node.builder.normalize(node.importer.convert("MatMul", *node.inputs[:2]))
    if node.optional(2) is not None:
        projected = R.add(projected, node.shaped(2, shape_of(projected)[-1:]))
    return _self_attention(node, projected, *map(node.optional, (3, 4, 5)))


def _quantized_attention(node: Node) -> Expr:
    projected = scaled_matmul(node, *map(node.optional, (0, 1, 3, 4, 6, 7, 2)))
    return _self_attention(node, projected, node.optional(5), node.optional(8), None)


def _multi_head_attention(node: Node) -> Expr:
    """Keys and values that are already split by head have their bias in them."""
    operands, builder = list(map(node.optional, range(3))), node.builder
    if any(x is None for x in operands) or operands[0].ty.ndim != 3 or operands[1].ty.ndim not in (3, 4):
        raise NotImplementedError("packed queries, keys and values are not supported")
    if any(each is not None for each in node.inputs[8:]) or node.output_count > 3:
        raise NotImplementedError(
            "a cache that is shared with the result, and the output of scores, are not supported"
        )
    if node.optional(3) is not None:
        widths = [shape_of(x)[-1].hint * (1 if x.ty.ndim == 3 else shape_of(x)[1].hint) for x in operands]
        biases = _parts(node.shaped(3, [sum(widths)]), widths)
        operands = [R.add(x, bias) if x.ty.ndim == 3 else x for x, bias in zip(operands, biases, strict=True)]
    q, k, v = (
        x if x.ty.ndim == 4 else by_head(node, x, node.attrs["num_heads"])
        for x in map(builder.normalize, operands)
    )
    if node.optional(6) is not None:
        k, v = (
            builder.emit(R.concat(joinable(builder, [node.inputs[n], x], 2, node.title), 2))
            for n, x in ((6, k), (7, v))
        )
    return results(*[_attend(node, q, k, v, node.optional(4), node.optional(5)), k, v][: node.output_count])


ATTENTION: dict[str, Converter] = {
    "Attention": _attention,
    "QAttention": _quantized_attention,
    "MultiHeadAttention": _multi_head_attention,
}
