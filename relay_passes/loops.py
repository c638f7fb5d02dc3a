"""A loop in Relax, which has none: a call that names a function as its body.

The body takes `[step, *sizes]`, the states, and what it reads from around it. It returns the next states, and
a row of each stack. The loop returns the last states, and the stacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relay_passes.bindings import module_bindings, packed_name

COUNTED, CONDITIONAL = "apollo.loop", "apollo.while"


@dataclass(frozen=True)
class Loop:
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


def loops_of(module: tvm.IRModule) -> list[Loop]:
    return [loop for binding in module_bindings(module) if (loop := Loop.of(binding.value))]
