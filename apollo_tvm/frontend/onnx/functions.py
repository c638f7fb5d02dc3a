"""The body of an ONNX function, a model's own or an operator's, as a graph for one node that calls it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from apollo_tvm.frontend.sizes.lengths import shape_of
from relay_passes.bindings import known_shape
from relay_passes.expr.parse import dtype_of

Opsets = Mapping[str, int]
"""The version of each domain. ONNX's own is named by the empty string."""


def domain_of(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def defining_schema(node: onnx.NodeProto, opsets: Opsets) -> onnx.defs.OpSchema | None:
    """The node's schema, if it defines the operator by others."""
    domain = domain_of(node)
    if not onnx.defs.has(node.op_type, opsets.get(domain, 1), domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def operator_function(
    schema: Any, node: onnx.NodeProto, inputs: Sequence[Any], opset: int
) -> onnx.FunctionProto:
    """Some bodies depend on the node's attributes, and on its inputs' types and shapes."""
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    )
    version = max((each for each in versions if each <= opset), default=min(versions))
    if dependent:
        types = [_type_of(value).SerializeToString() for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        text = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise NotImplementedError("ONNX does not define it for these inputs and attributes")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(each for each in defaults if each.name)
    return function


def _type_of(value: Any) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = None
    if known_shape(value) is not None:
        shape = [str(length) if length.value is None else length.value for length in shape_of(value)]
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_of(value)))
    return onnx.helper.make_tensor_type_proto(element, shape)


def body_for(function: onnx.FunctionProto, node: onnx.NodeProto) -> onnx.GraphProto:
    """It has the inputs that the node gives, the outputs that it uses, and its attributes."""
    if len(node.input) > len(function.input) or any(node.output[len(function.output) :]):
        raise ValueError(f"it takes {len(function.input)} inputs and has {len(function.output)} outputs")

    def used(formal: Sequence[str], actual: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [onnx.ValueInfoProto(name=name) for name, given in zip(formal, actual, strict=False) if given]

    body = onnx.GraphProto(
        node=function.node, input=used(function.input, node.input), output=used(function.output, node.output)
    )
    absent = set(function.input) - {value.name for value in body.input}
    _bind(body, {each.name: each for each in (*function.attribute_proto, *node.attribute)}, absent)
    return body


def _bind(graph: onnx.GraphProto, attributes: Mapping[str, onnx.AttributeProto], absent: set[str]) -> None:
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for inner in subgraphs(node):
            _bind(inner, attributes, absent)
        for number, each in reversed(list(enumerate(node.attribute))):
            if each.ref_attr_name in attributes:
                name = each.name
                each.CopyFrom(attributes[each.ref_attr_name])
                each.name = name
            elif each.ref_attr_name:
                del node.attribute[number]
