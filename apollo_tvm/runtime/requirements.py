"""What a graph takes for granted about its open dimensions, checked before any kernel runs.

TVM infers `n - 4` for `x[2:-2]` and accepts any symbolic reshape or matmul. Kernels trust those
shapes, so sizes that break them would read out of bounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
from tvm import relax

from apollo_tvm.errors import InputError
from relay_passes.bindings import known_shape, op_name
from relay_passes.expr.index import Index, Size, as_index, product
from relay_passes.expr.parse import Unreadable, parse_shape, parse_size
from relay_passes.expr.term import find, substitute


@dataclass(frozen=True)
class Requirement:
    """`low <= high`, or `low == high` if `exact`."""

    low: Index
    high: Index
    exact: bool
    why: str


@dataclass(frozen=True)
class Requirements:
    input_shapes: Sequence[tuple[Index, ...]]
    conditions: Sequence[Requirement]

    @staticmethod
    def of(module: tvm.IRModule) -> Requirements:
        shapes = [parse_shape(parameter.ty.shape.values) for parameter in module["main"].params]
        given = set(find([extent for shape in shapes for extent in shape], Size))
        conditions: dict[tuple[Index, Index, bool], Requirement] = {}
        for each in _all_conditions(module["main"].body) if given else ():
            certain = each.low is each.high or (not each.exact and (each.high - each.low).never_negative)
            if not certain and given.issuperset(find([each.low, each.high], Size)):
                conditions.setdefault((each.low, each.high, each.exact), each)
        return Requirements(shapes, list(conditions.values()))

    def check(self, names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
        dimensions = [
            (name, extent, as_index(length))
            for name, wanted, shape in zip(names, self.input_shapes, shapes, strict=True)
            for extent, length in zip(wanted, shape, strict=True)
            if extent.value is None
        ]
        sizes = {e.children[0]: length for _, e, length in dimensions if e.children[0].index is e}
        derived = [Requirement(e, n, True, f"input {name!r} needs") for name, e, n in dimensions]
        for each in (*derived, *self.conditions):
            low, high = (side.value for side in substitute([each.low, each.high], sizes))
            if low is not None and high is not None and (low != high if each.exact else low > high):
                values = ", ".join(f"{size} is {length}" for size, length in sizes.items())
                raise InputError(
                    f"{each.why} {each.low} {'==' if each.exact else '<='} {each.high}, but {values}"
                )


def _all_conditions(body: relax.SeqExpr) -> Iterator[Requirement]:
    for binding in (binding for block in body.blocks for binding in block.bindings):
        if op_name(binding.value) and known_shape(binding.var) is not None:
            try:
                yield from _conditions(binding.value, f"{op_name(binding.value)} {binding.var.name!r} needs")
            except Unreadable:
                continue  # such a shape is left to TVM's own code


def _conditions(call: relax.Call, why: str) -> Iterator[Requirement]:
    result = parse_shape(call.ty.shape.values)
    yield from (Requirement(as_index(0), extent, False, why) for extent in result)
    operands = [parse_shape(shape) for shape in map(known_shape, call.args) if shape is not None]
    name = op_name(call)
    if name == "reshape" and operands:
        yield Requirement(product(operands[0]), product(result), True, why)
    elif name == "matmul" and len(operands) == 2:
        yield Requirement(operands[0][-1], operands[1][-min(len(operands[1]), 2)], True, why)
    elif name == "strided_slice" and operands and call.attrs.assume_inbound:
        for axis, begin, end in zip(*(argument.fields for argument in call.args[1:4]), strict=True):
            for bound in (parse_size(begin), parse_size(end)):
                if bound.value is None:
                    yield Requirement(as_index(0), bound, False, why)
                yield Requirement(bound, operands[0][int(axis)], False, why)
