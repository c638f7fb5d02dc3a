"""Bound every tensor of a graph from its weights.

Intervals alone would grow with each layer. But a norm divides a row by its own length, and a softmax
subtracts a row's own maximum, so their results are bounded whatever went in. The arithmetic shows both.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from relay_passes.bindings import array_of
from relay_passes.expr.index import ONE, Index, as_index, product
from relay_passes.expr.scalar import (
    TRUE,
    Apply,
    Buffer,
    Constant,
    Fold,
    Load,
    Scalar,
    Weight,
    bytes_of,
    is_float,
    load,
)
from relay_passes.expr.term import Term, rewrite
from relay_passes.needed.intervals import SLACK, Interval, Nan, any_of, as_stored, interval_of
from relay_passes.needed.nests import inlined
from relay_passes.needed.tokens import Tokens
from relay_passes.operations import Operation

ASSUMED = 1024.0  # the magnitude of weights and rows that are inputs; each call checks it
LONGEST = 1 << 20  # tokens in a sample, likewise
_LARGEST = np.finfo(np.float32).max


@dataclass(frozen=True)
class _Norm:
    """For each row of `source`: at least `factor * length**power`, or at most that for a negative power."""

    source: Buffer
    row: Index
    power: float
    factor: float


@dataclass(frozen=True)
class Peak:
    """For each row of some scores, their maximum; or if it is not `exact`, a finite number above them."""

    source: Buffer
    row: Index
    is_exact: bool = True


class Magnitudes:
    """`scores` are the tensors that each call checks to hold no NaN and no +inf."""

    def __init__(self, tokens: Tokens, assumed: Collection[Buffer], scores: Collection[Buffer]) -> None:
        self._tensors, self._producers, self._length = tokens.tensors, tokens.producers, tokens.length
        self._known = {each: Interval(-ASSUMED, ASSUMED) for each in assumed}
        self._originals: dict[Buffer, Buffer] = {}
        self._facts: dict[Buffer, _Norm | Peak] = {}
        self._scores = set(scores)
        self.lengths: dict[Buffer, tuple[float, Index]] = {}
        """For the result of a norm, a bound on the Euclidean length of each row, and a row's elements."""
        self.shifted: dict[Buffer, Peak] = {}
        """Scores less their peak."""
        self._decays: dict[Buffer, Peak] = {}
        for operation in (x for result, x in self._producers.items() if result not in assumed):
            self._add(operation)

    def of(self, buffer: Buffer) -> Interval:
        if buffer not in self._known:
            self._known[buffer] = any_of(buffer.dtype)
            if type(buffer) is Weight and (array := array_of(self._tensors.tensor(buffer))).size:
                array = array.astype("float32") if array.dtype.itemsize == 2 else array
                if not math.isnan(low := float(array.min())):
                    self._known[buffer] = Interval(low, float(array.max()))
        return self._known[buffer]

    def value_of(self, operation: Operation, given: Mapping[Buffer, Interval] | None = None) -> Interval:
        """The interval of an operation's result, if some of its inputs have narrower ones."""
        primitive, given = operation.primitive, given or {}
        value = rewrite([primitive.value], self._with_tests_inlined)[0]
        count = product(axis.extent for axis in primitive.reduced)
        count = as_index(LONGEST) if count is self._length and count.value is None else count
        found = interval_of(value, count, lambda read: given.get(read.buffer) or self.of(read.buffer))
        return as_stored(found, operation.result.dtype)

    def original(self, buffer: Buffer) -> Buffer:
        """The tensor of which this one is a reshaped or widened copy, or itself."""
        return self._originals.get(buffer, buffer)

    def _with_tests_inlined(self, term: Term) -> Term:
        """Then `where(isnan(x), 0, x)` can be seen whole. TVM spells its condition `0 < int(c)`."""
        if isinstance(term, Load) and (producer := self._producers.get(term.buffer)):
            test = producer.primitive.value
            return inlined(term, producer) if isinstance(test, Apply) and test.op == "isnan" else term
        if isinstance(term, Apply) and term.op == "lt" and _number(term.operands[0]) == 0:
            cast = term.operands[1]
            if isinstance(cast, Apply) and cast.op == "cast" and cast.operands[0].dtype == "bool":
                return cast.operands[0]
        return term

    def _add(self, operation: Operation) -> None:
        result, value, here = operation.result, operation.primitive.value, operation.primitive.position.index
        found = self.value_of(operation)
        if result in self._scores:
            found = Interval(-math.inf, float(_LARGEST))
        if (source := self._elements(value, here)) and source.size is result.size and _holds(result, source):
            self._originals[result] = source
            found = self.of(source) if result not in self._scores else found
        elif fact := self._fact(operation, value):
            self._facts[result] = fact
        elif isinstance(value, Apply) and len(value.operands) == 2:
            found = self._relative_to_its_row(result, value, here, found)
        elif (
            isinstance(value, Apply)
            and value.op == "exp"
            and (source := self._elements(value.operands[0], here))
        ):
            self._decays |= {result: self.shifted[source]} if source in self.shifted else {}
        elif isinstance(value, Fold) and value.op == "add" and (row := self._row(operation, value.operand)):
            peak = self._decays.get(row[0])
            found = replace(found, low=1) if peak and peak.row is row[1] and peak.is_exact else found
        self._known[result] = found

    def _relative_to_its_row(self, result: Buffer, value: Apply, here: Index, found: Interval) -> Interval:
        for own, other in (value.operands, value.operands[::-1])[: 1 + (value.op == "mul")]:
            fact = self._facts.get(self.original(other.buffer)) if isinstance(other, Load) else None
            if not fact or self._elements(own, here) is not fact.source:
                continue
            if other is not load(other.buffer, here // fact.row):  # type: ignore[attr-defined]
                continue
            if (
                isinstance(fact, Peak)
                and value.op == "sub"
                and fact.source in map(self.original, self._scores)
            ):
                self.shifted[result] = fact
                return Interval(-math.inf, 0, Nan.IF_A_ROW_IS_EMPTY if fact.is_exact else Nan.NEVER)
            if isinstance(fact, _Norm) and (value.op, fact.power) in (("mul", -1), ("div", 1)):
                most = SLACK * fact.factor**-fact.power
                self.lengths[result] = most, fact.row
                return Interval(max(found.low, -most), min(found.high, most), found.nan)
        return found

    def _elements(self, value: Scalar, here: Index) -> Buffer | None:
        """The tensor that `value` reads element by element, perhaps widened."""
        if isinstance(value, Apply) and value.op == "cast" and value.dtype == "float64":
            value = value.operands[0]
        is_plain = isinstance(value, Load) and value.offset is here and value.guard is TRUE
        return self.original(value.buffer) if is_plain else None  # type: ignore[attr-defined]

    def _row(self, operation: Operation, operand: Scalar) -> tuple[Buffer, Index] | None:
        """The tensor along whose last axis a reduction goes, and that axis' length."""
        if len(operation.primitive.reduced) != 1:
            return None
        (axis,), here = operation.primitive.reduced, operation.primitive.position.index
        source = self._elements(operand, here * axis.extent + axis.index)
        return (source, axis.extent) if source else None

    def _fact(self, operation: Operation, value: Scalar) -> _Norm | Peak | None:
        here = operation.primitive.position.index
        if source := self._elements(value, here):
            return self._facts.get(source)
        if isinstance(value, Fold) and (row := self._row(operation, value.operand)):
            squares = self._facts.get(row[0])
            if value.op == "add" and isinstance(squares, _Norm) and (squares.row, squares.power) == (ONE, 2):
                return replace(squares, row=row[1])
            return Peak(*row) if value.op == "max" else None
        if not isinstance(value, Apply):
            return None
        first, last = value.operands[0], value.operands[-1]
        if value.op == "mul" and first is last and (source := self._elements(first, here)):
            return _Norm(source, ONE, 2, 1)
        is_swapped = isinstance(first, Constant)
        own, number = (last, _number(first)) if is_swapped else (first, _number(last))
        fact = self._fact(operation, own) if number is not None or len(value.operands) == 1 else None
        if isinstance(fact, Peak):
            return replace(fact, is_exact=False) if value.op == "max" and math.isfinite(number or 0) else None
        return fact and _through(fact, value.op, number or 0, is_swapped)


def _through(norm: _Norm, op: str, number: float, is_swapped: bool) -> _Norm | None:
    """What is known after one operation with a constant, which `is_swapped` if that comes first."""

    def raised(power: float) -> _Norm:
        return replace(norm, power=norm.power * power, factor=norm.factor**power)

    if op == "sqrt" or (op == "pow" and number and not is_swapped):
        return raised(number if op == "pow" else 0.5)
    if op in ("add", "max") and number >= 0 and norm.power > 0:
        return norm
    if op not in ("mul", "div") or not 0 < number < math.inf:
        return None
    if op == "div" and not is_swapped:
        return replace(norm, factor=norm.factor / number)
    norm = raised(-1) if op == "div" else norm
    return replace(norm, factor=norm.factor * number)


def _number(term: Scalar) -> float | None:
    return float(term.value) if isinstance(term, Constant) else None


def _holds(result: Buffer, source: Buffer) -> bool:
    """Whether the result's type holds every value of the source's."""
    return result.dtype == source.dtype or (
        is_float(result.dtype) and bytes_of(result.dtype) > bytes_of(source.dtype)
    )
