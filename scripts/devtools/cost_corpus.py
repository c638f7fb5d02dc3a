"""Seeded graphs to measure for the cost model. Their tensors range from the first cache to memory."""

from __future__ import annotations

import math
from random import Random

import onnx

from devtools.sweep import Row


def corpus_graph(seed: int) -> onnx.ModelProto:
    body, tensors = _FAMILIES[seed % len(_FAMILIES)](Random(seed))
    return Row("", body, tensors).made()[0]


def _length(random: Random, low: int, high: int, multiple: int = 16) -> int:
    """Mostly round, as in models, and sometimes odd."""
    length = round(math.exp(random.uniform(math.log(low), math.log(high))))
    return max(round(length / multiple), 1) * multiple if random.random() < 0.8 else length


def _activation(random: Random) -> str:
    return random.choice(["Relu", "Relu", "Gelu", "Tanh"])


def _feed_forward(r: Random) -> tuple[str, str]:
    width = _length(r, 128, 1024, 64)
    rows, hidden = _length(r, 8, 160_000 // width), width * r.choice([2, 4])
    return (
        f"a = Gemm(x, U, B) b = {_activation(r)}(a) c = MatMul(b, V) d = Add(c, x) "
        "y = LayerNormalization(d, G)",
        f"x:{rows}x{width} U:{width}x{hidden} B:{hidden} V:{hidden}x{width} G:{width}",
    )


def _projections(r: Random) -> tuple[str, str]:
    width = _length(r, 128, 1024, 64)
    rows, out = _length(r, 4, 256_000 // width), _length(r, 64, 2048)
    return (
        "n = LayerNormalization(x, G) y = MatMul(n, U) y2 = MatMul(n, V)",
        f"x:{rows}x{width} G:{width} U:{width}x{out} V:{width}x{out}",
    )


def _attention(r: Random) -> tuple[str, str]:
    length, depth = _length(r, 32, 1024), r.choice([32, 64, 64, 128])
    heads = _length(r, 2, max(min(2_000_000 // length**2, 64), 2), 2)
    return (
        "t = Transpose <perm = [0, 2, 1]> (k) s = MatMul(q, t) a = Add(s, m) p = Softmax(a) y = MatMul(p, v)",
        " ".join(f"{name}:{heads}x{length}x{depth}" for name in "qkv") + f" m:{length}",
    )


def _product(r: Random) -> tuple[str, str]:
    m, k = _length(r, 16, 4096), _length(r, 16, 4096)
    n, left, right = (
        _length(r, 16, max(min(400_000_000 // (m * k), 4_000_000 // m, 4096), 17)),
        r.random() < 0.3,
        r.random() < 0.4,
    )
    return (
        f"a = Gemm <transA = {int(left)}, transB = {int(right)}> (x, w) y = {_activation(r)}(a)",
        f"x:{k if left else m}x{m if left else k} w:{n if right else k}x{k if right else n}",
    )


def _image(r: Random) -> tuple[int, int]:
    side = _length(r, 7, 112, 7)
    return side, _length(r, max(1000 // side, 16), 4000 // side)


def _bottleneck(r: Random) -> tuple[str, str]:
    (side, narrow), stride = _image(r), r.choice([1, 1, 2])
    wide = narrow * r.choice([2, 4])
    return (
        f"a = Conv(x, U) b = Relu(a) c = Conv <pads = [1,1,1,1], strides = [{stride},{stride}]> (b, V) "
        "d = Relu(c) e = Conv(d, W) f = Relu(e) y = Conv(f, P)",
        f"x:1x{wide}x{side}x{side} U:{narrow}x{wide}x1x1 V:{narrow}x{narrow}x3x3 W:{wide}x{narrow}x1x1 "
        f"P:{narrow}x{wide}x1x1",
    )


def _separable(r: Random) -> tuple[str, str]:
    (side, narrow), taps = _image(r), r.choice([3, 3, 5])
    wide, pads = narrow * r.choice([2, 4, 6]), [taps // 2] * 4
    return (
        f"a = Conv(x, U) b = Relu(a) c = Conv <pads = {pads}, group = {wide}> (b, D) d = Relu(c) "
        "e = Conv(d, P) y = Add(e, x)",
        f"x:1x{narrow}x{side}x{side} U:{wide}x{narrow}x1x1 D:{wide}x1x{taps}x{taps} P:{narrow}x{wide}x1x1",
    )


def _table(r: Random) -> tuple[int, int]:
    columns = _length(r, 32, 32768)
    return max(_length(r, 60_000, 8_000_000) // columns, 4), columns


def _rows(r: Random) -> tuple[str, str]:
    rows, columns = _table(r)
    last = r.choice(["Softmax(a)", "LogSoftmax(a)", "LayerNormalization(a, G)"])
    return f"a = Add(x, z) y = {last}", f"x:{rows}x{columns} z:{r.choice([1, rows])}x{columns} G:{columns}"


def _gradients(r: Random) -> tuple[str, str]:
    rows, columns = _table(r)
    return (
        "down = Constant <value_ints = [0]> () across = Constant <value_ints = [1]> () a = Mul(x, z) "
        "m = ReduceMean(a, across) b = Mul(z, m) y = Sub(x, b) "
        "y2 = ReduceSum(a, down) y3 = ReduceSum(x, down)",
        f"x:{rows}x{columns} z:{rows}x{columns}",
    )


def _sweep(r: Random) -> tuple[str, str]:
    rows, columns = _table(r)
    function = r.choice(["Gelu", "Tanh", "Sigmoid", "Exp", "Relu", "Softplus"])
    last = r.choice(["Mul(b, z)", "Identity(b)", "Transpose(b)"])
    return f"a = Add(x, B) b = {function}(a) y = {last}", f"x:{rows}x{columns} B:{columns} z:{rows}x{columns}"


def _perceptron(r: Random) -> tuple[str, str]:
    a, b, c = (_length(r, 16, 1024) for _ in range(3))
    rows = _length(r, 1, min(300_000_000 // (a * b + b * c), 8192), 1)
    return (
        f"a = Gemm(x, U, B) b = {_activation(r)}(a) y = MatMul(b, V)",
        f"x:{rows}x{a} U:{a}x{b} B:{b} V:{b}x{c}",
    )


_FAMILIES = [
    _feed_forward, _attention, _bottleneck, _rows, _product, _projections, _gradients, _separable,
    _sweep, _perceptron,
]  # fmt: skip
