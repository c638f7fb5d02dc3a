"""ONNX to Relax: TVM's importer, with shape arithmetic folded and wrong converters replaced."""

from __future__ import annotations

import contextlib
import io
import math
import re
import warnings
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax, tirx
from tvm.relax.frontend.onnx import onnx_frontend

from apollo_tvm.errors import FIX_SHAPES, ModelError
from apollo_tvm.frontend.onnx_node import Node
from apollo_tvm.frontend.onnx_operators import CONVERTERS
from apollo_tvm.runtime.signature import Signature
from relay_passes.bindings import is_constant, op_name
from relay_passes.expr.parse import VALUE_TYPES, dtype_of

_SHAPE_ARITHMETIC = frozenset(
    "Abs Add And Cast Ceil Concat ConstantOfShape Div Equal Expand Floor Gather Greater Identity "
    "Less Max Min Mod Mul Neg Not Or Pow Range ReduceProd Reshape Slice Split Sqrt Squeeze Sub "
    "Transpose Unsqueeze Where".split()
)
_SMALL = 1024  # elements; larger constants are left to Simplify
_DEFAULT_DOMAINS = ("", "ai.onnx")


def import_onnx(model: onnx.ModelProto, signature: Signature) -> tvm.IRModule:
    opset = next((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), 1)
    _refuse_unsupported(model.graph, opset)
    sizes: dict[str, tirx.Var] = {}
    shapes = {
        each.name: [
            d if isinstance(d, int) else sizes.setdefault(d, tirx.Var(d, "int64")) for d in each.shape or ()
        ]
        for each in signature.inputs
    }
    # TVM's importer prints and warns about things that we report, or have already handled.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importer = _Importer(shapes, "float32", sanitize=False)
        try:
            return importer.from_onnx(model.graph, opset)
        except ModelError:
            importer.bb._end_block()  # or TVM logs a warning about it after our message
            raise


def _refuse_unsupported(graph: onnx.GraphProto, opset: int) -> None:
    known = {"If", *onnx_frontend._get_convert_map(), *CONVERTERS}
    domains = (*_DEFAULT_DOMAINS, "com.microsoft")
    unknown = [node for node in graph.node if node.op_type not in known or node.domain not in domains]
    if unknown:
        raise ModelError(f"unsupported operators (opset {opset}): {', '.join(map(_describe, unknown))}")


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or (node.output[0] if node.output else '')!r}"


class _Importer(onnx_frontend.ONNXGraphImporter):
    @property
    def _has_open_dimensions(self) -> bool:
        return any(isinstance(extent, tirx.Var) for shape in self._shape.values() for extent in shape)

    def _check_for_unsupported_ops(self, graph: onnx.GraphProto) -> None:
        """Done before importing."""

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            if missing := [name for name in node.input if name and name not in self._nodes]:
                raise ModelError(f"{_describe(node)} reads {missing[0]!r}, which nothing before it defines")
            try:
                if not self._fold(node):
                    super()._construct_nodes(onnx.GraphProto(node=[node]))
                    self._name_outputs(node)
                for name in filter(None, (*node.input, *node.output)):
                    _check_type(self._nodes[name])
            except Exception as error:  # TVM's converters refuse with every type of exception
                problem = f"cannot import {_describe(node)} (opset {self.opset}): {_reason(error)}"
                raise ModelError(problem + f"; {FIX_SHAPES}" * self._has_open_dimensions) from error
        if missing := [value.name for value in graph.output if value.name not in self._nodes]:
            raise ModelError(f"nothing computes the output {missing[0]!r}")

    def _convert_operator(self, op_name: str, inputs: Any, attrs: dict[str, Any], opset: int) -> relax.Expr:
        converter = CONVERTERS.get(op_name)
        result = converter(Node(self.bb, list(inputs), attrs, opset)) if converter else None
        if result is None:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        return self.bb.normalize(result)

    def _name_outputs(self, node: onnx.NodeProto) -> None:
        for name in node.output:
            value = self._nodes.get(name)
            if op_name(value) and isinstance(value.ty, relax.TensorType):
                kind = relax.DataflowVar if self.bb.current_block_is_dataflow() else relax.Var
                self._nodes[name] = kind(name, value.ty)
                self.bb.emit_normalized(relax.VarBinding(self._nodes[name], value))

    def _fold(self, node: onnx.NodeProto) -> bool:
        """Shapes must be constants by the time that a Reshape or a Slice is converted."""
        if node.op_type != "Constant" and node.op_type not in _SHAPE_ARITHMETIC:
            return False
        arrays = {name: _small_array(self._nodes[name]) for name in node.input if name}
        if any(array is None for array in arrays.values()) or _growth(node, arrays) > _SMALL:
            return False
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            results = [onnx.numpy_helper.to_array(node.attribute[0].t)]
        else:
            inputs, outputs = (
                [onnx.ValueInfoProto(name=n) for n in names] for names in (arrays, node.output)
            )
            graph = onnx.GraphProto(node=[node], input=inputs, output=outputs)
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, arrays)  # type: ignore[assignment]
        for name, result in zip(node.output, results, strict=True):
            self._nodes[name] = relax.const(tvm.runtime.tensor(np.asarray(result)))
        return True


def _check_type(value: Any) -> None:
    """TVM's 8-bit floats and sub-byte types neither round nor saturate as ONNX's do."""
    typed = isinstance(getattr(value, "ty", None), relax.TensorType) and value.ty.dtype is not None
    if typed and dtype_of(value) not in VALUE_TYPES:
        raise NotImplementedError(f"{dtype_of(value)} is not supported")


def _reason(error: Exception) -> str:
    """The first line, with TVM's dump of an operator's fields cut down to its name."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return re.sub(r'ir\.Op\(.*?name="([\w.]+)".*?\)(?=,? [a-z]+ )', r"\1", lines[0])


def _small_array(value: Any) -> Any:
    return value.value.numpy() if is_constant(value) and math.prod(value.value.shape) <= _SMALL else None


def _growth(node: onnx.NodeProto, arrays: dict[str, Any]) -> float:
    """How many elements the operators that make much from little would produce."""
    if node.op_type in ("ConstantOfShape", "Expand"):
        return math.prod(arrays[node.input[-1]].tolist())
    if node.op_type == "Range":
        start, stop, step = (arrays[name].item() for name in node.input)
        return float((stop - start) / step)
    return 0
