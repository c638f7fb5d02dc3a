"""The built-in workloads: twelve sub-graphs from the Apollo and MDH papers and from practice, and BERT."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from apollo_tvm.bench.arrays import EPSILON, Array, Functions, float64_functions, torch_functions

if TYPE_CHECKING:
    import onnx

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Sequence[Array]]
    """Takes the `Functions`, then the inputs, then the weights."""
    inputs: Arrays
    weights: Sequence[np.ndarray] = field(default_factory=tuple)
    flops: int = 0
    """Of its matmuls, if they and not memory bound its time."""
    is_attention: bool = False
    """Whether PyTorch's flash attention computes it."""
    open_sizes: Sequence[int] = ()
    """The inputs' axes of these lengths are open in the ONNX model."""

    def bound(self, functions: Functions) -> Callable[..., Sequence[Array]]:
        weights = [functions.constant(weight) for weight in self.weights]
        return lambda *inputs: self.function(functions, *inputs, *weights)

    def to_onnx(self) -> onnx.ModelProto:
        from apollo_tvm.bench.tracing import trace  # a bundle has the workloads, and no onnx

        return trace(
            lambda graph, *inputs: self.bound(graph.functions())(*inputs), self.inputs, self.open_sizes
        )

    def reference(self) -> Sequence[np.ndarray]:
        wide = (array.astype(float) if array.dtype.kind == "f" else array for array in self.inputs.values())
        return self.bound(float64_functions())(*wide)


@dataclass(frozen=True)
class BuiltIn:
    """A workload that another process can make again."""

    make: Callable[[], Workload]

    def module(self) -> Callable[..., Sequence[Array]]:
        return self.make().bound(torch_functions())

    def reference(self, inputs: Arrays) -> Sequence[np.ndarray]:
        return replace(self.make(), inputs=inputs).reference()


def _normal(**shapes: Sequence[int]) -> Arrays:
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _weights(*shapes: Sequence[int], scale: float = 1) -> list[np.ndarray]:
    generator = np.random.default_rng(1)
    return [generator.standard_normal(shape, np.float32) * np.float32(scale) for shape in shapes]


def residual_layer_norm(rows: int = 4096, columns: int = 768) -> Workload:
    inputs = _normal(x=(rows, columns), r=(rows, columns))
    return Workload(
        lambda f, x, r, c, g, b: [f.layer_norm(x + c + r, g, b)], inputs, _weights(*[[columns]] * 3)
    )


def masked_softmax(batch: int = 8, heads: int = 12, length: int = 128) -> Workload:
    inputs = _normal(x=(batch, heads, length, length), m=(batch, 1, 1, length))
    return Workload(lambda f, x, m: [f.softmax(x * 0.125 + m)], inputs)


def log_softmax(rows: int = 128, columns: int = 30522) -> Workload:
    return Workload(lambda f, x: [f.log_softmax(x)], _normal(x=(rows, columns)))


def bias_gelu(rows: int = 1024, columns: int = 3072) -> Workload:
    return Workload(lambda f, x, b: [f.gelu(x + b)], _normal(x=(rows, columns)), _weights([columns]))


def bias_add_grad(rows: int = 4096, columns: int = 768) -> Workload:
    return Workload(lambda f, x: [f.sum(x, [0], False)], _normal(x=(rows, columns)))


def layer_norm_backward(rows: int = 4096, columns: int = 768) -> Workload:
    def backward(f: Functions, dy: Array, x: Array, gamma: Array) -> list[Array]:
        centred = x - f.mean(x, [1], True)
        inverse = 1.0 / f.sqrt(f.mean(centred * centred, [1], True) + EPSILON)
        normal, scaled = centred * inverse, dy * gamma
        dx = (scaled - f.mean(scaled, [1], True) - normal * f.mean(scaled * normal, [1], True)) * inverse
        return [dx, f.sum(dy * normal, [0], False), f.sum(dy, [0], False)]

    return Workload(backward, _normal(dy=(rows, columns), x=(rows, columns), gamma=[columns]))


def interleaved_reduce(shape: Sequence[int] = (32, 64, 32, 64)) -> Workload:
    return Workload(
        lambda f, x, bias: [f.sum(x + bias, [1, 3], False)], _normal(x=shape), _weights(shape[-1:])
    )


def bias_pool(shape: Sequence[int] = (8, 64, 112, 112)) -> Workload:
    return Workload(lambda f, x, b: [f.max_pool_2x2(x + b)], _normal(x=shape), _weights([shape[1], 1, 1]))


def adam(sizes: Sequence[int] = (768, 3072, 16384, 65536) * 8) -> Workload:
    def update(f: Functions, *tensors: Array) -> list[Array]:
        results = []
        for at in range(0, len(tensors), 4):
            p, g, m, v = tensors[at : at + 4]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * (g * g)
            results += [p - 0.001 * m / (f.sqrt(v) + 1e-8), m, v]
        return results

    inputs = _normal(**{f"{role}{n}": [size] for n, size in enumerate(sizes) for role in "pgmv"})
    return Workload(update, {name: np.abs(x) if name[0] == "v" else x for name, x in inputs.items()})


def mdh_mask(batch: int = 16, length: int = 384) -> Workload:
    inputs = _normal(a=(batch, length, 1), b=(batch, 1, length))
    return Workload(lambda f, a, b: [(1.0 - (a * b).reshape((batch, 1, length, length))) * -10000.0], inputs)


def batch_matmul(batch: Sequence[int] = (8, 12), length: int = 128, depth: int = 64) -> Workload:
    inputs = _normal(a=(*batch, length, depth), b=(*batch, depth, length))
    return Workload(lambda f, a, b: [a @ b], inputs, flops=2 * inputs["a"].size * length)


def matmul(rows: int = 512, depth: int = 1024, columns: int = 1024) -> Workload:
    inputs = _normal(a=(rows, depth), b=(depth, columns))
    return Workload(lambda f, a, b: [a @ b], inputs, flops=2 * rows * depth * columns)


def attention(heads: int = 12, length: int = 512, depth: int = 64) -> Workload:
    inputs = _normal(**dict.fromkeys("qkv", (1, heads, length, depth)))
    return Workload(
        lambda f, q, k, v: [f.softmax(q @ f.transpose(k, (0, 1, 3, 2)) * 0.125) @ v],
        inputs,
        flops=4 * inputs["q"].size * length,
    )


def half_matmul(rows: int = 4096, depth: int = 4096, columns: int = 4096) -> Workload:
    return _in_halves(matmul(rows, depth, columns))


def byte_matmul(rows: int = 4096, depth: int = 4096, columns: int = 4096) -> Workload:
    generator, shapes = np.random.default_rng(0), {"a": (rows, depth), "b": (columns, depth)}
    inputs = {name: generator.integers(-128, 128, shape, np.int8) for name, shape in shapes.items()}
    return Workload(lambda f, a, b: [f.byte_matmul(a, f.transpose(b, (1, 0)))], inputs)


def half_attention(heads: int = 16, length: int = 4096, depth: int = 64) -> Workload:
    return replace(
        _in_halves(attention(heads, length, depth)),
        function=lambda f, q, k, v, scale: [f.softmax(q @ f.transpose(k, (0, 1, 3, 2)) * scale) @ v],
        weights=[np.array(depth**-0.5, np.float16)],
        is_attention=True,
    )


def _in_halves(workload: Workload) -> Workload:
    return replace(workload, inputs={name: x.astype(np.float16) for name, x in workload.inputs.items()})


def bert(layers: int = 4, length: int = 128, width: int = 256, heads: int = 4, words: int = 4096) -> Workload:
    """An encoder with random weights; by default of BERT-mini's shape, with a small vocabulary."""

    def encode(f: Functions, ids: Array, mask: Array, *parameters: Array) -> list[Array]:
        weights = iter(parameters)

        def dense(x: Array) -> Array:
            return x @ next(weights) + next(weights)

        def norm(x: Array) -> Array:
            return f.layer_norm(x, next(weights), next(weights))

        def by_head(x: Array, order: Sequence[int]) -> Array:
            return f.transpose(x.reshape((1, length, heads, width // heads)), order)

        x = norm(next(weights)[ids] + next(weights))
        penalty = (1.0 - mask.reshape((1, 1, 1, length))) * -10000.0
        for _ in range(layers):
            q, k, v = (by_head(dense(x), order) for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)))
            mixed = f.softmax(q @ k * (width // heads) ** -0.5 + penalty) @ v
            x = norm(dense(f.transpose(mixed, (0, 2, 1, 3)).reshape((1, length, width))) + x)
            x = norm(dense(f.gelu(dense(x))) + x)
        return [x]

    def linear(inputs: int, outputs: int) -> list[list[int]]:
        return [[inputs, outputs], [outputs]]

    affine = [[width], [width]]
    layer = [
        *linear(width, width) * 4,
        *affine,
        *linear(width, 4 * width),
        *linear(4 * width, width),
        *affine,
    ]
    shapes = [[words, width], [length, width], *affine, *layer * layers]
    weights = [w * 20 if w.ndim == 1 else w for w in _weights(*shapes, scale=0.04)]
    ids = np.random.default_rng(0).integers(words, size=(1, length))
    mask = (np.arange(length) < length * 7 // 8).astype(np.float32)[None]
    return Workload(
        encode,
        {"input_ids": ids, "attention_mask": mask},
        weights,
        layers * length * width * (24 * width + 4 * length),
    )


_SUBGRAPHS: list[Callable[..., Workload]] = [
    residual_layer_norm, masked_softmax, log_softmax, bias_gelu, bias_add_grad, layer_norm_backward,
    interleaved_reduce, bias_pool, adam, mdh_mask, batch_matmul, attention,
]  # fmt: skip
SUBGRAPHS = {make.__name__: make for make in _SUBGRAPHS}
WORKLOADS: dict[str, Callable[..., Workload]] = SUBGRAPHS | {"matmul": matmul, "bert": bert}
