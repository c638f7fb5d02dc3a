"""Lengths and axes that are the elements of an input.

A small kernel works them out and checks them. From there on they are symbolic sizes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx
from tvm.relax import Expr

from apollo_tvm.frontend.onnx.node import Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import (
    size_tensor,
)
from relay_passes.limits import MAX_ELEMENTS

ZERO_LENGTH, UNIT_LENGTH = tirx.const(0, "int64"), tirx.const(1, "int64")
POSSIBLE = f"lengths of at least 0, and at most {MAX_ELEMENTS:,} elements"


def element_count(lengths: Sequence[Any]) -> Any:
    """In float64, which cannot wrap around."""
    return functools.reduce(operator.mul, (n.astype("float64") for n in lengths), tirx.const(1, "float64"))


def fits(shape: Sequence[Any]) -> Any:
    return element_count([tirx.max(length, 1) for length in shape]) <= float(MAX_ELEMENTS)


def chosen_axes(rank: int, axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The axes counted from the front, and the conditions that they exist and differ."""
    axes = [views.from_the_end(axis, rank) for axis in axes]
    exist = [tirx.all(axis >= 0, axis < rank) for axis in axes]
    return axes, exist + [a != b for a, b in itertools.combinations(axes, 2)]


def checked_axis(node: Node, number: int) -> Expr:
    """An axis of the first input, counted from the front."""
    rank = node.inputs[0].ty.ndim
    (axis,) = node.computed_lengths(
        lambda _, axes: chosen_axes(rank, axes), "an axis of its input", node.inputs[number]
    )
    return size_tensor(node.builder, np.array(axis, object))
