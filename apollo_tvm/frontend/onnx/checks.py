"""Refuse an ONNX model that is damaged or too large, before importing it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx
from onnx import external_data_helper

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.limits import check_nodes, check_shape
from apollo_tvm.frontend.onnx.functions import all_nodes
from apollo_tvm.frontend.onnx.weights import weights_of

_OPSETS_SINCE = 3  # the IR version


def check_model(model: onnx.ModelProto) -> None:
    if not model.opset_import and model.ir_version >= _OPSETS_SINCE:
        raise ModelError("the model names no opset; its file may be cut short")  # they follow the graph
    check_nodes(_count_nodes(model))
    for name in _names(model.graph):
        if isinstance(name, bytes):  # as protobuf gives what it cannot decode
            raise ModelError(f"the model is damaged: the name {name!r} is not UTF-8")
    for sparse in model.graph.sparse_initializer:
        raise ModelError(f"the weight {sparse.values.name!r} is sparse, which is not supported")
    for tensor in weights_of(model):
        check_shape(tensor.name, tensor.dims)
        if external_data_helper.uses_external_data(tensor):
            raise ModelError(
                f"the weight {tensor.name!r} lies in a file that was not loaded: give the model's path"
            )


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    for value in (*graph.input, *graph.output):
        yield from (value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim))
    for node in all_nodes(graph.node):
        yield from (node.op_type, node.domain, *node.output)


def _count_nodes(model: onnx.ModelProto) -> int:
    """With a function's nodes counted at each call, since it is inlined there."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @functools.cache
    def of_call(key: tuple[str, str, str]) -> int:
        return of_nodes(functions[key].node) if key in functions else 1

    def of_nodes(nodes: Sequence[onnx.NodeProto]) -> int:
        return sum(of_call((node.domain, node.op_type, node.overload)) for node in all_nodes(nodes))

    try:
        return of_nodes(model.graph.node)
    except RecursionError as error:
        raise ModelError("the model's functions call themselves, or are nested too deeply") from error
