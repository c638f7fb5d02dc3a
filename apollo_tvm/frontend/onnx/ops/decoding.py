"""The operators of text decoders: rotary embeddings, and attention that keeps its keys and values."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, results
from apollo_tvm.frontend.onnx.ops.attention import by_head
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import equalized, stretched
from apollo_tvm.frontend.ops.checks import checked
from apollo_tvm.frontend.ops.updates import position, written_at
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of
from relay_passes import compounds
from relay_passes.bindings import op_name
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _rotated(node: Node, x: Expr, places: Expr, cos: Expr, sin: Expr, interleaved: bool) -> Expr:
    """The first features of (batch, head, position, feature) are turned in pairs."""
    (_, pairs), depth, wide = shape_of(cos), shape_of(x)[3], value_type(dtype_of(x))
    if (half := pairs.value) is None or depth.value is None or 2 * half > depth.value:
        raise ValueError(f"its tables turn {pairs} pairs, but a head has {depth} features")
    tables = (cos, equalized(node.builder, sin, shape_of(cos), node.title))
    angles = [node.builder.emit(views.gather(node.builder, t, [places], 0, wraps=False)) for t in tables]

    def rotate(data: te.Tensor, c: te.Tensor, s: te.Tensor) -> te.Tensor:
        def element(b: Any, h: Any, t: Any, d: Any) -> Any:
            pair, side = (d // 2, d % 2) if interleaved else (d % half, d // half)
            partner = 2 * pair + 1 - side if interleaved else pair + (1 - side) * half
            own, other = (data[b, h, t, at].astype(wide) for at in (d, partner))
            sine = s[b, t, pair].astype(wide) * (2 * side - 1).astype(wide)
            turned = own * c[b, t, pair].astype(wide) + other * sine
            return turned.astype(data.dtype)

        return te.compute([*data.shape[:3], 2 * half], element, "rotate")

    turned = node.builder.emit_te(rotate, x, *angles)
    if 2 * half == depth.value:
        return turned
    return node.builder.emit(R.concat([turned, views.take_range(x, 3, 2 * pairs, depth)], 3))


def _from(node: Node, start: Expr, batch: Index, count: Index) -> Expr:
    """As (batch, position), each sample's `count` positions from its start."""
    steps = R.add(R.expand_dims(start, -1), views.arange(node.builder, 0, 1, count))
    return node.builder.emit(R.broadcast_to(steps, shape_expr([batch, count])))


def _rotary_embedding(node: Node) -> Expr:
    (x, places, cos, sin), attrs, builder = node.inputs, node.attrs, node.builder
    shape, turned = shape_of(x), attrs.get("rotary_embedding_dim", 0)
    if x.ty.ndim == 3:
        x = by_head(node, x, attrs.get("num_heads") or shape[2].hint // max(2 * shape_of(cos)[1].hint, 1))
    batch, _, count, _ = shape_of(x)
    if turned:
        require(builder, turned // 2, shape_of(cos)[1], node.title)
        cos, sin = (builder.emit(views.take_range(t, 1, ZERO, as_index(turned // 2))) for t in (cos, sin))
    places = builder.emit(R.astype(places, "int64"))
    if places.ty.ndim < 2:
        places = _from(node, equalized(builder, places, [ONE] * places.ty.ndim, node.title), batch, count)
    places = equalized(builder, places, [batch, count], node.title)
    x = _rotated(node, x, places, cos, sin, bool(attrs.get("interleaved")))
    return x if len(shape) == 4 else views.reshape(builder, R.permute_dims(x, [0, 2, 1, 3]), shape)


def _total_length(node: Node) -> Index:
    """Files cast the length of their mask to int32."""
    given = node.inputs[6]
    if product(shape_of(given)) is not ONE:
        raise ValueError("its total_sequence_length is not one number")
    if lengths := node.lengths(6):
        return lengths[0]
    source = node.builder.lookup_binding(given) if isinstance(given, relax.Var) else None
    if op_name(source) == "astype" and source.args[0] in node.sizes:  # type: ignore[union-attr]
        return as_index(node.sizes[source.args[0]].item())  # type: ignore[union-attr]
    return node.computed_lengths(lambda _, total: (total, []), "a total length that is not negative", given)[
        0
    ]


def _starts(
    node: Node, batch: Index, count: Index, fresh: Index, past: Index, total: Index
) -> tuple[Expr, Expr]:
    """Where each sample's new positions start, and the last that is no padding."""
    emit, builder = node.builder.emit, node.builder
    if node.inputs[5].ty.ndim == 2:
        last = views.reshape(builder, node.shaped(5, [batch, 1]), [batch])
    else:
        last = node.shaped(5, [batch])
    last, new = emit(R.astype(last, "int64")), position(builder, count)
    is_prompt = R.equal(new, position(builder, total))
    start = R.subtract(R.add(last, relax.const(1, "int64")), new)
    start = emit(R.where(is_prompt, relax.const(0, "int64"), start))
    require(builder, count, total, node.title)
    needs = "seqlens_k to put its new positions after the past, and within total_sequence_length"
    room = position(builder, least(past + fresh - count, total - count))
    fits = R.logical_and(R.greater_equal(start, relax.const(0, "int64")), R.less_equal(start, room))
    fits = R.logical_and(fits, R.greater_equal(last, relax.const(0, "int64")))
    return checked(builder, start, fits, f"{node.title} needs {needs}"), last


def _given_places(node: Node, batch: Index, count: Index, total: Index) -> Expr:
    """Of a first prompt's, only the very first counts."""
    given, builder = node.shaped(9, [batch, count]), node.builder
    require(builder, 1, batch * count, node.title)
    first = views.reshape(builder, views.window(builder, given, [0, 0], [1, 1], [1, 1]), [1])
    is_prompt = R.equal(position(builder, count), position(builder, total))
    return builder.emit(R.where(is_prompt, _from(node, first, batch, count), given))


def _refuse_extensions(node: Node) -> None:
    if node.output_count > 3 or any(each is not None for each in node.inputs[12:]):
        raise NotImplementedError(
            "a quantized cache, norms of heads, and the output of scores are not supported"
        )


def _operands(node: Node) -> list[Expr]:
    heads, groups = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    if groups < 1 or heads % groups:
        raise ValueError(f"its {heads} heads cannot share {groups} keys")
    if node.optional(1) is None:
        packed, ends = (
            by_head(node, node.inputs[0], heads + 2 * groups),
            np.cumsum([0, heads, groups, groups]),
        )
        spans = ((as_index(ends[n]), as_index(ends[n + 1])) for n in range(3))
        return [node.builder.emit(views.take_range(packed, 1, *span)) for span in spans]
    batch, _, count, depth = shape_of(q := by_head(node, node.inputs[0], heads))
    fresh = shape_of(node.inputs[1])[1]
    require(
        node.builder,
        (fresh * (fresh - count)) * (fresh * (fresh - count)),
        0,
        node.title,
        "a key for each query, or none",
    )
    fresh = count if fresh.value else fresh
    return [q, *(by_head(node, node.shaped(n, [batch, fresh, groups * depth]), groups) for n in (1, 2))]


def _group_query_attention(node: Node) -> Expr:
    """With no new keys, it attends to the cache as an earlier layer has filled it."""
    _refuse_extensions(node)
    (q, k, v), builder, importer = _operands(node), node.builder, node.importer
    (batch, groups, fresh, depth), count = shape_of(k), shape_of(q)[2]
    total, past = importer.once(("total", node.inputs[6]), lambda: _total_length(node)), ZERO
    if node.optional(3) is not None:
        _, _, past, width = shape_of(node.inputs[3])
        node.facts.fix(width, depth.hint)
    key = (node.inputs[5], batch, count, fresh, past, total)
    start, last = importer.once(key, lambda: _starts(node, *key[1:]))
    places = _from(node, start, batch, count)
    if node.attrs.get("do_rotary"):
        at = places if node.optional(9) is None else _given_places(node, batch, count, total)
        tables, interleaved = (node.inputs[7], node.inputs[8]), bool(node.attrs.get("rotary_interleaved"))
        of_keys = (
            at if fresh is count else builder.emit(views.window(builder, at, [0, 0], [1, 1], [batch, fresh]))
        )
        q, k = (_rotated(node, x, where, *tables, interleaved) for x, where in ((q, at), (k, of_keys)))
    length, shape = node.derived.named(greatest(total, past)), [batch, groups, past, depth]
    if fresh is not count:
        start = builder.emit(R.add(start, position(builder, count - fresh)))
    present = []
    for number, new in ((3, k), (4, v)):
        empty = node.optional(3) is None
        old = builder.emit(views.take_range(new, 2, ZERO, ZERO)) if empty else node.shaped(number, shape)
        present.append(written_at(builder, old, new, 2, start, length=length))
    k, v = (views.window(builder, x, [0] * 4, [1] * 4, [batch, groups, total, depth]) for x in present)
    mixed = _attend(node, q, builder.emit(k), builder.emit(v), places, last)
    return results(*[mixed, *present][: node.output_count])


def _attend(node: Node, q: Expr, k: Expr, v: Expr, places: Expr, last: Expr) -> Expr:
    """The heads that share keys are the rows of one product.

    A query sees the keys up to its own place, and up to its sample's `last`. The cache's rows past that one
    may hold anything.
    """
    (batch, heads, count, depth), (_, groups, total, _) = shape_of(q), shape_of(k)
    attrs, builder, dtype = node.attrs, node.builder, dtype_of(q)
    wide, grouped = value_type(dtype), [batch, groups, heads // groups, count]
    number, keys = partial(relax.const, dtype=wide), builder.emit(views.arange(builder, 0, 1, total))
    q = views.reshape(builder, R.astype(q, wide), [*grouped, depth])
    k, v = (R.expand_dims(R.astype(x, wide), 2) for x in (k, v))
    biases, whole = [], [batch, heads, count, total]
    if (bias := node.optional(10)) is not None:
        bias = R.broadcast_to(stretched(builder, bias, whole), shape_expr(whole))
        biases.append(views.reshape(builder, R.astype(bias, wide), [*grouped, total]))
    latest = R.expand_dims(R.minimum(places, R.expand_dims(last, 1)), [1, 2, 4])
    visible = R.less_equal(keys, latest)
    if (window := attrs.get("local_window_size", -1)) > 0:
        visible = R.logical_and(visible, R.greater(keys, R.subtract(latest, relax.const(window, "int64"))))
    weights = compounds.attention_weights(
        R.matmul(q, R.permute_dims(k, [0, 1, 2, 4, 3])),
        number(attrs.get("scale") or depth.hint**-0.5),
        number,
        cap=attrs.get("softcap", 0),
        biases=biases,
        visible=visible,
        softmax=lambda scores: _softmax(node, builder.emit(scores)),
    )
    in_use = R.less_equal(R.expand_dims(keys, 1), R.expand_dims(last, [1, 2, 3, 4]))
    mixed = R.matmul(weights, R.where(in_use, v, number(0)))
    mixed = R.permute_dims(views.reshape(builder, mixed, [batch, heads, count, depth]), [0, 2, 1, 3])
    return R.astype(views.reshape(builder, mixed, [batch, count, heads * depth]), dtype)


def _softmax(node: Node, scores: Expr) -> Expr:
    """A sink is one more score for each head, of a key without a value. A row that a bias hides gives 0."""
    number, emit = partial(relax.const, dtype=dtype_of(scores)), node.builder.emit
    if node.optional(11) is None and node.attrs.get("smooth_softmax", 0) != 1:
        if node.optional(10) is None:
            return R.nn.softmax(scores)
        lowest = np.nextafter(np.finfo(dtype_of(scores)).min, 0)  # so that the lowest score vanishes too
        return compounds.softmax_or_zeros(scores, number(lowest), number, emit)
    (_, groups, sharing, _, _), sink = shape_of(scores), number(0)
    if node.optional(11) is not None:
        given = R.astype(node.shaped(11, [groups * sharing]), dtype_of(scores))
        sink = views.reshape(node.builder, given, [groups, sharing, 1, 1])
    peak = emit(R.maximum(R.max(scores, [-1], keepdims=True), sink))
    weights = emit(R.exp(R.subtract(scores, peak)))
    return R.divide(weights, R.add(R.sum(weights, [-1], keepdims=True), R.exp(R.subtract(sink, peak))))


DECODING: dict[str, Converter] = {
    "GroupQueryAttention": _group_query_attention,
    "RotaryEmbedding": _rotary_embedding,
}
