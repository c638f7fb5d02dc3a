"""The conditions that a `Model` can check on its inputs, in the form that the runtime reads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm

from apollo_tvm.frontend.sizes.conditions import uncertain_conditions
from apollo_tvm.frontend.sizes.indices import index_ranges
from apollo_tvm.runtime.requirements import Condition, Formula, Requirements
from relay_passes.expr.index import Index, Least, Size
from relay_passes.expr.parse import parse_shape
from relay_passes.expr.term import find


def formula_of(length: Index, given: Sequence[Size]) -> Formula:
    def atom(factor: Any) -> list[Any]:
        if isinstance(factor, Size):
            return ["size", given.index(factor)]
        return [
            "min" if isinstance(factor, Least) else "//",
            *(formula_of(x, given) for x in factor.children),
        ]

    return [[coefficient, *map(atom, atoms)] for atoms, coefficient in length.terms]


def requirements_of(module: tvm.IRModule) -> Requirements:
    shapes = [parse_shape(parameter.ty.shape.values) for parameter in module["main"].params]
    given = find([extent for shape in shapes for extent in shape], Size)

    def is_given(*lengths: Index) -> bool:
        return set(given).issuperset(find(lengths, Size))

    formula = partial(formula_of, given=given)
    conditions = [
        Condition(formula(each.low), formula(each.high), each.exact, each.why, each.words)
        for each in (uncertain_conditions(module, module["main"].body) if given else [])
        if is_given(each.low, each.high)
    ]
    indices = [
        (each.number, formula(each.low), formula(each.high), formula(each.gathered))
        for each in dict.fromkeys(index_ranges(module))
        if is_given(each.high, each.gathered)
    ]
    return Requirements([list(map(formula, s)) for s in shapes], conditions, indices, list(map(str, given)))
