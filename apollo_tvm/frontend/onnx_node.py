"""What a converter is given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import relax, tirx

from relay_passes.bindings import known_shape
from relay_passes.expr.parse import dtype_of


@dataclass(frozen=True)
class Node:
    """A converter that returns None leaves the node to TVM, with any attributes that it changed."""

    builder: relax.BlockBuilder
    inputs: list[Any]
    attrs: dict[str, Any]
    opset: int

    def optional(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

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
