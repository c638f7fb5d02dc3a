"""ONNX's backend interface, as a module: `onnx.backend.test.BackendTest(apollo_tvm.onnx_backend)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from apollo_tvm.compiler.entries import compile
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.runtime.model import Model
from apollo_tvm.targets import KINDS

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_TARGETS = {"CPU": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}
_TOLERANCES = ("rtol", "atol")  # ONNX's test runner passes its own options on to the backend


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a sequence, a mapping or one array. The results can be indexed by name too."""
        if isinstance(inputs, Mapping):
            results = self.model(**inputs)
        else:
            results = self.model(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        return self._outputs(*(results if len(self.model.output_names) > 1 else [results]))


def supports_device(device: str) -> bool:
    return device in _TARGETS and KINDS[_TARGETS[device]].is_present()


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether the model can be imported. No kernel is built."""
    try:
        to_relax(model, options.get("example_inputs"), options.get("shapes"))
    except (ModelError, InputError):
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    """`options` are those of `apollo_tvm.compile`."""
    if device not in _TARGETS:
        raise ValueError(f"device must be one of {', '.join(_TARGETS)}, not {device!r}")
    options = {name: value for name, value in options.items() if name not in _TOLERANCES}
    return PreparedModel(compile(model, **{"target": _TARGETS[device], **options}))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Compiled for the shapes of these inputs."""
    return prepare(model, device, **{"example_inputs": inputs, **options}).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """One node, by default of the newest opset. Types are inferred, so `outputs_info` is unused."""
    if not isinstance(inputs, Mapping):
        names, inputs = list(filter(None, node.input)), inputs if isinstance(inputs, Sequence) else [inputs]
        if len(inputs) != len(names):
            raise InputError(f"got {len(inputs)} inputs; the node takes {len(names)}")
        inputs = dict(zip(names, inputs, strict=True))
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], node.op_type, declared, outputs),
        opset_imports=[onnx.helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return prepare(model, device, **options).run(arrays)
