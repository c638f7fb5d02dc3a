"""Build an ONNX model from nodes and arrays, for one or several runs at different sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

OPSET = 20
Feed = dict[str, np.ndarray]
Dim = int | tuple[int, ...]
"""A fixed length, or an open one as its length in each run."""


def dims_of(shapes: Sequence[tuple[int, ...]]) -> list[Dim]:
    return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in zip(*shapes, strict=True)]


def assemble(
    nodes: Sequence[onnx.NodeProto],
    weights: Sequence[onnx.TensorProto],
    runs: Sequence[Mapping[str, np.ndarray]],
    outputs: Sequence[str],
) -> tuple[onnx.ModelProto, list[Feed]]:
    """Only what the outputs need is kept. Axes whose lengths vary alike over the runs share a name."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input)
    feeds = [{name: array for name, array in run.items() if name in needed} for run in runs]
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [_name(dim) for dim in dims_of([feed[name].shape for feed in feeds])],
        )
        for name, array in feeds[0].items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs]
    graph = helper.make_graph(
        kept[::-1], "random", declared, results, [w for w in weights if w.name in needed]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    model = onnx.shape_inference.infer_shapes(model)
    del model.graph.value_info[:]
    return model, feeds


def _name(dim: Dim) -> int | str:
    return dim if isinstance(dim, int) else "n_" + "_".join(map(str, dim))
