"""Random operands and attributes for single ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
_float32, _int32 = (partial(np.array, dtype=dtype) for dtype in ("float32", "int32"))


@dataclass(frozen=True)
class Data:
    """An operand of any values, whose lengths may be opened. Other operands are constants."""

    shape: Sequence[int]
    dtype: str
    low: float = -4
    high: float = 4


@dataclass(frozen=True)
class Given:
    """An input that has these very values in every call."""

    values: np.ndarray


@dataclass
class Draw:
    random: np.random.Generator
    opset: int
    dtype: str
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    slack: float = 0
    """How far a result may lie from ONNX Runtime's, for an operator that rounds on the way."""

    def pick(self, *options: T) -> T:
        return options[self.number(0, len(options) - 1)]

    def number(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def numbers(self, count: int, low: int, high: int) -> list[int]:
        return [self.number(low, high) for _ in range(count)]

    def shape(self, least_rank: int = 0, most_rank: int = 4) -> list[int]:
        return [self.pick(1, 2, 3, 4, 5, 9) for _ in range(self.number(least_rank, most_rank))]

    def image(self, rank: int, channels: int = 0) -> list[int]:
        return [self.number(1, 2), channels or self.number(1, 3), *self.numbers(rank, 5, 14 - 2 * rank)]

    def part_of(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        return [self.pick(n, n, 1) for n in shape[self.pick(0, self.number(0, len(shape))) :]]

    def axis(self, rank: int) -> int:
        return self.number(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank: int) -> list[int]:
        chosen = self.random.permutation(rank)[: self.number(1, rank)].tolist()
        return [axis - rank * (self.opset >= 11) * self.number(0, 1) for axis in chosen]

    def data(self, shape: Sequence[int], low: float = -4, high: float = 4) -> Data:
        return Data(shape, self.dtype, low, high)

    def constant(self, shape: Sequence[int], low: float = -2, high: float = 2) -> np.ndarray:
        return np.asarray(self.random.uniform(low, high, shape)).astype(self.dtype)

    def maybe(self, **attrs: Any) -> None:
        """The others keep their defaults."""
        self.attrs |= {name: value for name, value in attrs.items() if self.number(0, 2)}

    def optional(self, operand: T) -> T | None:
        return self.pick(operand, operand, None)

    def listed(self, name: str, values: Sequence[int], input_since: int) -> list[np.ndarray]:
        """An attribute that later opsets made an input."""
        if self.opset >= input_since:
            return [np.array(values, np.int64)]
        self.attrs[name] = list(values)
        return []


Operands = Sequence[Data | Given | np.ndarray | None]


def _unary(g: Draw) -> Operands:
    real = g.pick(0.3, 1.0, 2.5, -0.7)
    g.maybe(alpha=real, beta=0.4, gamma=1.5, lambd=0.8, bias=0.6, approximate=g.pick("tanh", "none"))
    g.maybe(detect_negative=g.number(0, 1), detect_positive=g.number(0, 1))
    reach = g.pick(1, 4, 120)
    return [g.data(g.shape(), -reach, reach)]


def _broadcasting(least: int, most: int, low: float = -4) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = g.shape()
        g.attrs |= {"fmod": "float" in g.dtype or g.number(0, 1), "direction": g.pick("LEFT", "RIGHT")}
        return [
            g.data(g.part_of(shape)),
            *(g.data(g.part_of(shape), low, 7) for _ in range(g.number(least, most) - 1)),
        ]

    return draw


def _where(g: Draw) -> Operands:
    shape = g.shape()
    return [Data(g.part_of(shape), "bool"), g.data(g.part_of(shape)), g.data(g.part_of(shape))]


def _prelu(g: Draw) -> Operands:
    return [g.data(shape := g.shape()), g.data(g.part_of(shape))]


def _cast(g: Draw) -> Operands:
    g.attrs["to"] = g.pick(1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13)
    return [g.data(g.shape(), -100 * (g.attrs["to"] not in (2, 4, 12, 13)), 100)]


def _clip(g: Draw) -> Operands:
    g.maybe(min=-1.0, max=g.pick(2.0, -2.0))
    bounds = [g.optional(g.data([])), g.optional(g.constant([], 0, 3))]
    return [g.data(g.shape()), *bounds[: 2 * (g.opset >= 11)]]


def _along_axis(g: Draw) -> Operands:
    shape = g.shape(2)
    g.maybe(
        axis=g.axis(len(shape)), keepdims=g.number(0, 1), select_last_index=g.number(0, 1), p=g.number(1, 2)
    )
    return [g.data(shape)]


def _reduction(name: str) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = g.shape(1, 3)
        g.maybe(keepdims=g.number(0, 1), noop_with_empty_axes=g.number(0, 1))
        axes = g.listed("axes", g.axes(len(shape)), 13 if name == "Sum" else 18) if g.number(0, 3) else []
        return [g.data(shape, 1 if "Log" in name else -2, 2), *axes]

    return draw


def _matmul(g: Draw) -> Operands:
    batch, (rows, depth, columns) = g.shape(0, 2), g.shape(3, 3)
    left = g.pick([depth], *[[*g.part_of(batch), rows, depth]] * 3)
    return [g.data(left), g.data(g.pick([depth], *[[*g.part_of(batch), depth, columns]] * 3))]


def _matmul_integer(g: Draw) -> Operands:
    rows, depth, columns = g.shape(3, 3)
    zeros = [
        g.optional(g.constant(g.pick([], [1]), 0, 9)),
        g.optional(g.constant(g.pick([], [columns]), 0, 9)),
    ]
    return [g.data([rows, depth], -120, 120), g.data([depth, columns], -60, 60), *zeros]


def _gemm(g: Draw) -> Operands:
    rows, depth, columns = g.shape(3, 3)
    g.maybe(alpha=g.pick(0.5, 2.0), beta=g.pick(0.0, 3.0), transA=g.number(0, 1), transB=g.number(0, 1))
    a, b = (
        [*s[:: -1 if g.attrs.get(name) else 1]]
        for name, s in (("transA", [rows, depth]), ("transB", [depth, columns]))
    )
    return [g.data(a), g.data(b), g.optional(g.data(g.part_of([rows, columns])))]


def _einsum(g: Draw) -> Operands:
    equations = "ij,jk->ik ij,kj bij,bjk->bki ii->i ij-> ...ij,...jk->...ik i,j->ij"
    equations += " ij,ij,j->i ji ...i->i... iij->j Ba,aC"
    g.attrs["equation"] = equation = g.pick(*equations.split())
    lengths = {letter: g.number(1, 4) for letter in equation}
    terms = equation.partition("->")[0].replace("...", ".").split(",")
    return [
        g.data([lengths[letter] if letter != "." else g.pick(lengths["."], 1) for letter in term])
        for term in terms
    ]


def _windows(g: Draw, rank: int) -> list[int]:
    g.attrs["kernel_shape"] = kernel = g.numbers(rank, 1, 3)
    g.maybe(strides=g.numbers(rank, 1, 3), dilations=g.numbers(rank, 1, g.pick(1, 2)))
    if g.number(0, 2):
        g.maybe(pads=[g.number(0, k - 1) for k in kernel * 2])
    else:
        g.attrs["auto_pad"] = g.pick("SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET")
    return kernel


def _pool(g: Draw) -> Operands:
    rank = g.pick(1, 2, 2, 3)
    _windows(g, rank)
    g.maybe(
        ceil_mode=g.number(0, 1),
        count_include_pad=g.number(0, 1),
        p=g.number(1, 3),
        storage_order=g.number(0, 1),
    )
    g.outputs = g.number(1, 2)
    return [g.data(g.image(rank))]


def _unpool(g: Draw) -> Operands:
    shape = g.image(rank := g.number(1, 3))
    kernel, strides = g.numbers(rank, 2, 3), g.numbers(rank, 2, 3)
    pads = [g.number(0, 1) for _ in range(2 * rank)]
    g.attrs |= {"kernel_shape": kernel, "strides": strides, "pads": pads}
    full = [
        *shape[:2],
        *((shape[2 + a] - 1) * strides[a] + kernel[a] - pads[a] - pads[rank + a] for a in range(rank)),
    ]
    given = g.pick(None, np.array(full), np.array(full) + [0, 0, *[1] * rank])
    return [g.data(shape), g.random.permutation(math.prod(full))[: math.prod(shape)].reshape(shape), given]


def _convolution(transposed: bool) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        rank, (groups, inputs, outputs) = g.pick(1, 2, 2, 3), g.numbers(3, 1, 2)
        kernel, shape = _windows(g, rank), g.image(rank, groups * inputs)
        g.attrs["group"] = groups
        if g.number(0, 1):
            del g.attrs["kernel_shape"]
        strides = g.attrs.get("strides", [1] * rank)
        g.maybe(output_padding=[g.number(0, stride - 1) for stride in strides])
        if not g.number(0, 3):
            g.attrs["output_shape"] = [
                n * s + g.number(-2, 0) for n, s in zip(shape[2:], strides, strict=True)
            ]
        channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
        return [g.data(shape), g.constant([*channels, *kernel]), g.optional(g.constant([groups * outputs]))]

    return draw


def _of_images(g: Draw) -> Operands:
    g.maybe(p=g.number(1, 3), alpha=0.3, beta=0.6, bias=2.0, axes=g.pick([1], [0, 2], [2, 3]))
    g.attrs["size"] = g.pick(1, 3, 5)
    return [g.data(g.image(g.pick(1, 2, 2, 3)))]


def _channel_norm(vectors: int) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = g.image(g.number(1, 2), channels := g.pick(2, 4))
        g.maybe(epsilon=0.01)
        g.attrs["num_groups"] = g.pick(1, 2)
        return [g.data(shape), *(g.constant([channels], 0.5, 2) for _ in range(vectors))]

    return draw


def _layer_norm(g: Draw) -> Operands:
    shape = g.shape(1)
    g.maybe(axis=g.axis(len(shape)), epsilon=0.01)
    g.outputs, inner = g.number(1, 3), shape[g.attrs.get("axis", -1) :]
    return [g.data(shape), g.data(g.pick(inner, g.part_of(inner))), g.optional(g.data(inner))]


def _resize(g: Draw) -> Operands:
    shape, mode = g.image(g.pick(1, 2, 2, 2)), g.pick("nearest", "linear", "cubic")
    axes = g.pick(list(range(2, len(shape))), list(range(2, len(shape))), list(range(1, len(shape) - 1)))
    factors = [g.pick(0.5, 0.6, 0.75, 1, 1.5, 2, 2, 7 / 3, 3) if a in axes else 1 for a in range(len(shape))]
    mappings = (
        "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
    )
    g.maybe(mode=mode, coordinate_transformation_mode=g.pick(*mappings.split()), extrapolation_value=7.0)
    g.maybe(
        nearest_mode=g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"), cubic_coeff_a=-0.5
    )
    if g.attrs.get("mode", "nearest") != "nearest":
        g.maybe(antialias=g.pick(0, 0, 1), exclude_outside=int(mode == "cubic" and g.number(0, 1)))
    if g.opset < 11:
        g.attrs["scales"] = scales = [float(max(each, 1)) for each in factors]
        return [g.data(shape, 0, 100), *[_float32(scales)] * (g.opset >= 9)]
    named = g.attrs.setdefault("axes", axes) if g.opset >= 18 and g.number(0, 1) else range(len(shape))
    edges = [
        g.pick(*options) if a in axes else options[0]
        for options in ((0, 0.25, -0.125), (1, 0.875, 1.25))
        for a in named
    ]
    roi, nothing = _float32(edges), _float32([]) if g.opset < 13 else None
    if g.number(0, 1):
        return [g.data(shape, 0, 100), roi, _float32([factors[a] for a in named])]
    if "axes" in g.attrs:
        g.maybe(keep_aspect_ratio_policy=g.pick("stretch", "not_larger", "not_smaller"))
    sizes = [g.pick(1, *[g.number(2, 20)] * 5) if a in axes else shape[a] for a in named]
    return [g.data(shape, 0, 100), roi, nothing, np.array(sizes)]


def _grid_sample(g: Draw) -> Operands:
    shape = g.image(rank := g.pick(2, 2, 3))
    modes = ("linear", "nearest", "cubic") if g.opset >= 20 else ("bilinear", "nearest", "bicubic")
    g.maybe(
        mode=g.pick(*modes),
        padding_mode=g.pick("zeros", "border", "reflection"),
        align_corners=g.number(0, 1),
    )
    return [g.data(shape), g.data([shape[0], *g.numbers(rank, 1, 4), rank], -2.5, 2.5)]


def _affine_grid(g: Draw) -> Operands:
    shape = [2, 1, *g.numbers(rank := g.number(2, 3), 1, 4)]
    g.maybe(align_corners=g.number(0, 1))
    return [g.data([2, rank, rank + 1]), np.array(shape)]


def _regions(aligned: bool) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape, corners = g.image(2), g.random.uniform(-1, 7, (3, 2))
        boxes, images = (
            np.hstack([corners, corners + g.random.uniform(0, 6, (3, 2))]),
            g.random.integers(shape[0], size=3),
        )
        g.maybe(
            spatial_scale=g.pick(0.5, 1.5), sampling_ratio=g.number(0, 2), output_height=2, output_width=3
        )
        g.maybe(
            coordinate_transformation_mode=g.pick("half_pixel", "output_half_pixel"),
            mode=g.pick("avg", "avg", "max"),
        )
        g.attrs["pooled_shape"] = g.numbers(2, 1, 3)
        regions = (
            [boxes.astype(g.dtype), images] if aligned else [np.column_stack([images, boxes]).astype(g.dtype)]
        )
        return [g.data(shape), *regions]

    return draw


def _blocks(g: Draw) -> Operands:
    g.attrs["blocksize"] = size = g.number(1, 3)
    g.maybe(mode=g.pick("DCR", "CRD"))
    return [
        g.data([g.number(1, 2), size * size * g.number(1, 2), size * g.number(1, 2), size * g.number(1, 3)])
    ]


def _quantization(forward: bool) -> Callable[[Draw], Operands]:
    def draw(g: Draw) -> Operands:
        shape = g.shape(1)
        levels = g.pick("uint8", "int8", *("uint16", "int16") * (g.opset >= 21)) if forward else g.dtype
        g.attrs["axis"] = axis = g.axis(len(shape))
        along = g.pick([], [shape[axis]] if g.opset >= 13 else [])
        scale = (2.0 ** g.random.integers(-4, 2, along)).astype(g.dtype if forward else "float32")
        zero = np.asarray(g.random.integers(0, 1 if levels == "int32" else 50, along)).astype(levels)
        return [g.data(shape, -100, 100), np.asarray(scale), g.optional(zero)]

    return draw


def _scatter(g: Draw) -> Operands:
    shape = g.shape(1, 3)
    g.attrs["axis"] = axis = g.axis(len(shape))
    g.maybe(reduction=g.pick("none", "add", "mul", *("max", "min") * (g.opset >= 18)))
    part = [g.number(1, n) for n in shape]
    indices = np.argsort(g.random.random(shape), axis)[tuple(map(slice, part))]
    return [g.data(shape), indices - shape[axis] * g.random.integers(2, size=part), g.constant(part)]


def _scatter_nd(g: Draw) -> Operands:
    shape = g.shape(1, 3)
    depth = g.number(1, len(shape))
    g.maybe(reduction=g.pick("none", "add", "mul", *("max", "min") * (g.opset >= 18)))
    rows = g.random.permutation(math.prod(shape[:depth]))[:3]
    indices = np.stack(np.unravel_index(rows, shape[:depth]), -1) - g.number(0, 1) * np.array(shape[:depth])
    return [g.data(shape), indices, g.constant([len(rows), *shape[depth:]])]


def _gather(g: Draw) -> Operands:
    shape = g.shape(1)
    g.attrs["axis"] = axis = g.axis(len(shape))
    return [g.data(shape), np.asarray(g.random.integers(-shape[axis], shape[axis], g.shape(0, 2)))]


def _compress(g: Draw) -> Operands:
    shape = g.shape(1, 3)
    g.maybe(axis=g.axis(len(shape)))
    length = shape[g.attrs["axis"]] if "axis" in g.attrs else math.prod(shape)
    return [g.data(shape), g.random.random(g.pick(length, g.number(1, length))) < 0.6]


def _unique(g: Draw) -> Operands:
    shape = g.shape(1, 2)
    g.maybe(axis=g.axis(len(shape)), sorted=g.number(0, 1))
    g.outputs = g.number(1, 4)
    return [g.data(shape, 0, 2)]


def _top_k(g: Draw) -> Operands:
    shape = g.shape(1, 3)
    g.maybe(axis=g.axis(len(shape)), largest=g.number(0, 1))
    g.attrs["k"], g.outputs = g.number(1, shape[g.attrs.get("axis", -1)]), 2
    return [g.data(shape), *[np.array([g.attrs["k"]])] * (g.opset >= 10)]


def _transpose(g: Draw) -> Operands:
    shape = g.shape(1)
    g.maybe(perm=g.random.permutation(len(shape)).tolist())
    return [g.data(shape)]


def _concat(g: Draw) -> Operands:
    shape = g.shape(1)
    g.attrs["axis"] = axis = g.axis(len(shape))
    axis %= len(shape)
    return [g.data([*shape[:axis], g.number(0, 3), *shape[axis + 1 :]]) for _ in range(g.number(1, 3))]


def _squeeze(g: Draw) -> Operands:
    shape = g.shape(1)
    for axis in (axes := g.axes(len(shape))):
        shape[axis] = 1
    return [g.data(shape), *(g.listed("axes", axes, 13) if g.number(0, 3) else [])]


def _unsqueeze(g: Draw) -> Operands:
    axes = g.axes(rank := g.number(1, 4))
    return [g.data(g.shape(rank - len(axes), rank - len(axes))), *g.listed("axes", axes, 13)]


def _reshape(g: Draw) -> Operands:
    shape = g.shape(1)
    kept = g.number(0, len(shape) - 1)
    return [
        g.data(shape),
        np.array([*(g.pick(0, n) for n in shape[:kept]), *g.pick([-1], [1, -1], [-1, shape[-1]])]),
    ]


def _expand(g: Draw) -> Operands:
    shape = g.shape()
    return [g.data(g.part_of(shape)), np.array(g.part_of(shape), np.int64)]


def _slice(g: Draw) -> Operands:
    axes = g.axes(len(shape := g.shape(1, 3)))
    starts, ends = (
        [g.pick(g.number(-6, 6), g.number(-6, 6), 2**63 - 1, 1 - 2**63) for _ in axes] for _ in "se"
    )
    bounds = [
        x for name, v in (("starts", starts), ("ends", ends), ("axes", axes)) for x in g.listed(name, v, 10)
    ]
    return [g.data(shape), *bounds, *[np.array([g.pick(1, 1, 2, -1, -3) for _ in axes])] * (g.opset >= 10)]


def _pad(g: Draw) -> Operands:
    shape = g.numbers(g.number(1, 3), 3, 6)
    g.maybe(mode=g.pick("constant", "reflect", "edge", *["wrap"] * (g.opset >= 19)), value=1.5)
    pads = g.listed("pads", g.numbers(2 * len(shape), -(g.attrs.get("mode") == "constant"), 2), 11)
    return [g.data(shape), *pads, *[g.optional(g.constant([], 0, 3))] * len(pads)]


def _split(g: Draw) -> Operands:
    shape, parts = g.shape(1), g.numbers(g.number(1, 3), 1, 3)
    g.attrs["axis"], g.outputs = g.axis(len(shape)), len(parts)
    even = g.number(0, 1)
    shape[g.attrs["axis"]] = len(parts) * parts[0] if even else sum(parts)
    g.attrs |= {"num_outputs": len(parts)} if even else {}
    return [g.data(shape), *([] if even else g.listed("split", parts, 13))]


def _tile(g: Draw) -> Operands:
    return [g.data(shape := g.shape(1, 3)), np.array(g.numbers(len(shape), 1, 3))]


def _cumulative(g: Draw) -> Operands:
    g.maybe(exclusive=g.number(0, 1), reverse=g.number(0, 1))
    return [g.data(shape := g.shape(1, 3)), np.array(g.axis(len(shape)))]


def _trilu(g: Draw) -> Operands:
    g.maybe(upper=g.number(0, 1))
    return [g.data(g.shape(2)), g.optional(np.array(g.number(-3, 3)))]


def each_of(names: str, draw: Callable[[Draw], Operands]) -> dict[str, Callable[[Draw], Operands]]:
    return dict.fromkeys(names.split(), draw)


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
NODES = {
    **each_of(
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu", _unary
    ),
    **each_of(
        "HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Not Reciprocal Relu",
        _unary,
    ),
    **each_of(
        "Round Selu Shape Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Tan Tanh ThresholdedRelu",
        _unary,
    ),
    **each_of("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual", _broadcasting(2, 2)),
    **each_of("Less LessOrEqual Mul Or Sub Xor", _broadcasting(2, 2)),
    **each_of("BitShift Div Mod Pow", _broadcasting(2, 2, low=1)),
    **each_of("Max Mean Min Sum", _broadcasting(1, 3)),
    **each_of("ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax", _along_axis),
    **{f"Reduce{name}": _reduction(name) for name in _REDUCTIONS.split()},
    **each_of("AveragePool LpPool MaxPool", _pool),
    **each_of("GlobalAveragePool GlobalLpPool GlobalMaxPool LRN MeanVarianceNormalization", _of_images),
    **each_of("GroupNormalization InstanceNormalization", _channel_norm(2)),
    **each_of("LayerNormalization RMSNormalization", _layer_norm),
    **each_of("Resize Upsample", _resize),
    **each_of("DepthToSpace SpaceToDepth", _blocks),
    **each_of("Scatter ScatterElements", _scatter),
    "AffineGrid": _affine_grid,
    "BatchNormalization": _channel_norm(4),
    "Cast": _cast,
    "Clip": _clip,
    "Compress": _compress,
    "Concat": _concat,
    "Conv": _convolution(transposed=False),
    "ConvTranspose": _convolution(transposed=True),
    "CumSum": _cumulative,
    "DequantizeLinear": _quantization(forward=False),
    "Einsum": _einsum,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "MatMul": _matmul,
    "MatMulInteger": _matmul_integer,
    "MaxRoiPool": _regions(aligned=False),
    "MaxUnpool": _unpool,
    "PRelu": _prelu,
    "Pad": _pad,
    "QuantizeLinear": _quantization(forward=True),
    "Reshape": _reshape,
    "RoiAlign": _regions(aligned=True),
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unique": _unique,
    "Unsqueeze": _unsqueeze,
    "Where": _where,
}
"""Attributes, operands and results that an operator's schema lacks at the opset are dropped afterwards."""
