"""What a session says of its model. It outlives ONNX Runtime's session, and is kept in the cache."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    inputs: Sequence[NodeArg]
    outputs: Sequence[NodeArg]
    initializers: Sequence[NodeArg]
    """Those that a request may override."""
    metadata: ModelMetadata

    @staticmethod
    def of_session(session: Any) -> Description:
        lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        inputs, outputs, others = ([NodeArg(x.name, x.type, x.shape) for x in each] for each in lists)
        facts = (getattr(session.get_modelmeta(), each.name) for each in fields(ModelMetadata))
        return Description(inputs, outputs, others, ModelMetadata(*facts))

    @staticmethod
    def of_model(model: Any) -> Description:
        """As an `onnx.ModelProto` declares it."""

        def described(value: Any) -> NodeArg:
            tensor = value.type.tensor_type
            name = importlib.import_module("onnx").TensorProto.DataType.Name(tensor.elem_type).lower()
            shape = [
                x.dim_value if x.HasField("dim_value") else x.dim_param or None for x in tensor.shape.dim
            ]
            return NodeArg(value.name, f"tensor({name})", shape)

        graph, weights = model.graph, {each.name for each in model.graph.initializer}
        texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
        metadata = ModelMetadata(*texts, model.model_version, {x.key: x.value for x in model.metadata_props})
        inputs = [described(each) for each in graph.input if each.name not in weights]
        return Description(inputs, list(map(described, graph.output)), [], metadata)

    @staticmethod
    def of_json(data: dict[str, Any]) -> Description:
        inputs, outputs, others = (
            [NodeArg(**x) for x in data[each.name]] for each in fields(Description)[:3]
        )
        return Description(inputs, outputs, others, ModelMetadata(**data["metadata"]))
