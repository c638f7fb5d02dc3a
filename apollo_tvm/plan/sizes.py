"""What the planner knows of open dimensions: their least values, and typical ones that choose the tiles."""

from __future__ import annotations

import json
from typing import Any

import tvm
from tvm import tirx

from relay_passes.bindings import entry_functions, known_shape
from relay_passes.derived_sizes import derived_sizes
from relay_passes.expr.index import Index, Size
from relay_passes.expr.term import substitute
from relay_passes.nodes import loops_of

TYPICAL_SIZES = "apollo.typical_sizes"  # on a module whose sizes have been seen: JSON, by name
BATCH_HINT = 2  # not 1, so that a stride with the batch in it still looks larger than one without
NOTED_SIZES = "apollo.noted_sizes"  # JSON: the long sizes and the least ones, by name


def typical_sizes(module: tvm.IRModule) -> dict[Any, Index]:
    """A dimension that only ever leads sequences or images is a batch, and is usually small."""
    long, least = json.loads(module.attrs[NOTED_SIZES]) if NOTED_SIZES in module.attrs else ({}, {})
    if TYPICAL_SIZES in module.attrs:
        seen = json.loads(module.attrs[TYPICAL_SIZES])
        variables = (n for _, function in entry_functions(module) for n in function.params[0].ty.values)
        return {n: _size(n, max(seen[n.name], BATCH_HINT), least) for n in variables}
    loops = loops_of(module)
    bodies = {loop.body for loop in loops}
    functions = (function for name, function in entry_functions(module) if name not in bodies)
    shapes = [known_shape(p) or [] for function in functions for p in function.params]
    inner = {extent for shape in shapes for extent in shape[1:] if isinstance(extent, tirx.Var)}
    leading = (
        shape[0]
        for shape in shapes
        if len(shape) > 2 or (len(shape) == 2 and not isinstance(shape[1], tirx.IntImm))
    )
    batches = {
        Size(n): Size(n, BATCH_HINT).index for n in leading if isinstance(n, tirx.Var) and n not in inner
    }
    for loop in loops:  # whichever axes they are on: steps are many, and what a state is as long as is few
        states = (n for state in loop.states for n in (known_shape(state) or [])[:-1])
        batches |= {Size(n): Size(n, BATCH_HINT).index for n in states if isinstance(n, tirx.Var)}
        if isinstance(loop.count, tirx.Var):
            batches.pop(Size(loop.count), None)
    for n in (n for shape in shapes for n in shape if isinstance(n, tirx.Var)):
        if n.name in least or (n in inner and n.name in long):
            batches[Size(n)] = _size(n, long.get(n.name, batches.get(Size(n), Size(n)).hint), least)
    derived = {
        size: Size(size.variable, max(substitute([length], batches)[0].hint, BATCH_HINT)).index
        for size, length in derived_sizes(module).items()
    }
    return {size.variable: typical for size, typical in (batches | derived).items()}


def _size(variable: tirx.Var, typical: int, least: dict[str, int]) -> Index:
    return Size(variable, typical, least.get(variable.name, 0)).index
