"""Seeded random ONNX graphs, each with its results in NumPy float64."""

import math

import numpy as np
from onnx import helper

from apollo_tvm.bench.tracing import Value, trace

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33, 48, 67)
LARGEST = 60_000
UNARY = {
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "Relu": lambda x: np.maximum(x, 0),
    "Neg": np.negative,
    "Abs": np.abs,
    "Erf": np.vectorize(math.erf, otypes=[float]),
}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
REDUCE = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min}


class RandomGraph:
    def __init__(self, seed, steps=10):
        self.random = np.random.default_rng(seed)
        self.inputs, self.values = {}, []
        self.model = trace(lambda graph: self._build(graph, steps), {})
        self.model.graph.input.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        )

    def _build(self, graph, steps):
        self.graph = graph
        shape = [self.pick(SIZES) for _ in range(self.random.integers(1, 5))]
        while math.prod(shape) > LARGEST // 3:
            shape.pop()
        self.values.append(self.fresh(shape, constant=False))
        makers = [self.unary, self.binary, self.binary, self.binary, self.reduce, self.reduce, self.transpose]
        makers += [self.reshape, self.slice, self.concat, self.pad, self.gather, self.matmul, self.matmul]
        makers += [self.softmax, self.pool, self.where, self.normalize]
        while len(self.values) <= steps:
            source = self.values[-1] if self.random.random() < 0.7 else self.pick(self.values)
            made = self.pick(makers)(*source)
            if made and 0 < made[1].size <= LARGEST and np.abs(made[1]).max() < 50:
                self.values.append(made)
        results = [v for v in self.values[1:-1] if self.random.random() < 0.25] + self.values[-1:]
        self.expected = [array for _, array in results]
        return [value for value, _ in results]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def axes(self, x):
        return sorted(self.random.choice(x.ndim, self.random.integers(1, x.ndim + 1), replace=False).tolist())

    def leaf(self, array, constant=None):
        if self.random.random() < 0.5 if constant is None else constant:
            return self.graph.constant(array)
        self.inputs[f"x{len(self.inputs)}"] = array
        return Value(self.graph, f"x{len(self.inputs) - 1}")

    def fresh(self, shape, constant=None, scale=1.0):
        array = np.asarray(self.random.normal(0, scale, shape), np.float32)
        return self.leaf(array, constant), array.astype(float)

    def partner(self, x):
        def fits(y):
            pairs = list(zip(x.shape[::-1], y.shape[::-1], strict=False))
            return all(a == b or 1 in (a, b) for a, b in pairs) and np.broadcast(x, y).size <= LARGEST

        if self.random.random() < 0.6:
            return self.pick([pair for pair in self.values if fits(pair[1])])
        return self.fresh([self.pick([n, n, 1]) for n in x.shape[self.random.integers(x.ndim + 1) :]])

    def unary(self, v, x):
        op = self.pick(list(UNARY))
        return self.graph.apply(op, v), np.asarray(UNARY[op](x))

    def binary(self, v, x):
        op, (w, y) = self.pick(list(BINARY)), self.partner(x)
        return self.graph.apply(op, v, w), np.asarray(BINARY[op](x, y))

    def where(self, v, x):
        (w, y), mask = self.partner(x), np.asarray(self.random.random(x.shape[-1:]) < 0.5)
        return self.graph.apply("Where", self.leaf(mask), v, w), np.where(mask, x, y)

    def reduce(self, v, x):
        if x.ndim:
            op, axes, keep = self.pick(list(REDUCE)), self.axes(x), self.pick([True, True, False])
            return self.graph.apply(op, v, axes, keepdims=keep), np.asarray(
                REDUCE[op](x, tuple(axes), keepdims=keep)
            )
        return None

    def transpose(self, v, x):
        order = self.random.permutation(x.ndim).tolist()
        return x.ndim > 1 and (self.graph.apply("Transpose", v, perm=order), x.transpose(order))

    def reshape(self, v, x):
        shape, rest = [], x.size
        for _ in range(self.random.integers(0, 4)):
            shape.append(self.pick([n for n in range(1, min(rest, 100) + 1) if rest % n == 0]))
            rest //= shape[-1]
        shape = self.random.permutation([*shape, rest]).tolist()
        return v.reshape(shape), x.reshape(shape)

    def slice(self, v, x):
        if x.ndim:
            axis, step = self.pick(range(x.ndim)), self.pick([1, 1, 2, 3, 5, -1, -2])
            start = self.pick(range(x.shape[axis]))
            end = self.pick(range(start + 1, x.shape[axis] + 2)) if step > 0 else -1000
            taken = np.arange(x.shape[axis])[start:end:step]
            return self.graph.apply("Slice", v, [start], [end], [axis], [step]), x.take(taken, axis)
        return None

    def concat(self, v, x):
        if x.ndim:
            axis = self.pick(range(x.ndim))
            other = self.fresh(
                [self.pick(SIZES[:8]) if n == axis else size for n, size in enumerate(x.shape)]
            )
            alike = [pair for pair in self.values if pair[1].shape == x.shape]
            parts = [(v, x), *(self.pick([other, *alike]) for _ in range(self.pick([1, 2])))]
            return self.graph.apply("Concat", *(p[0] for p in parts), axis=axis), np.concatenate(
                [p[1] for p in parts], axis
            )
        return None

    def pad(self, v, x):
        if x.ndim:
            widths = self.random.choice([0, 0, 1, 3], (x.ndim, 2))
            return self.graph.apply("Pad", v, widths.T.ravel().tolist(), 0.5), np.pad(
                x, widths, constant_values=0.5
            )
        return None

    def gather(self, v, x):
        if x.ndim:
            axis = self.pick(range(x.ndim))
            indices = self.random.integers(
                -x.shape[axis], x.shape[axis], self.pick([(), (5,), (19,), (2, 3)])
            )
            return self.graph.apply("Gather", v, self.leaf(np.asarray(indices)), axis=axis), np.asarray(
                x.take(indices, axis)
            )
        return None

    def matmul(self, v, x):
        if x.ndim < 2:
            return None
        batch, left = self.pick([(), x.shape[:-2]]), self.random.random() < 0.25
        depth = x.shape[-2 if left else -1]
        alike = [
            (w, y)
            for w, y in self.values
            if y.ndim > 1 and y.shape[:-2] in (batch, ()) and y.shape[-2] == depth
        ]
        if left:
            w, y = self.fresh([*batch, self.pick(SIZES), depth], scale=depth**-0.5)
            return w @ v, y @ x
        w, y = self.pick([self.fresh([*batch, depth, self.pick(SIZES)], scale=depth**-0.5), *alike[-1:]])
        return v @ w, x @ y

    def softmax(self, v, x):
        if x.ndim:
            axis, op = self.pick(range(x.ndim)), self.pick(["Softmax", "LogSoftmax"])
            logs = x - np.logaddexp.reduce(x, axis, keepdims=True)
            return self.graph.apply(op, v, axis=axis), logs if op == "LogSoftmax" else np.exp(logs)
        return None

    def normalize(self, v, x):
        if x.ndim:
            axis = self.pick(range(x.ndim))
            axes, (w, y) = tuple(range(axis, x.ndim)), self.fresh(x.shape[axis:])
            normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.5)
            return self.graph.apply("LayerNormalization", v, w, axis=axis, epsilon=0.5), normal * y
        return None

    def pool(self, v, x):
        size, stride = self.pick([2, 3]), self.pick([1, 2])
        if x.ndim != 4 or min(x.shape[2:]) < size:
            return None
        op, pad = self.pick(["MaxPool", "AveragePool"]), self.pick([0, 1])
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=np.nan)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))[
            :, :, ::stride, ::stride
        ]
        result = (np.nanmax if op == "MaxPool" else np.nanmean)(windows, (4, 5))
        return self.graph.apply(op, v, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4), result
