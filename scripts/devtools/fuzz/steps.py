"""The ways to grow a random graph. Each takes a value and adds a node or a few, or raises `Unfit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from devtools.fuzz.bounded import is_float
from devtools.fuzz.draft import Draft, Value, elements, require
from devtools.fuzz.graphs import Dim

Step = Callable[[Draft, Value], Value]
SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 67)
LONG_SIZES = (64, 96, 127, 128, 130, 200, 256, 259, 384, 515)
CHANNELS = (1, 3, 4, 8, 16, 17, 32, 32, 33, 40, 48, 64, 70)
FLOATS = (np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64)
TYPES = (*FLOATS, np.int32, np.int64, np.int8, np.uint8, np.int16, np.bool_)
END = 2**63 - 1


def _size(g: Draft) -> int:
    return g.pick(LONG_SIZES if g.wide and g.chance(0.25) else SIZES)


def _axis(g: Draft, x: Value) -> int:
    return g.pick(range(x.rank))


def _constant(g: Draft, like: Value, number: float) -> Value:
    return g.constant(np.array(number).astype(like.dtype))


def _adds(x: Value) -> bool:
    """Whether ONNX has sums of this type."""
    return is_float(x.dtype) or x.dtype.itemsize >= 4


def _partner(g: Draft, x: Value, dtype: Any = None) -> Value:
    """An earlier value or a new one, which broadcasts with `x`."""
    dtype = x.dtype if dtype is None else dtype

    def fits(y: Value) -> bool:
        pairs = list(zip([*x.shape[::-1], *[1] * y.rank], [*y.shape[::-1], *[1] * x.rank], strict=True))
        joined = [b if a == 1 else a for a, b in pairs]
        return all(a == b or 1 in (a, b) for a, b in pairs) and elements(joined) <= g.largest

    earlier = [y for y in g.values if y.dtype == dtype and fits(y)]
    if earlier and g.chance(0.6):
        return g.pick(earlier)
    return g.fresh([g.pick([n, n, 1]) for n in x.shape[g.pick(range(x.rank + 1)) :]], dtype)


def unary(g: Draft, x: Value) -> Value:
    if not is_float(x.dtype):
        return g.apply(g.pick({"b": ["Not"], "u": ["Abs"], "i": ["Neg", "Abs", "Relu"]}[x.dtype.kind]), x)
    ops = ["Tanh", "Sigmoid", "Relu", "Neg", "Abs", "Erf"]
    op = g.pick(ops + g.wide * ["Relu", "Exp", "Log", "Sqrt", "Floor", "Ceil", "Round", "IsNaN"])
    return g.apply(op, g.apply("Abs", x) if op in ("Log", "Sqrt") and not g.non_finite else x)


def binary(g: Draft, x: Value) -> Value:
    ops = ["Add", "Sub", "Mul", "Max", "Min"] + g.wide * ["Add", "Mul", "Div" if is_float(x.dtype) else "Mod"]
    op = g.pick(["And", "Or", "Xor"] if x.dtype.kind == "b" else ops + ["Div"] * (x.dtype.kind in "iu"))
    first, second = [x, _partner(g, x)][:: g.pick([1, -1])]
    if op in ("Div", "Mod") and not is_float(x.dtype):  # ONNX leaves a division by zero undefined
        second = g.apply("Where", g.apply("Cast", second, to=TensorProto.BOOL), second, _constant(g, x, 3))
    return g.apply(op, first, second)


def compare(g: Draft, x: Value) -> Value:
    require(x.dtype.kind != "b")
    mask = g.apply(g.pick(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]), x, _partner(g, x))
    return mask if g.chance(0.4) else g.apply("Where", mask, x, _partner(g, mask, x.dtype))


def where(g: Draft, x: Value) -> Value:
    other = _partner(g, x)
    return g.apply("Where", g.fresh(x.shape[-1:], bool), x, other)


def cast(g: Draft, x: Value) -> Value:
    return g.apply("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(g.pick(TYPES))))


def reduce(g: Draft, x: Value) -> Value:
    require(x.rank and x.dtype.kind != "b" and x.dtype != np.int16)
    op = g.pick(["ReduceMax", "ReduceMin"] + ["ReduceSum"] * _adds(x) + ["ReduceMean"] * is_float(x.dtype))
    axes = sorted(g.random.choice(x.rank, g.pick(range(x.rank)) + 1, replace=False).tolist())
    return g.apply(op, x, axes, keepdims=g.pick([1, 1, 0]))


def sibling_reductions(g: Draft, x: Value) -> Value:
    first, second = reduce(g, x), reduce(g, binary(g, x) if g.chance(0.5) else x)
    g.values.append(first)
    return g.apply("Add", first, second) if first.shape == second.shape and g.chance(0.5) else second


def position(g: Draft, x: Value) -> Value:
    require(x.dtype.kind != "b")
    flags = {"keepdims": g.pick([0, 1]), "select_last_index": g.pick([0, 0, 1])}
    return g.apply(g.pick(["ArgMax", "ArgMin"]), x, axis=_axis(g, x), **flags)


def running_sum(g: Draft, x: Value) -> Value:
    axis = _axis(g, x)
    require(_adds(x) and x.length(axis) <= 67)
    return g.apply("CumSum", x, g.constant(np.array(axis)))


def softmax(g: Draft, x: Value) -> Value:
    require(is_float(x.dtype))
    return g.apply(g.pick(["Softmax", "LogSoftmax"]), x, axis=_axis(g, x))


def normalize(g: Draft, x: Value) -> Value:
    axis = _axis(g, x)
    require(is_float(x.dtype) and x.dtype != np.float64)  # ONNX takes a double's mean in float32
    return g.apply("LayerNormalization", x, g.fresh(x.shape[axis:], x.dtype), axis=axis, epsilon=0.5)


def batch_norm(g: Draft, x: Value) -> Value:
    require(is_float(x.dtype) and x.rank > 2)
    statistics = [
        g.constant(g.random.uniform(low, 2, x.length(1)).astype(x.dtype)) for low in (-2, -2, -2, 0)
    ]
    return g.apply("BatchNormalization", x, *statistics, epsilon=0.5)


def transpose(g: Draft, x: Value) -> Value:
    require(x.rank > 1)
    return g.apply("Transpose", x, perm=g.random.permutation(x.rank).tolist())


def reshape(g: Draft, x: Value) -> Value:
    kept = g.pick(range(x.rank + 1)) if g.wide else 0
    shape, rest = [], elements([dim for dim in x.shape[kept:] if isinstance(dim, int)])
    require(elements(x.shape))
    for _ in range(g.pick(range(max(1, 4 - kept)))):
        shape.append(g.pick([n for n in range(1, min(rest, 100) + 1) if rest % n == 0]))
        rest //= shape[-1]
    fixed = all(isinstance(dim, int) for dim in x.shape[kept:])
    return g.apply("Reshape", x, [0] * kept + g.random.permutation([*shape, rest if fixed else -1]).tolist())


def slice_(g: Draft, x: Value) -> Value:
    axis, step = _axis(g, x), g.pick([1, 1, 2, 3, 5, -1, -2])
    length = x.shape[axis]
    if not isinstance(length, int):
        start, end = (g.pick([0, 1]), END) if step > 0 else (g.pick([-1, -1, 2]), g.pick([-END, 0]))
    else:
        start = g.pick(range(length))
        end = g.pick(range(start + 1 - g.wide, length + 2)) if step > 0 else -END
    return g.apply("Slice", x, [start], [end], [axis], [step])


def split(g: Draft, x: Value) -> Value:
    axis = _axis(g, x)
    length = x.length(axis)
    cuts = (
        [length // 2] if g.chance(0.5) else sorted(g.pick(range(length + 1)) for _ in range(g.pick([1, 2])))
    )
    *others, last = g.apply_many("Split", len(cuts) + 1, x, np.diff([0, *cuts, length]).tolist(), axis=axis)
    g.values.extend(others)
    return last


def concat(g: Draft, x: Value) -> Value:
    axis = _axis(g, x)
    other = g.fresh(
        [g.pick(SIZES[:8] + (0,) * g.wide) if n == axis else d for n, d in enumerate(x.shape)], x.dtype
    )
    alike = [y for y in g.values if (y.shape, y.dtype) == (x.shape, x.dtype)]
    parts = [x, *(g.pick([other, *alike]) for _ in range(g.pick([1, 2])))]
    return g.apply("Concat", *parts[:: g.pick([1, -1])], axis=axis)


def pad(g: Draft, x: Value) -> Value:
    require(x.rank)
    widths = g.random.choice([0, 0, 1, 3], 2 * x.rank).tolist()
    mode = g.pick(["constant", "constant"] + g.wide * ["edge", "reflect", "wrap"])
    return g.apply("Pad", x, widths, _constant(g, x, 1.5), mode=mode)


def expand(g: Draft, x: Value) -> Value:
    if x.rank < 4 and g.chance(0.5):
        x = g.apply("Unsqueeze", x, [g.pick(range(x.rank + 1))])
    require(1 in x.shape and elements(x.shape) * 17 ** x.shape.count(1) < 20 * g.largest)
    return g.apply("Expand", x, [g.pick(SIZES[:11]) if dim == 1 else 1 for dim in x.shape])


def tile(g: Draft, x: Value) -> Value:
    require(x.rank and elements(x.shape) * 2 <= g.largest)
    return g.apply("Tile", x, [g.pick([1, 1, 2, 3]) for _ in x.shape])


def gather(g: Draft, x: Value) -> Value:
    axis = _axis(g, x)
    shape: list[Dim] = g.pick([[], [5], [19], [2, 3], *([dim] for dim in g.open_dims)])
    require(x.rank + len(shape) <= 6 and elements(x.shape[:axis] + shape + x.shape[axis + 1 :]) <= g.largest)
    return g.apply("Gather", x, g.indices(shape, [x.shape[axis]]), axis=axis)


def scatter_add(g: Draft, x: Value) -> Value:
    require(x.rank and _adds(x))
    depth, rows = g.pick([1, 1, 2]), g.pick(range(1, min(x.rank, 2) + 1))
    if g.chance(0.5):
        data, updates = x, g.fresh([_size(g), *x.shape[depth:]], x.dtype)
        rows = 1
    else:
        data, updates = g.fresh([*(_size(g) for _ in range(depth)), *x.shape[rows:]], x.dtype), x
    require(depth <= data.rank)
    indices = g.indices([*updates.shape[:rows], depth], data.shape[:depth])
    return g.apply("ScatterND", data, indices, updates, reduction="add")


def _factor(g: Draft, x: Value, shape: list[Dim], depth: Dim) -> Value:
    scale = max(1, elements([depth])) ** -0.5
    if not (g.wide and len(shape) > 1 and g.chance(0.3)):
        return g.fresh(shape, x.dtype, scale=scale)
    return _swapped(g, g.fresh([*shape[:-2], shape[-1], shape[-2]], x.dtype, scale=scale))


def _swapped(g: Draft, x: Value) -> Value:
    return g.apply("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def matmul(g: Draft, x: Value) -> Value:
    require(x.rank > 1 and _adds(x))
    *batch, rows, depth = x.shape
    batch, width = g.pick([[], batch, [g.pick([n, 1]) for n in batch]]), g.pick([_size(g), *g.open_dims])
    require(elements([*x.shape[:-2], max(elements([rows]), elements([depth])), width]) <= 8 * g.largest)
    if g.chance(0.25):
        return g.apply("MatMul", _factor(g, x, [*batch, width, rows], rows), x)
    alike = [y for y in g.values if y.rank > 1 and y.dtype == x.dtype and y.shape[:-2] in (batch, [])]
    alike = [
        y for y in alike if depth in y.shape[-2:] and elements(x.shape[:-1]) * elements(y.shape[-2:]) < 1e8
    ]
    if alike and g.chance(0.4):
        y = g.pick(alike)
        require(elements(x.shape[:-1]) * elements(y.shape[-2:]) <= g.largest * elements([depth]))
        return g.apply("MatMul", x, y if y.shape[-2] == depth else _swapped(g, y))
    return g.apply("MatMul", x, _factor(g, x, [depth] if g.chance(0.1) else [*batch, depth, width], depth))


def gemm(g: Draft, x: Value) -> Value:
    require(x.rank == 2 and is_float(x.dtype))
    first, second, width = g.pick([0, 1]), g.pick([0, 1]), _size(g)
    depth = x.shape[1 - first]
    require(elements([x.shape[first], width]) <= g.largest)
    w = _factor(g, x, [width, depth] if second else [depth, width], depth)
    scales = {"alpha": g.pick([1.0, -0.5]), "beta": g.pick([1.0, 2.0])}
    return g.apply("Gemm", x, w, g.fresh([width], x.dtype), transA=first, transB=second, **scales)


def _window(g: Draft, size: list[int]) -> dict[str, Any]:
    stride, dilation = g.pick([1, 1, 2]), g.pick([1, 1, 1, 1 + g.wide])
    pads = [g.pick([0, n // 2]) for n in size] * 2
    if g.wide and g.chance(0.2):
        strides = [g.pick([1, 2, 3]) for _ in size]
        return {
            "strides": strides,
            "pads": [g.pick(range(n)) for n in size * 2],
            "dilations": [1] * len(size),
        }
    return {"strides": [stride] * len(size), "pads": pads, "dilations": [dilation] * len(size)}


def pool(g: Draft, x: Value) -> Value:
    require(is_float(x.dtype) and x.rank in ((3, 4, 5) if g.wide else (4,)) and elements(x.shape))
    size = [g.pick([2, 3])] * (x.rank - 2)
    require(min(np.min(dim) for dim in x.shape[2:]) >= size[0])
    if g.chance(0.5):
        return g.apply("MaxPool", x, kernel_shape=size, **_window(g, size))
    return g.apply("AveragePool", x, kernel_shape=size, count_include_pad=g.pick([0, 1]), **_window(g, size))


def convolution(g: Draft, x: Value) -> Value:
    require(
        is_float(x.dtype) and x.rank in (3, 4, 5) and 0 < x.length(1) <= 130 and elements(x.shape) < 100_000
    )
    channels, rank = x.length(1), x.rank - 2
    groups = g.pick([1, 1, 1, channels, g.pick([n for n in range(1, channels + 1) if channels % n == 0])])
    size = g.pick([[1] * rank, [3] * rank, [3] * rank, [g.pick([1, 2, 3, 5]) for _ in range(rank)]])
    outputs = g.pick(CHANNELS) if groups == 1 else groups * g.pick([1, 1, 2, 5])
    require(elements([x.shape[0], outputs, *x.shape[2:]]) <= g.largest)
    shape = [outputs, channels // groups, *size]
    w = g.fresh(shape, x.dtype, constant=g.chance(0.75), scale=elements(shape[1:]) ** -0.5)
    bias = [g.fresh([outputs], x.dtype, constant=g.chance(0.8))] if g.chance(0.6) else []
    return g.apply("Conv", x, w, *bias, group=groups, **_window(g, size))


BASIC: tuple[Step, ...] = (
    *(unary, binary, binary, binary, where, reduce, reduce, softmax, normalize, matmul, matmul, pool),
    *(transpose, reshape, slice_, concat, pad, gather),
)
WIDE = (
    *BASIC,
    *(unary, compare, cast, sibling_reductions, position, running_sum, batch_norm, gemm, convolution),
    *(transpose, split, expand, tile, scatter_add),
)
