"""Lengths, fixed or symbolic, as polynomials: equal lengths are then the same object."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.relax import op as R

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.conditions import REQUIRE, Requirement
from relay_passes.bindings import known_shape
from relay_passes.expr.index import Atom, Index, Least, Quotient, Size, as_index, product
from relay_passes.expr.parse import parse_shape
from relay_passes.limits import MAX_ELEMENTS

Length = Index | int
Computed = tuple[Sequence[Any], Sequence[Any]]
"""TIR expressions: lengths, and the conditions under which they are valid."""
_MOST_LENGTHS = 64


def shape_of(tensor: relax.Expr) -> list[Index]:
    shape = known_shape(tensor)
    if shape is None:
        raise NotImplementedError("a shape is known only at run time")
    return list(parse_shape(shape))


def size_expr(length: Length) -> Any:
    parts = []
    for atoms, coefficient in reversed(as_index(length).terms):
        factors = [*map(_atom_expr, atoms), tirx.const(coefficient, "int64")]
        parts.append(functools.reduce(operator.mul, factors))
    return functools.reduce(operator.add, parts) if parts else tirx.const(0, "int64")


def _atom_expr(atom: Atom) -> Any:
    if isinstance(atom, Quotient):
        return size_expr(atom.numerator) // size_expr(atom.denominator)
    if isinstance(atom, Least):
        return tirx.min(size_expr(atom.first), size_expr(atom.second))
    assert isinstance(atom, Size)
    return atom.variable


def shape_expr(shape: Sequence[Length]) -> relax.ShapeExpr:
    return relax.ShapeExpr([size_expr(length) for length in shape])


def size_tensor(builder: relax.BlockBuilder, lengths: np.ndarray) -> relax.Expr:
    """An array of lengths as an int64 tensor, for operators that compute with them."""

    def sizes(values: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            offset = tirx.const(0, "int64")
            for at, extent in zip(i, lengths.shape, strict=True):
                offset = offset * extent + at
            result = values[0]
            for number in range(1, lengths.size):
                result = tirx.Select(offset == number, values[number], result)
            return result

        return te.compute([tirx.const(n, "int64") for n in lengths.shape], element, "sizes")

    return builder.emit_te(sizes, shape_expr(list(lengths.flat)))


def lengths_at_run_time(
    builder: relax.BlockBuilder,
    rule: Callable[..., Computed],
    known: Sequence[Length],
    tensors: Sequence[relax.Expr],
    who: str,
    needs: str,
) -> list[Index]:
    """New sizes for the lengths of `rule(known, *elements of each tensor)`.

    If a length is out of range or a condition is false, the call fails, saying that `who` `needs` something.
    """
    tensors = list(map(builder.normalize, tensors))
    counts = [product(shape_of(tensor)).value for tensor in tensors]
    if any(count is None or count > _MOST_LENGTHS for count in counts):
        raise NotImplementedError(f"a list of sizes or axes must have a fixed length, up to {_MOST_LENGTHS}")

    def compute_lengths(shape: Any, *lists: te.Tensor) -> te.Tensor:
        elements = ([each[n] for n in range(int(each.shape[0]))] for each in lists)
        lengths, conditions = rule([shape[n] for n in range(len(known))], *elements)
        bounded = (tirx.all(length >= 0, length <= tirx.const(MAX_ELEMENTS, "int64")) for length in lengths)
        valid = tirx.all(tirx.const(True, "bool"), *conditions, *bounded)

        def element(i: Any) -> Any:
            result = tirx.const(1, "int64")
            for number, length in enumerate(lengths):
                result = tirx.Select(i == number, length.astype("int64"), result)
            return tirx.Select(valid, result, tirx.const(0, "int64"))

        return te.compute([len(lengths) + 1], element, "lengths")

    flat = [builder.emit(R.reshape(tensor, [count])) for tensor, count in zip(tensors, counts, strict=True)]
    computed = builder.emit_te(compute_lengths, shape_expr([*known, 0]), *flat)
    sizes = [tirx.Var(f"computed{n}", "int64") for n in range(int(computed.ty.shape[0]))]
    builder.match_cast(builder.emit(R.tensor_to_shape(computed)), relax.ShapeType(sizes))
    *lengths, valid = parse_shape(sizes)
    require(builder, 1, valid, who, needs)
    return lengths


def require(builder: relax.BlockBuilder, low: Length, high: Length, who: str, words: str = "") -> None:
    """Refuse sizes for which `low > high`. `words` say what is needed, if the inequality would not."""
    _state(builder, Requirement(as_index(low), as_index(high), False, f"{who} needs", words))


def require_equal(builder: relax.BlockBuilder, first: Length, second: Length, who: str) -> None:
    _state(builder, Requirement(as_index(first), as_index(second), True, f"{who} needs"))


def _state(builder: relax.BlockBuilder, need: Requirement) -> None:
    """As a call whose result nothing uses. It is read, and then dropped, before the graph is compiled."""
    if need.is_certain:
        return
    if (need.high - need.low).value is not None:
        raise ModelError(str(need))
    text = tvm.ir.StringImm(json.dumps([need.exact, need.why, need.words]))
    builder.emit(
        relax.call_pure_packed(REQUIRE, shape_expr([need.low, need.high]), text, ty_args=relax.ShapeType([]))
    )


def with_named_lengths(builder: relax.BlockBuilder, value: Any, name: str, either: Sequence[Any] = ()) -> Any:
    """A tensor of which only the rank is known gets sizes of its own.

    An `If`'s result has `either` of its branches' types, and keeps the lengths in which those agree.
    """
    if not isinstance(value.ty, relax.TensorType) or value.ty.ndim < 0 or known_shape(value) is not None:
        return value
    lengths = [tirx.Var(f"{name}[{axis}]", "int64") for axis in range(value.ty.ndim)]
    shapes = [known_shape(relax.Var(name, ty)) for ty in either]
    if shapes and None not in shapes:
        by_axis = zip(*map(parse_shape, shapes), lengths, strict=True)  # type: ignore[arg-type]
        lengths = [size_expr(first) if first is second else own for first, second, own in by_axis]
    return builder.match_cast(value, relax.TensorType(lengths, value.ty.dtype), name)


def emit_named(builder: relax.BlockBuilder, value: relax.Expr, name: str, output: bool = False) -> relax.Var:
    """Plans and errors then speak of the source's own tensors."""
    variable = (relax.Var if output or not builder.current_block_is_dataflow() else relax.DataflowVar)(
        name, value.ty
    )
    builder.emit_normalized(relax.VarBinding(variable, value))
    return variable
