"""Trace a workload into an ONNX model, with ONNX's own compound operators where it has them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from apollo_tvm.bench.arrays import EPSILON, Functions

OPSET = 20


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def constant(self, array: Any) -> Value:
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return Value(self, self.weights[-1].name)

    def apply(self, op: str, *operands: Any, **attributes: Any) -> Value:
        """Python floats become float32 constants, and sequences int64 ones."""
        names = [
            (
                x
                if isinstance(x, Value)
                else self.constant(np.array(x, np.int64 if np.ndim(x) else np.float32))
            ).name
            for x in operands
        ]
        self.nodes.append(helper.make_node(op, names, [f"{op.lower()}{len(self.nodes)}"], **attributes))
        return Value(self, self.nodes[-1].output[0])

    def functions(self) -> Functions:
        return Functions(
            constant=self.constant,
            sum=lambda x, axes, keep: self.apply("ReduceSum", x, axes, keepdims=keep),
            mean=lambda x, axes, keep: self.apply("ReduceMean", x, axes, keepdims=keep),
            sqrt=lambda x: self.apply("Sqrt", x),
            transpose=lambda x, order: self.apply("Transpose", x, perm=order),
            softmax=lambda x: self.apply("Softmax", x, axis=-1),
            log_softmax=lambda x: self.apply("LogSoftmax", x, axis=-1),
            layer_norm=lambda x, scale, bias: self.apply(
                "LayerNormalization", x, scale, bias, epsilon=EPSILON
            ),
            gelu=lambda x: self.apply("Gelu", x),
            max_pool_2x2=lambda x: self.apply("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]),
            byte_matmul=lambda a, b: self.apply("MatMulInteger", a, b),
        )


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: self.graph.apply(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True)
class Value:
    graph: Graph
    name: str

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __matmul__, reshape = _operator("MatMul"), _operator("Reshape")

    def __getitem__(self, indices: Value) -> Value:
        return self.graph.apply("Gather", self, indices)


def trace(
    function: Callable[..., Sequence[Value]], inputs: Mapping[str, np.ndarray], open_sizes: Sequence[int] = ()
) -> onnx.ModelProto:
    """`function` takes the graph, then one value for each input. Axes of the `open_sizes` are left open."""
    graph, names = Graph(), {size: f"size{n}" for n, size in enumerate(open_sizes)}
    results = function(graph, *(Value(graph, name) for name in inputs))
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [names.get(n, n) for n in array.shape]
        )
        for name, array in inputs.items()
    ]
    outputs = [onnx.ValueInfoProto(name=result.name) for result in results]
    body = helper.make_graph(graph.nodes, "traced", declared, outputs, graph.weights)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return onnx.shape_inference.infer_shapes(model)
