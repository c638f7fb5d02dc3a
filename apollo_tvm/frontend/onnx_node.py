"""What a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx
from tvm import relax, tirx

from relay_passes.bindings import is_constant, known_shape
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.parse import dtype_of


class Importer(Protocol):
    def convert(self, operator: str, *inputs: Any, **attrs: Any) -> relax.Expr:
        """Another ONNX operator, of the node's own opset."""

    def count_opened(self, nodes: int) -> None:
        """Refuses a model whose functions and loops open into too many."""

    def run(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a subgraph, whose nodes are emitted in place."""


@dataclass(frozen=True)
class Node:
    """A converter that returns None leaves the node to TVM, with any attributes that it changed."""

    builder: relax.BlockBuilder
    inputs: list[Any]
    attrs: dict[str, Any]
    opset: int
    sizes: Mapping[Any, np.ndarray]
    """The elements of those integer tensors that hold symbolic sizes."""
    importer: Importer

    @property
    def output_count(self) -> int:
        return int(self.attrs["tvm_custom"]["num_outputs"])

    def optional(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

    def lengths(self, number: int) -> list[Index] | None:
        """The elements of an integer input, if they are constants or follow from the shapes."""
        value = self.optional(number)
        if is_constant(value) and "int" in dtype_of(value):
            return list(map(as_index, value.value.numpy().flat))
        return list(self.sizes[value].flat) if value in self.sizes else None

    @property
    def is_symbolic(self) -> bool:
        """Whether all shapes are known, and the first one or an input's elements are symbolic."""
        return self.shapes_known and (
            self.static_shape() is None or any(x in self.sizes for x in self.inputs)
        )

    def number(self, value: float) -> relax.Expr:
        """A constant of the first input's type."""
        return relax.const(value, dtype_of(self.inputs[0]))

    @property
    def shapes_known(self) -> bool:
        return all(known_shape(value) is not None for value in self.inputs if value is not None)

    def static_shape(self, first_axis: int = 0) -> list[int] | None:
        shape = known_shape(self.inputs[0])
        if shape is None or not all(isinstance(extent, tirx.IntImm) for extent in shape[first_axis:]):
            return None
        return list(map(int, shape[first_axis:]))


Converter = Callable[[Node], relax.Expr | None]


def results(*outputs: relax.Expr) -> relax.Expr:
    """TVM's importer does not unpack a tuple of one."""
    return outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)
