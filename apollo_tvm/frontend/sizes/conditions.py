"""What a graph takes for granted about its open dimensions, checked before any kernel runs.

TVM infers `n - 4` for `x[2:-2]` and accepts any symbolic reshape or matmul. Kernels trust those
shapes, so sizes that break them would read out of bounds.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax

from relay_passes.bindings import known_shape, op_name, packed_name
from relay_passes.derived_sizes import derived_sizes
from relay_passes.expr.index import Index, Size, as_index, least, product
from relay_passes.expr.parse import Unreadable, parse_shape, parse_size
from relay_passes.expr.term import substitute
from relay_passes.limits import MAX_ELEMENTS
from relay_passes.prepare.inline import callee_sizes

# Calls that stand in a graph only until it is built: one states a condition, and one checks some.
REQUIRE, CHECK_SIZES = "apollo_tvm.require", "apollo_tvm.check_sizes"
_Called = dict[tvm.ir.GlobalVar, list["Requirement"]]


@dataclass(frozen=True)
class Requirement:
    """`low <= high`, or `low == high` if `exact`."""

    low: Index
    high: Index
    exact: bool
    why: str
    words: str = ""
    """Stand in for the inequality in messages."""

    @property
    def slacks(self) -> list[Index]:
        """It holds if none of these is negative."""
        return [self.high - self.low, self.low - self.high][: 1 + self.exact]

    @property
    def is_certain(self) -> bool:
        return all(slack.never_negative for slack in self.slacks)

    def is_broken_at(self, sizes: Mapping[Any, Index]) -> bool:
        return any((slack.value or 0) < 0 for slack in substitute(self.slacks, sizes))

    def __str__(self) -> str:
        inequality = f"{self.low} {'==' if self.exact else '<='} {self.high}"
        return f"{self.why} {self.words or inequality}"


def uncertain_conditions(module: tvm.IRModule, body: relax.SeqExpr) -> list[Requirement]:
    """Those that some sizes may break, each once, with derived sizes replaced by their definitions."""
    conditions: dict[tuple[Index, Index, bool], Requirement] = {}
    definitions = derived_sizes(module)
    for each in dict.fromkeys(_all_conditions(module, body, {})):
        if definitions and not each.is_certain:
            low, high = substitute([each.low, each.high], definitions)
            each = replace(each, low=low, high=high)
        if not each.is_certain:
            conditions.setdefault((each.low, each.high, each.exact), each)
    return list(conditions.values())


def _all_conditions(module: tvm.IRModule, body: relax.SeqExpr, called: _Called) -> Iterator[Requirement]:
    """The branches of an `If` are left out: what one needs must hold only when it is taken."""
    shapes: set[tuple[Index, ...]] = set()
    for binding in (binding for block in body.blocks for binding in block.bindings):
        try:
            if packed_name(call := binding.value) == REQUIRE:
                _, sides, text = call.args
                (low, high), (exact, why, words) = parse_shape(sides.values), json.loads(text.value)
                yield Requirement(low, high, exact, why, words)
            elif (name := op_name(call)) and (lengths := known_shape(call)) is not None:
                why = f"{name} {binding.var.name!r} needs"
                if (result := parse_shape(lengths)) not in shapes:
                    shapes.add(result)
                    yield from (Requirement(as_index(0), extent, False, why) for extent in result)
                    yield Requirement(product(result), as_index(MAX_ELEMENTS), False, why)
                if name != "call_tir":
                    yield from _of_operator(call, result, why)
            elif isinstance(getattr(call, "op", None), tvm.ir.GlobalVar):
                yield from _of_callee(module, call, called)
        except Unreadable:
            continue  # such a shape is left to TVM's own code


def _of_callee(module: tvm.IRModule, call: relax.Call, called: _Called) -> Iterator[Requirement]:
    """In terms of the caller's sizes."""
    if not isinstance(callee := module[call.op], relax.Function):
        return
    if call.op not in called:
        called[call.op] = []  # for a recursive call
        called[call.op] = list(dict.fromkeys(_all_conditions(module, callee.body, called)))
    sizes = {Size(own): parse_size(given) for own, given in callee_sizes(callee, call).items()}
    for each in called[call.op]:
        low, high = substitute([each.low, each.high], sizes)
        yield replace(each, low=low, high=high)


def _of_operator(call: relax.Call, result: Sequence[Index], why: str) -> Iterator[Requirement]:
    operands = [parse_shape(shape) for shape in map(known_shape, call.args) if shape is not None]
    name = op_name(call)
    if name == "reshape" and operands:
        yield Requirement(product(operands[0]), product(result), True, why)
    elif name == "matmul" and len(operands) == 2:
        yield Requirement(operands[0][-1], operands[1][-min(len(operands[1]), 2)], True, why)
    elif name in ("argmax", "argmin") and operands:
        searched = product(operands[0]) if call.attrs.axis is None else operands[0][int(call.attrs.axis)]
        yield Requirement(least(product(result), 1), searched, False, why, "an element to choose")
    elif name == "nn.group_norm" and operands:
        channels, groups = operands[0][int(call.attrs.channel_axis)], int(call.attrs.num_groups)
        yield Requirement(channels, channels // groups * groups, True, why, f"{groups} to divide {channels}")
    elif name == "squeeze" and operands:
        yield Requirement(product(operands[0]), product(result), True, why)
    elif re.fullmatch(r"nn\.conv\dd(_transpose)?", str(name)) and len(operands) == 2:
        layouts = str(call.attrs.data_layout), str(call.attrs.kernel_layout)
        if all(layout.isalpha() for layout in layouts):
            groups = 1 if str(name).endswith("transpose") else int(call.attrs.groups)
            yield Requirement(
                operands[0][layouts[0].index("C")], operands[1][layouts[1].index("I")] * groups, True, why
            )
    elif name == "strided_slice" and operands and call.attrs.assume_inbound:
        for axis, begin, end in zip(*(argument.fields for argument in call.args[1:4]), strict=True):
            for bound in (parse_size(begin), parse_size(end)):
                if bound.value is None:
                    yield Requirement(as_index(0), bound, False, why)
                yield Requirement(bound, operands[0][int(axis)], False, why)
