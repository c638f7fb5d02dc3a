"""Evaluate expressions with NumPy, for constants that are known at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from relay_passes.expr import scalar
from relay_passes.expr.index import Axis, Index, Least, Quotient
from relay_passes.expr.scalar import Buffer, Load, Scalar
from relay_passes.expr.term import Term, walk


def _truncating_divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_OPS: dict[str, Callable[..., Any]] = {
    "sub": np.subtract, "mul": np.multiply, "div": _truncating_divide, "mod": np.fmod,
    "floordiv": np.floor_divide, "floormod": np.mod, "min": np.minimum, "max": np.maximum,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "select": np.where,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "shift_left": np.left_shift, "shift_right": np.right_shift, "nearbyint": np.rint,
    "cast": np.asarray, "exp10": lambda x: 10**x, "fma": lambda a, b, c: a * b + c,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x.astype(float))),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "round_float16": lambda x: x.astype(np.float16),
    "round_bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
}  # fmt: skip


def evaluate(
    value: Scalar,
    kept: Sequence[Axis],
    reduced: Sequence[Axis],
    arrays: Mapping[Buffer, np.ndarray],
) -> np.ndarray:
    """`value` at every point of `kept`, which gives the result's shape. May be a view."""
    axes = [*kept, *reduced]
    shape = [axis.extent.hint for axis in axes]
    known: dict[Term, Any] = dict(zip(axes, np.indices(shape, sparse=True), strict=True))

    def strided(term: Term) -> bool:
        if not isinstance(term, Load) or term.guard is not scalar.TRUE:
            return False
        return all(len(atoms) <= 1 and set(atoms) <= set(axes) for atoms, _ in term.offset.terms)

    with np.errstate(all="ignore"):
        for term in walk([value], lambda term: not strided(term)):
            if isinstance(term, Load) and strided(term):
                known[term] = _window(term, axes, arrays[term.buffer])
            elif isinstance(term, scalar.Fold):
                known[term] = _fold(term, np.broadcast_to(known[term.operand], shape), len(kept))
            elif term not in known:
                known[term] = _node(term, [known[child] for child in term.children], arrays)
    whole = np.broadcast_to(known[value], shape[: len(kept)] + [1] * len(reduced))
    return whole.reshape(shape[: len(kept)])


def evaluate_index(index: Index, sizes: Mapping[Any, Any]) -> Any:
    """Its value, or an array of them for arrays of sizes."""
    known: dict[Term, Any] = dict(sizes)
    with np.errstate(all="ignore"):
        for term in walk([index]):
            if term not in known:
                known[term] = _node(term, [known[child] for child in term.children], {})
    return known[index]


def _window(term: Load, axes: Sequence[Axis], array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1)
    steps = [term.offset.coefficient(axis).hint for axis in axes]
    shape = [axis.extent.hint if step else 1 for axis, step in zip(axes, steps, strict=True)]
    strides = [step * flat.itemsize for step in steps]
    view = np.lib.stride_tricks.as_strided(flat[term.offset.hint :], shape, strides)
    return view.astype(term.dtype, copy=False)


def _fold(term: scalar.Fold, operand: np.ndarray, kept: int) -> np.ndarray:
    combine: Any = _OPS.get(term.op, np.add)
    wide = float if scalar.is_float(term.dtype) else term.dtype
    over = tuple(range(kept, operand.ndim))
    initial = _node(term.identity, [], {})
    return combine.reduce(operand, over, wide, keepdims=True, initial=initial).astype(term.dtype)


def _node(term: Term, values: list[Any], arrays: Mapping[Buffer, np.ndarray]) -> Any:
    match term:
        case Buffer():
            return arrays[term].reshape(-1)
        case Index():
            atoms = dict(zip(term.children, values, strict=True))
            return sum(c * math.prod(atoms[a] for a in factors) for factors, c in term.terms)
        case Quotient():
            return values[0] // values[1]
        case Least():
            return np.minimum(*values)
        case scalar.Lookup():
            position, limit, guard = values
            if np.any(guard & ((position < 0) | (position >= limit))):
                raise IndexError(f"a constant gather index lies outside an axis of length {limit}")
            return position
        case scalar.Checked():
            if np.any(values[2] & ~values[1]):
                raise ArithmeticError(term.complaint)
            return values[0]
        case scalar.Constant():
            return np.array(term.value, term.dtype)
        case scalar.IndexValue():
            return np.asarray(values[0]).astype(term.dtype)
        case scalar.NotNegative():
            return np.asarray(values[0]) >= 0
        case Load():
            return np.asarray(values[0][np.where(values[2], values[1], 0)]).astype(term.dtype)
        case scalar.Apply():
            function = _OPS.get(term.op) or getattr(np, term.op)
            return np.asarray(function(*values)).astype(term.dtype, copy=False)
    raise TypeError(f"{type(term).__name__} has no value at compile time")
