"""Refuse a model that lies past the limits of `relay_passes/limits.py`, before the long work."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from apollo_tvm.errors import ModelError
from relay_passes.bindings import all_bindings, known_shape
from relay_passes.limits import FOLDED_ELEMENTS, MAX_ELEMENTS, MAX_NODES, MAX_RANK


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"the model has {count:,} nodes, and the limit is {MAX_NODES:,}")


def check_shape(name: str, shape: Sequence[Any]) -> None:
    """Only `int`s are fixed lengths. Zeros count as ones, since strides are products of the others."""
    if len(shape) > MAX_RANK:
        raise ModelError(f"{name!r} has {len(shape):,} dimensions, and the limit is {MAX_RANK}")
    elements = math.prod(length or 1 for length in shape if isinstance(length, int))
    if elements > MAX_ELEMENTS:
        raise ModelError(f"{name!r} has {elements:,} elements, and the limit is {MAX_ELEMENTS:,}")


def check_table(what: str, length: int) -> None:
    """For a constant that an importer computes, and cannot leave to the kernels."""
    if length > FOLDED_ELEMENTS:
        raise ModelError(f"{what} has {length:,} elements, and the limit is {FOLDED_ELEMENTS:,}")


def count_nodes(module: tvm.IRModule, functions: Iterable[str] = ("main",)) -> int:
    """With a function's nodes counted at each call, since it is inlined there."""
    counts: dict[tvm.ir.GlobalVar, int] = {}

    def of_function(name: tvm.ir.GlobalVar) -> int:
        if name not in counts:
            counts[name] = 1  # for a recursive call, which stays a call
            if isinstance(module[name], relax.Function):
                callees = (getattr(binding.value, "op", None) for binding in all_bindings(module[name].body))
                counts[name] = sum(of_function(c) if isinstance(c, tvm.ir.GlobalVar) else 1 for c in callees)
        return counts[name]

    return sum(of_function(module.get_global_var(name)) for name in functions)


def check_tensors(module: tvm.IRModule) -> None:
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            for tensor in (*function.params, *(binding.var for binding in all_bindings(function.body))):
                shape = known_shape(tensor) or ()
                check_shape(str(tensor.name), [n.value if isinstance(n, tirx.IntImm) else n for n in shape])
