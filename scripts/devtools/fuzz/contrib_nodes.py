"""Random operands and attributes for ONNX Runtime's own operators, and for the recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devtools.fuzz.nodes import NODES, Data, Draw, Given, Operands, each_of

_ACTIVATIONS = (
    "Sigmoid Tanh Relu HardSigmoid LeakyRelu Elu Softsign Softplus ScaledTanh Affine ThresholdedRelu"
)


def _int32(g: Draw, values: Any) -> Any:
    array = np.asarray(values, np.int32)
    return g.pick(Given(array), Given(array), array)


def _levels(g: Draw, shape: Sequence[int], dtype: str, reach: int = 60) -> np.ndarray:
    """Small enough that ONNX Runtime's products do not saturate."""
    return np.asarray(g.random.integers(-reach if dtype == "int8" else 0, reach, shape), dtype)


def _scale(g: Draw, *shape: int) -> np.ndarray:
    return np.asarray(g.random.uniform(0.01, 0.05, shape), np.float32)


def _quantized(g: Draw, shape: Sequence[int]) -> list[Any]:
    """A tensor, its scale and its zero point."""
    g.slack = 1
    return [Data(shape, g.dtype, -100, 120), _scale(g), _levels(g, [], g.dtype, 30)]


def _fused_gelu(g: Draw) -> Operands:
    g.maybe(alpha=1.3)
    return [g.data(shape := g.shape(1)), g.constant(shape[-1:])]


def _skip_norm(vectors: int) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = [*g.shape(2, 2), width := g.pick(4, 6)]
        g.maybe(epsilon=0.01)
        g.outputs, skip = g.pick(1, 4), g.pick(shape, shape, shape[1:], [1, *shape[1:]])
        return [
            g.data(shape),
            g.data(skip),
            g.constant([width]),
            *(g.optional(g.constant([width])) for _ in range(vectors)),
        ]

    return draw


def _embed_layer_norm(g: Draw) -> Operands:
    ids, width = Data(g.shape(2, 2), "int32", 0, 2), g.pick(4, 6)
    g.maybe(epsilon=0.01, mask_index_type=g.number(0, 1))
    g.outputs, g.dtype, segments = g.pick(2, 3), "float32", g.number(0, 1)
    tables = [g.constant([3, width]), g.constant([16, width]), g.constant([3, width]) if segments else None]
    mask = np.int32(np.arange(ids.shape[1]) < g.random.integers(1, 9, (ids.shape[0], 1)))
    positions = g.optional(Data(g.pick(ids.shape, [1, ids.shape[1]]), "int32", 0, 15))
    norm = [g.constant([width]), g.constant([width])]
    return [ids, ids if segments else None, *tables, *norm, g.optional(np.asarray(mask)), positions]


def _mask_and_bias(g: Draw, batch: int, queries: int, keys: int) -> list[Any]:
    g.attrs["num_heads"] = heads = g.pick(1, 2)
    g.maybe(scale=0.3, unidirectional=g.number(0, 1), mask_filter_value=-50.0)
    ends = g.random.integers(1, keys + 1, batch)
    flags = g.random.random((batch, queries, keys)) < 0.7
    flags[..., 0] = True
    mask = g.pick(ends, np.concatenate([ends, ends // 3]), flags[:, 0], flags)
    bias = g.data([g.pick(1, batch), g.pick(1, heads), queries, keys])
    return [g.optional(_int32(g, mask)), g.pick(None, bias)]


def _attention(g: Draw) -> Operands:
    (batch, length), width, past = g.shape(2, 2), 8, g.pick(0, 0, 3)
    mask, bias = _mask_and_bias(g, batch, length, past + length)
    widths, heads = [width, width, g.pick(width, width if past else 4)], g.attrs["num_heads"]
    g.attrs |= {"qkv_hidden_sizes": widths} if widths[2] != width else {}
    g.outputs, earlier = 1 + bool(past), g.data([2, batch, heads, past, width // heads]) if past else None
    weights = [g.constant([width, sum(widths)], -0.5, 0.5), g.constant([sum(widths)])]
    return [g.data([batch, length, width], -1, 1), *weights, mask, earlier, bias]


def _multi_head_attention(g: Draw) -> Operands:
    (batch, queries, keys), width, past = g.shape(3, 3), 8, g.pick(0, 0, 3)
    keys = g.pick(keys, queries)
    mask, bias = _mask_and_bias(g, batch, queries, past + keys)
    heads, g.outputs = g.attrs["num_heads"], 3 if past else 1
    shape = g.pick(
        [batch, keys, width], [batch, keys, width] if past else [batch, heads, keys, width // heads]
    )
    earlier = [g.data([batch, heads, past, width // heads])] * 2 * bool(past)
    operands = [g.data(each, -1, 1) for each in ([batch, queries, width], shape, shape)]
    return [*operands, g.optional(g.constant([3 * width])), mask, bias, *earlier]


def _angles(g: Draw, pairs: int) -> list[np.ndarray]:
    angles = g.random.uniform(0, 6, (40, pairs))
    return [np.cos(angles).astype(g.dtype), np.sin(angles).astype(g.dtype)]


def _grouped_attention(g: Draw) -> Operands:
    """The rows of its cache that are not in use hold NaN."""
    batch, groups, depth, count, past = (
        g.number(1, 3),
        g.number(1, 2),
        16,
        g.pick(1, 1, 3, 9),
        g.pick(0, 4, 11),
    )
    heads, g.outputs, total = groups * g.number(1, 3), 3, past + count
    g.attrs |= {"num_heads": heads, "kv_num_heads": groups}
    g.maybe(scale=0.2, softcap=g.pick(0.0, 2.0), local_window_size=g.pick(-1, 2, 5))
    g.maybe(smooth_softmax=g.pick(0, 0, 1), do_rotary=g.number(0, 1), rotary_interleaved=g.number(0, 1))
    last = g.random.integers(count - 1 if past else 0, total, batch)
    last[0] = total - 1
    caches = g.constant([2, batch, groups, g.pick(past, total + 2), depth])
    for sample, end in enumerate(last):
        caches[:, sample, :, max(end + 1 - count, 0) :] = np.nan
    operands = [g.data([batch, count, n * depth], -1, 1) for n in (heads, groups, groups)]
    packed: list[Any] = [g.data([batch, count, (heads + 2 * groups) * depth], -1, 1), None, None]
    bias = np.where(
        g.random.random(shape := (g.pick(1, batch), g.pick(1, heads), count, total)) < 0.3,
        -np.inf,
        g.constant(shape),
    )
    return [
        *g.pick(operands, operands, packed),
        *(map(Given, caches) if caches.size else [None, None]),
        _int32(g, last),
        _int32(g, total),
        *(_angles(g, depth // 2) if g.attrs.get("do_rotary") else [None, None]),
        None,
        g.pick(None, None, Given(bias.astype(g.dtype))),
        g.pick(None, None, g.constant([heads])),
    ]


def _rotary_embedding(g: Draw) -> Operands:
    (batch, length), heads, depth = g.shape(2, 2), g.number(1, 3), 8
    turned = g.pick(depth, depth, 4)
    g.maybe(interleaved=g.number(0, 1))
    g.attrs |= (
        {"rotary_embedding_dim": turned, "num_heads": heads} if turned < depth or g.number(0, 1) else {}
    )
    x = g.data(g.pick([batch, length, heads * depth], [batch, heads, length, depth]))
    return [x, Data(g.pick([1], [batch, length]), "int64", 0, 20), *_angles(g, turned // 2)]


def _recurrent(gates: int, usual: int, is_quantized: bool = False) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        (steps, batch, depth), width = g.shape(3, 3), g.pick(2, 5)
        g.attrs |= {"hidden_size": width, "direction": g.pick("forward", "reverse", "bidirectional")}
        ways, g.outputs = 1 + (g.attrs["direction"] == "bidirectional"), 3
        g.maybe(clip=g.pick(0.5, 50.0), linear_before_reset=g.number(0, 1), input_forget=g.pick(0, 0, 1))
        if not is_quantized and g.number(0, 1):
            g.attrs["activations"] = [g.pick(*_ACTIVATIONS.split()) for _ in range(ways * usual)]
            numbers = g.random.uniform(0.1, 0.6, (2, ways * usual)).tolist()
            g.attrs |= {"activation_alpha": numbers[0], "activation_beta": numbers[1]}
        weights = [g.constant([ways, gates * width, n], -0.4, 0.4) for n in (depth, width)]
        optional = [
            g.constant([ways, 2 * gates * width], -0.4, 0.4),
            _int32(g, g.random.integers(0, steps + 1, batch)),
            *[g.data([ways, batch, width], -1, 1)] * 2,
            g.constant([ways, 3 * width], -0.4, 0.4),
        ]
        scales = []
        if is_quantized:
            g.slack, shape = 0.1, g.pick([ways], [ways, gates * width])
            weights = [_levels(g, [ways, n, gates * width], "int8", 10) for n in (depth, width)]
            scales = [_scale(g, *shape), np.zeros(shape, np.int8)] * 2
        return [g.data([steps, batch, depth], -1, 1), *weights, *map(g.optional, optional), *scales]

    return draw


def _fused_matmul(g: Draw) -> Operands:
    g.maybe(alpha=0.5, **{f"trans{each}": g.number(0, 1) for each in ("A", "B", "BatchA", "BatchB")})
    least = 2 if g.attrs.get("transA") else 1  # ONNX Runtime does not transpose what a vector multiplies
    return [g.data([g.pick(3, 3, 1) for _ in range(g.number(rank, 4))]) for rank in (1, least)]


def _activated(name: str) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        operands, kind = NODES[name](g), g.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip")
        numbers = {"LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4], "Clip": [-1.0, 2.0]}.get(kind, [])
        g.attrs |= {"activation": kind} | ({"activation_params": numbers} if numbers else {})
        g.attrs |= dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
        return operands

    return draw


def _scaled_matmul(is_dynamic: bool) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        (*rows, depth), columns, dtype = g.shape(2, 3), g.pick(3, 5), g.pick("int8", "uint8")
        each = g.pick([], [1], [columns])
        weight, scale, zero = (
            _levels(g, [depth, columns], dtype),
            _scale(g, *each),
            _levels(g, each, dtype, 4),
        )
        bias = g.optional(_scale(g, columns))
        if is_dynamic:
            g.slack = 0.05
            return [g.data([*rows, depth]), weight, scale, g.optional(zero), bias]
        scales = g.pick([_scale(g), scale], [_scale(g, columns), _scale(g)], [_scale(g, *rows, 1), scale])
        bias = bias if scales[0].ndim < 2 else None  # ONNX Runtime would scale it by the rows' scales
        zeros = [g.optional(_levels(g, [], g.dtype)), g.optional(zero)]
        return [Data([*rows, depth], g.dtype, -100, 120), weight, *scales, *zeros, bias]

    return draw


def _quantized_gemm(g: Draw) -> Operands:
    g.maybe(alpha=0.5, transA=g.number(0, 1), transB=g.number(0, 1))
    (rows, depth, columns), is_requantized = g.shape(3, 3), g.number(0, 1)
    a = _quantized(g, [depth, rows] if g.attrs.get("transA") else [rows, depth])
    weight, each = (
        _levels(g, [columns, depth] if g.attrs.get("transB") else [depth, columns], "int8"),
        g.pick([], [columns]),
    )
    bias, g.slack = g.optional(_levels(g, g.part_of([rows, columns]), "int32")), is_requantized
    return [*a, weight, _scale(g, *each), np.zeros(each, np.int8), bias, *[_scale(g), a[2]] * is_requantized]


def _packed(g: Draw, rows: int, depth: int) -> tuple[int, np.ndarray, np.ndarray | None]:
    """The number of blocks, their scales, and perhaps their zero points."""
    g.attrs |= {"bits": g.pick(2, 4, 4, 8), "block_size": g.pick(16, 32)}
    blocks = -(-depth // g.attrs["block_size"])
    zeros = _levels(g, [rows, -(-blocks * g.attrs["bits"] // 8)], "uint8", 255)
    return blocks, _scale(g, rows, blocks), g.optional(zeros)


def _blockwise_matmul(g: Draw) -> Operands:
    columns, depth = g.pick(3, 16), g.pick(16, 40, 64)
    blocks, scales, zeros = _packed(g, columns, depth)
    g.attrs |= {"K": depth, "N": columns, "accuracy_level": g.pick(0, 1, 4)}
    g.slack = 2 ** g.attrs["bits"] / 200 * (g.attrs["accuracy_level"] == 4)
    weight = _levels(g, [columns, blocks, g.attrs["block_size"] * g.attrs["bits"] // 8], "uint8", 255)
    x = g.data([*g.shape(1, 2), depth], -1, 1)
    return [x, weight, scales.astype(g.dtype), zeros, None, g.optional(g.constant([columns]))]


def _blockwise_gather(g: Draw) -> Operands:
    _, scales, zeros = _packed(g, 5, depth := g.pick(16, 40, 64))
    table = _levels(g, [5, depth * g.attrs["bits"] // 8], "uint8", 255)
    return [table, Data(g.shape(1, 2), g.pick("int32", "int64"), -7, 7), scales, zeros]


def _between(count: int) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = g.shape(1, 3)
        g.maybe(alpha=0.3, axis=g.number(-len(shape), len(shape) - 1))
        g.attrs["opset"] = g.pick(11, 13)
        operands = [x for n in range(count) for x in _quantized(g, g.part_of(shape) if n else shape)]
        return [*operands, *_quantized(g, shape)[1:]]

    return draw


def _quantized_pool(g: Draw) -> Operands:
    (image, *_), g.outputs = NODES["AveragePool"](g), 1
    g.maybe(channels_last=g.number(0, 1))
    assert isinstance(image, Data)
    shape = (
        [image.shape[0], *image.shape[2:], image.shape[1]] if g.attrs.get("channels_last") else image.shape
    )
    return [*_quantized(g, shape), *_quantized(g, shape)[1:]]


def _quantized_concat(g: Draw) -> Operands:
    g.attrs["axis"], g.dtype = g.number(-2, 1), g.pick("int8", "uint8")
    return [*_quantized(g, shape := g.shape(2, 3))[1:], *_quantized(g, shape), *_quantized(g, shape)]


_MICROSOFT = {
    **each_of("BiasGelu FastGelu Gelu QuickGelu", _fused_gelu),
    **each_of("QLinearLeakyRelu QLinearSigmoid QLinearSoftmax", _between(1)),
    **each_of("QLinearAdd QLinearMul", _between(2)),
    **each_of("QLinearAveragePool QLinearGlobalAveragePool", _quantized_pool),
    **{name: NODES[name] for name in ("DequantizeLinear", "GridSample", "QuantizeLinear", "Trilu")},
    "Attention": _attention,
    "DynamicQuantizeLSTM": _recurrent(4, 3, is_quantized=True),
    "DynamicQuantizeMatMul": _scaled_matmul(is_dynamic=True),
    "EmbedLayerNormalization": _embed_layer_norm,
    "FusedConv": _activated("Conv"),
    "FusedGemm": _activated("Gemm"),
    "FusedMatMul": _fused_matmul,
    "GatherBlockQuantized": _blockwise_gather,
    "GatherND": lambda g: [g.data([4, 5, 3]), Data([*g.shape(1, 2), g.number(1, 3)], "int64", -3, 3)],
    "GroupQueryAttention": _grouped_attention,
    "MatMulInteger16": lambda g: NODES["MatMulInteger"](g)[:2],
    "MatMulIntegerToFloat": _scaled_matmul(is_dynamic=False),
    "MatMulNBits": _blockwise_matmul,
    "MultiHeadAttention": _multi_head_attention,
    "Pad": lambda g: [g.data(g.shape(2, 2)), np.array([g.numbers(4, 0, 2)]), g.optional(g.constant([1]))],
    "QGemm": _quantized_gemm,
    "QLinearConcat": _quantized_concat,
    "Range": lambda g: [g.constant([], 0, 3), g.constant([], 3, 9), g.optional(g.constant([], 1, 3))],
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_norm(2),
    "SkipSimplifiedLayerNormalization": _skip_norm(1),
    "Unique": lambda g: NODES["Unique"](g)[:1],
}
CONTRIB_NODES = {f"com.microsoft.{name}": draw for name, draw in _MICROSOFT.items()} | {
    "RNN": _recurrent(1, 1),
    "GRU": _recurrent(3, 2),
    "LSTM": _recurrent(4, 3),
}
