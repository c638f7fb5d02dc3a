"""The nodes of the graph that are no primitives: loops, scatters, and walks along lines.

Relax has no operator for these that its own passes would leave alone, so each stands there as a packed call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relay_passes.bindings import dps_packed_name, module_bindings, packed_name

COUNTED, CONDITIONAL = "apollo.loop", "apollo.while"
_SCATTER, _WALK = "apollo.scatter", "apollo.walk"


@dataclass(frozen=True)
class Loop:
    """The body takes `[step, *sizes]`, the states, and what it reads from around it. It returns the next
    states, and a row of each stack. The loop returns the last states, and the stacks.
    """

    body: tvm.ir.GlobalVar
    count: Any
    sizes: Sequence[Any]
    states: Sequence[relax.Expr]
    captured: Sequence[relax.Expr]
    rows: Sequence[relax.ShapeExpr]
    """The shape of one row of each stack, with its leading 1."""
    is_conditional: bool
    """Whether it also ends when its first state is false."""

    def call(self, results: Sequence[tvm.ir.Type]) -> relax.Expr:
        counts = relax.ShapeExpr([len(self.states), len(self.captured), self.count, *self.sizes])
        operands = [self.body, counts, *self.states, *self.captured, *self.rows]
        name = CONDITIONAL if self.is_conditional else COUNTED
        return relax.call_pure_packed(name, *operands, ty_args=relax.TupleType(list(results)))

    @staticmethod
    def of(value: relax.Expr) -> Loop | None:
        if (name := packed_name(value)) not in (COUNTED, CONDITIONAL):
            return None
        _, body, counts, *rest = value.args
        states, captured, count, *sizes = counts.values
        first, second = int(states), int(states) + int(captured)
        return Loop(body, count, sizes, rest[:first], rest[first:second], rest[second:], name == CONDITIONAL)


@dataclass(frozen=True)
class ScatterNode:
    """`data`, with `updates` added to the rows that `indices` name, or written over them."""

    data: relax.Expr
    indices: relax.Expr
    updates: relax.Expr
    adds: bool
    is_in_place: bool = False
    """Whether the result is given the memory of `data`."""

    def call(self, result: tvm.ir.Type) -> relax.Expr:
        flags = (relax.prim_value(int(each)) for each in (self.adds, self.is_in_place))
        return relax.call_dps_packed(_SCATTER, [self.data, self.indices, self.updates, *flags], result)

    @staticmethod
    def of(value: relax.Expr) -> ScatterNode | None:
        if dps_packed_name(value) != _SCATTER:
            return None
        data, indices, updates, adds, is_in_place = value.args[1].fields
        return ScatterNode(data, indices, updates, bool(adds.value), bool(is_in_place.value))


LARGEST, SMALLEST, SUM, PRODUCT = _WALKS = "largest", "smallest", "sum", "product"


@dataclass(frozen=True)
class WalkNode:
    """Top-k or a running total, along one axis of `source`."""

    op: str
    source: relax.Expr
    axis: int | None
    """None for the flattened tensor."""

    def call(self, results: tvm.ir.Type | Sequence[tvm.ir.Type]) -> relax.Expr:
        numbers = [_WALKS.index(self.op), *([] if self.axis is None else [self.axis])]
        return relax.call_dps_packed(_WALK, [self.source, *map(relax.prim_value, numbers)], results)

    @staticmethod
    def of(value: relax.Expr) -> WalkNode | None:
        if dps_packed_name(value) != _WALK:
            return None
        source, op, *axis = value.args[1].fields
        return WalkNode(_WALKS[op.value], source, axis[0].value if axis else None)


def node_of(value: relax.Expr) -> Loop | ScatterNode | WalkNode | None:
    return Loop.of(value) or ScatterNode.of(value) or WalkNode.of(value)


def loops_of(module: tvm.IRModule) -> list[Loop]:
    return [loop for binding in module_bindings(module) if (loop := Loop.of(binding.value))]
