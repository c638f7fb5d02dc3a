"""A combine operator over tuples, and the trees that apply it along a dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tvm import te, tirx

from relay_passes.expr.parse import dtype_of

RADIX = 4  # TVM walks an expression as a tree, which each nested merge multiplies
OPEN_LEVELS = 16  # so an open length may reach 2³²
Values = Sequence[Any]
Line = Callable[[Sequence[Any], Any], Values]
"""The tuple at a point of the other dimensions, and a position along this one."""


@dataclass(frozen=True)
class Combine:
    """`merge(earlier, later)` takes two tuples and gives one. It must be associative, but need not commute.

    `identity` is the tuple that changes no other. `finish` maps the elements of a result to the outputs.
    """

    merge: Callable[[Values, Values], Any]
    identity: Sequence[float]
    finish: Callable[..., Any] | None = None
    is_prefix: bool = False

    SUM: ClassVar[Combine]
    MAX: ClassVar[Combine]
    ARGMAX: ClassVar[Combine]
    WELFORD: ClassVar[Combine]
    ONLINE_SOFTMAX: ClassVar[Combine]

    @property
    def prefix(self) -> Combine:
        """It keeps its dimension, and gives at each position the result up to there."""
        return replace(self, is_prefix=True)


def combined(operator: Combine, line: Line, others: Sequence[Any], length: Any, name: str) -> Line:
    """The finished results: at each position for a prefix, and else at any."""
    tree = _Tree(operator, others, length, name)
    result = tree.prefixes(line, 0) if operator.is_prefix else tree.total(line)
    return lambda point, at: (
        as_tuple(operator.finish(*result(point, at))) if operator.finish else result(point, at)
    )


def as_tuple(values: Any) -> list[Any]:
    return [tirx.convert(each) for each in (values if isinstance(values, tuple | list) else [values])]


@dataclass(frozen=True)
class _Tree:
    """Each level is plain element-wise work, so it fuses with its neighbours and runs on every target."""

    operator: Combine
    others: Sequence[Any]
    length: Any
    name: str

    def total(self, line: Line) -> Line:
        for level in range(_levels(self.length)):
            line = self._groups(line, level)
        return lambda point, _: line(point, tirx.const(0, "int64"))

    def prefixes(self, line: Line, level: int) -> Line:
        """What lies before a position's group comes from the level above, whose prefixes are exclusive."""
        above = None
        if level + 1 < _levels(self.length):
            above = self.prefixes(self._groups(line, level), level + 1)

        def up_to(point: Sequence[Any], at: Any) -> Values:
            end = at if level else at + 1
            places = (at // RADIX * RADIX + r for r in range(RADIX))
            inside = self._merged([self._only(line, point, n, n < end) for n in places])
            return self._merged([above(point, at // RADIX), inside]) if above else inside

        return self._stored(up_to, self._count(level))

    def _groups(self, line: Line, level: int) -> Line:
        def group(point: Sequence[Any], at: Any) -> Values:
            places = (at * RADIX + r for r in range(RADIX))
            return self._merged([self._only(line, point, n, n < self._count(level)) for n in places])

        return self._stored(group, self._count(level + 1))

    def _count(self, level: int) -> Any:
        """Above the ground there is one group at least, and the last may be empty."""
        return self.length // tirx.const(RADIX**level, "int64") + 1 if level else self.length

    def _only(self, line: Line, point: Sequence[Any], at: Any, condition: Any) -> Values:
        values, identity = line(point, at), self.operator.identity
        if len(values) != len(identity):
            raise ValueError(
                f"a Combine has an identity of {len(identity)}, but is given {len(values)} values"
            )
        pairs = zip(values, identity, strict=True)
        return [tirx.if_then_else(condition, value, _like(number, value)) for value, number in pairs]

    def _merged(self, tuples: Sequence[Values]) -> Values:
        if len(tuples) == 1:
            return tuples[0]
        first, second = self._merged(tuples[: len(tuples) // 2]), self._merged(tuples[len(tuples) // 2 :])
        merged = as_tuple(self.operator.merge(tuple(first), tuple(second)))
        if list(map(dtype_of, merged)) != list(map(dtype_of, first)):
            raise ValueError("a Combine's merge must give as many values as it takes, of the same types")
        return merged

    def _stored(self, line: Line, length: Any) -> Line:
        def tensor(n: int) -> te.Tensor:
            return te.compute([*self.others, length], lambda *i: line(i[:-1], i[-1])[n], self.name)

        tensors = list(map(tensor, range(len(self.operator.identity))))
        return lambda point, at: [each(*point, at) for each in tensors]


def _levels(length: Any) -> int:
    if not isinstance(length, tirx.IntImm):
        return OPEN_LEVELS
    return next(levels for levels in range(1, 64) if RADIX**levels > length.value)


def _like(number: float, value: Any) -> Any:
    dtype = dtype_of(value)
    if "float" in dtype or math.isfinite(number):
        return tirx.const(number, dtype)
    return tirx.max_value(dtype) if number > 0 else tirx.min_value(dtype)


def _argmax(a: Values, b: Values) -> Values:
    """The first of equals, and NaN above all."""
    later = tirx.all(tirx.Not(tirx.isnan(a[0])), tirx.any(b[0] > a[0], tirx.isnan(b[0]), a[1] < 0))
    return [tirx.Select(later, y, x) for x, y in zip(a, b, strict=True)]


def _welford(a: Values, b: Values) -> Values:
    count, gap = a[0] + b[0], b[1] - a[1]
    share = b[0] / tirx.max(count, _like(1, count))
    return count, a[1] + gap * share, a[2] + b[2] + gap * share * gap * a[0]


def _online_softmax(a: Values, b: Values) -> Values:
    peak = tirx.max(a[0], b[0])
    finite = tirx.max(peak, tirx.min_value(dtype_of(peak)))
    return peak, a[1] * tirx.exp(a[0] - finite) + b[1] * tirx.exp(b[0] - finite)


Combine.SUM = Combine(lambda a, b: a[0] + b[0], [0])
Combine.MAX = Combine(lambda a, b: tirx.max(a[0], b[0]), [-math.inf])
Combine.ARGMAX = Combine(_argmax, [-math.inf, -1])
Combine.WELFORD = Combine(_welford, [0, 0, 0], lambda count, mean, squares: (mean, squares / count))
Combine.ONLINE_SOFTMAX = Combine(_online_softmax, [-math.inf, 0])
