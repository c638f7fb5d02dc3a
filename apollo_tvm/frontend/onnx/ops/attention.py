"""ONNX Runtime's attention operators."""

from __future__ import annotations

from functools import partial

from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.onnx.ops.quantized import scaled_matmul
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import equalized, joinable, stretched
from apollo_tvm.frontend.ops.updates import position
from apollo_tvm.frontend.sizes.lengths import require, require_equal, shape_of
from relay_passes import compounds
from relay_passes.expr.index import ONE, ZERO, Index, as_index, least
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


def _attend(node: Node, q: Expr, k: Expr, v: Expr, mask: Expr | None, bias: Expr | None, past: Index) -> Expr:
    attrs, builder, dtype = node.attrs, node.builder, dtype_of(q)
    (batch, heads, queries, depth), keys, wide = shape_of(q), shape_of(k)[2], value_type(dtype)
    k = equalized(builder, k, [batch, heads, keys, depth], node.title)
    v = equalized(builder, v, [batch, heads, keys, shape_of(v)[3]], node.title)
    q, k, v = (R.astype(each, wide) for each in (q, k, v))
    number, positions = partial(relax.const, dtype=wide), builder.emit(views.arange(builder, 0, 1, keys))
    if bias is not None:  # only its first two axes are broadcast
        bias = equalized(builder, bias, [*shape_of(bias)[:2], queries, keys], node.title)
    biases = [] if bias is None else [R.astype(stretched(builder, bias, [batch, heads, queries, keys]), wide)]
    if mask is not None:
        unmasked = _visible(node, mask, positions, [batch, queries, keys])
        biases.append(R.where(unmasked, number(0), number(attrs.get("mask_filter_value", -10000))))
    weights = compounds.attention_weights(
        R.matmul(q, R.permute_dims(k, [0, 1, 3, 2])),
        number(attrs.get("scale") or depth.hint**-0.5),
        number,
        biases=biases,
        visible=R.less_equal(positions, _latest(node, past, queries, keys))
        if attrs.get("unidirectional")
        else None,
    )
    mixed = builder.emit(R.permute_dims(R.matmul(weights, v), [0, 2, 1, 3]))
    return R.astype(views.reshape(builder, mixed, [batch, queries, heads * shape_of(mixed)[3]]), dtype)


def _latest(node: Node, past: Index, queries: Index, keys: Index) -> Expr:
    """The last key that each query sees, as a column. In ONNX Runtime, the last query sees them all."""
    latest = node.builder.emit(views.arange(node.builder, past, 1, queries))
    if keys is not past + queries:
        last, every = (position(node.builder, each) for each in (past + queries - 1, keys))
        latest = R.where(R.equal(latest, last), every, latest)
    return R.expand_dims(latest, 1)


def _visible(node: Node, mask: Expr, positions: Expr, shape: list[Index]) -> Expr:
    """The mask has each sample's bounds, or a flag for each key, or one for each query and key."""
    rank = mask.ty.ndim
    if rank == 1:
        return _within_bounds(node, node.builder.emit(R.astype(mask, "int64")), positions, shape[0])
    if rank == 2 and shape_of(mask)[1] is ONE and shape[2] is not ONE:  # it would shift all scores alike
        return relax.const(True)
    mask = equalized(node.builder, mask, [shape[0], shape[2]] if rank == 2 else shape[:rank], node.title)
    return R.greater(
        R.expand_dims(R.astype(mask, "int64"), list(range(1, 5 - rank))), relax.const(0, "int64")
    )


def _within_bounds(node: Node, bounds: Expr, positions: Expr, batch: Index) -> Expr:
    """`bounds` has each sample's end, and may go on with each sample's start."""
    (count,), builder = shape_of(bounds), node.builder
    misfit = (count - batch) * (count - 2 * batch)
    require(builder, misfit * misfit, 0, node.title, "a mask with one or two numbers for each sample")
    ends, starts = (
        R.expand_dims(views.window(builder, bounds, [first], [1], [batch]), [1, 2, 3])
        for first in (ZERO, count - batch)
    )
    if count is batch:
        return R.less(positions, ends)
    starts = R.multiply(starts, position(builder, least(count - batch, 1)))
    return R.logical_and(R.less(positions, ends), R.greater_equal(positions, starts))


def _after(node: Node, past: Expr, new: Expr) -> Expr:
    return node.builder.emit(R.concat(joinable(node.builder, [past, new], 2, node.title), 2))


def _self_attention(
    node: Node, projected: Expr, mask: Expr | None, past: Expr | None, bias: Expr | None
) -> Expr:
    """`past` holds the earlier keys, and then the earlier values."""
    if (total := shape_of(projected := node.builder.emit(projected))[2].value) is None:
        raise NotImplementedError("its weights' width must be fixed")
    widths = list(node.attrs.get("qkv_hidden_sizes") or [total // 3] * 3)
    require_equal(node.builder, sum(widths), total, node.title)
    q, k, v = (by_head(node, part, node.attrs["num_heads"]) for part in _parts(projected, widths))
    if past is not None:
        require_equal(node.builder, shape_of(past)[0], 2, node.title)
        halves = (R.squeeze(views.take_range(past, 0, ZERO + n, ONE + n), [0]) for n in range(2))
        k, v = (_after(node, node.builder.emit(old), new) for old, new in zip(halves, (k, v), strict=True))
    result = _attend(node, q, k, v, mask, bias, ZERO if past is None else shape_of(past)[3])
    if node.output_count == 1:
        return result
    return results(result, R.concat([R.expand_dims(each, 0) for each in (k, v)], 0))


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
    past = ZERO if node.optional(6) is None else shape_of(node.inputs[6])[2]
    if node.optional(6) is not None:
        k, v = _after(node, node.inputs[6], k), _after(node, node.inputs[7], v)
    result = _attend(node, q, k, v, node.optional(4), node.optional(5), past)
    return results(*[result, k, v][: node.output_count])


ATTENTION: dict[str, Converter] = {
    "Attention": _attention,
    "QAttention": _quantized_attention,
    "MultiHeadAttention": _multi_head_attention,
}
