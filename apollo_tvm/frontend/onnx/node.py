"""What a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from tvm import relax, tirx
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.size_facts import SizeFacts
from apollo_tvm.frontend.ops.broadcasting import equalized
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import (
    Computed,
    Length,
    lengths_at_run_time,
    require,
    shape_of,
    size_tensor,
)
from relay_passes.bindings import is_constant, known_shape
from relay_passes.expr.index import ZERO, Index, as_index, least
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type

T = TypeVar("T")


class Importer(Protocol):
    facts: SizeFacts
    variant: int

    @property
    def place(self) -> str:
        """Names the node, and is the same in every step of an unrolled loop."""

    def feeds_a_product(self) -> bool:
        """Whether the node's result may reach a matmul or a convolution."""

    def convert(
        self, operator: str, *inputs: Any, as_of: int | None = None, outputs: int = 1, **attrs: Any
    ) -> relax.Expr:
        """One of ONNX's own operators, as of an opset. By default that is the node's."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What many nodes need alike, and no later pass would merge: a check at run time."""

    def first_that_works(self, first: Callable[[], T], second: Callable[[], T]) -> T:
        """If both are refused, the first one's reason stands."""

    def tensor_of(self, lengths: np.ndarray) -> relax.Expr:
        """An array of lengths as a tensor whose elements later nodes know."""

    def run(self, graph: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of a subgraph, whose nodes are emitted in place."""


@dataclass(frozen=True)
class Node:
    """A converter that returns None leaves the node to TVM, as it has changed it."""

    builder: relax.BlockBuilder
    inputs: list[Any]
    attrs: dict[str, Any]
    opset: int
    sizes: Mapping[Any, np.ndarray]
    """The elements of those integer tensors that hold symbolic sizes."""
    importer: Importer
    title: str
    """The operator and the node's name, for messages."""

    @property
    def facts(self) -> SizeFacts:
        return self.importer.facts

    @property
    def derived(self) -> DerivedSizes:
        return self.facts.derived

    def computed_lengths(
        self, rule: Callable[..., Computed], needs: str, *tensors: relax.Expr
    ) -> list[Index]:
        """Those of `rule(first input's shape, *elements of each tensor)`, at run time."""
        return lengths_at_run_time(self.builder, rule, shape_of(self.inputs[0]), tensors, self.title, needs)

    @property
    def output_count(self) -> int:
        return int(self.attrs["tvm_custom"]["num_outputs"])

    def shaped(self, number: int, shape: Sequence[Length]) -> relax.Expr:
        """An input that must have this shape. A call is refused if open dimensions give it another."""
        return equalized(self.builder, self.inputs[number], list(map(as_index, shape)), self.title)

    def require_positions(self, indices: relax.Expr, length: Index, wraps: bool, what: str) -> None:
        """For TVM's own kernels, which check no index."""
        low, needs = -length if wraps else ZERO, f"{what} to lie on an axis of length {length}"
        if is_constant(indices):
            values = indices.value.numpy()
            for extreme in map(int, (values.min(), values.max()) if values.size else ()):
                require(self.builder, 0, least(extreme - low, length - 1 - extreme), self.title, needs)
            return
        wide = R.astype(indices, "int64")
        bounds = (size_tensor(self.builder, np.array(each, object)) for each in (low, length))
        inside = R.logical_and(
            *(test(wide, bound) for test, bound in zip((R.greater_equal, R.less), bounds, strict=True))
        )
        self.computed_lengths(lambda _, fine: ([], [fine[0] > 0]), needs, R.min(R.astype(inside, "int32")))

    def is_late(self, *numbers: int) -> bool:
        """Whether one of these inputs is neither a constant nor follows from the shapes."""
        given = [value for value in map(self.optional, numbers) if value is not None]
        return self.shapes_known and not all(is_constant(value) or value in self.sizes for value in given)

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


def first_of(*converters: Converter) -> Converter:
    return lambda node: next((result for each in converters if (result := each(node)) is not None), None)


def widened(function: Callable[[Node, relax.Expr, Callable[[float], relax.Expr]], relax.Expr]) -> Converter:
    """`function(node, x, number)` computes half types in float32."""

    def convert(node: Node) -> relax.Expr:
        dtype = dtype_of(node.inputs[0])
        x = node.builder.normalize(R.astype(node.inputs[0], value_type(dtype)))
        return R.astype(function(node, x, lambda value: relax.const(value, value_type(dtype))), dtype)

    return convert


def named_type(number: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(number).name
