"""Integer index arithmetic in a canonical form: polynomials over axes, sizes and quotients.

There is no remainder: `x % d` is `x - d * (x // d)`. So taking a flat offset apart and putting
it together again cancels by plain addition, whatever the shape, and symbolic shapes too.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from relay_passes.expr.term import Term

F = TypeVar("F")
Interval = tuple[float, float]
_remembered: Callable[[F], F] = lru_cache(maxsize=1 << 14)  # type: ignore[assignment]
_SERIAL, _COEFFICIENT = operator.attrgetter("serial"), operator.itemgetter(1)
_MOST_ELIMINATED = 4  # quotients and minima in one proof
SIZE_HINT = 128  # what a symbolic size is taken to be when choosing tiles


class Atom(Term):
    """A factor of a polynomial's term."""

    @property
    def interval(self) -> Interval:
        raise NotImplementedError

    def extreme(self, upper: bool) -> Index | None:
        """A bound in terms of sizes alone."""
        bound = self.interval[upper]
        return as_index(int(bound)) if math.isfinite(bound) else None

    @property
    def hint(self) -> int:
        return SIZE_HINT

    @property
    def index(self) -> Index:
        return Index((((self,), 1),))


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """An iteration variable that runs from 0 up to `extent`."""

    name: str
    extent: Index

    def dependencies(self) -> frozenset[Term]:
        return frozenset([self])

    @property
    def interval(self) -> Interval:
        return 0, max(self.extent.interval[1] - 1, 0)

    def extreme(self, upper: bool) -> Index | None:
        return (self.extent - 1).extreme(True) if upper else ZERO

    @property
    def hint(self) -> int:
        return 0

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Size(Atom):
    """A dimension known only at run time; `variable` is its TVM variable."""

    variable: Any
    typical: int = SIZE_HINT
    least: int = 0
    """Smaller sizes are refused before any kernel runs."""

    @property
    def interval(self) -> Interval:
        return self.least, math.inf

    @property
    def hint(self) -> int:
        return max(self.typical, self.least)

    def __str__(self) -> str:
        return str(self.variable.name)


@dataclass(frozen=True, eq=False)
class Quotient(Atom):
    """Division by a positive size, rounded down."""

    numerator: Index
    denominator: Index

    @property
    def children(self) -> Sequence[Term]:
        return self.numerator, self.denominator

    def rebuild(self, children: Sequence[Any]) -> Term:
        return as_index(children[0] // children[1])

    @property
    def interval(self) -> Interval:
        low, high = self.numerator.interval
        divisor = self.denominator.value
        if divisor is None:
            return min(low, 0), max(high, 0)
        return tuple(x // divisor if math.isfinite(x) else x for x in (low, high))  # type: ignore[return-value]

    def extreme(self, upper: bool) -> Index | None:
        bound = self.numerator.extreme(upper)
        return None if bound is None or self.denominator.varies_with else bound // self.denominator

    @property
    def hint(self) -> int:
        return self.numerator.hint // max(self.denominator.hint, 1)

    def __str__(self) -> str:
        return f"({_grouped(self.numerator)}//{_grouped(self.denominator)})"


@dataclass(frozen=True, eq=False)
class Least(Atom):
    first: Index
    second: Index

    @property
    def children(self) -> Sequence[Term]:
        return self.first, self.second

    def rebuild(self, children: Sequence[Any]) -> Term:
        return least(*children)

    @property
    def interval(self) -> Interval:
        a, b = self.first.interval, self.second.interval
        return min(a[0], b[0]), min(a[1], b[1])

    def extreme(self, upper: bool) -> Index | None:
        bounds = [bound for each in (self.first, self.second) if (bound := each.extreme(upper)) is not None]
        if len(bounds) == 2:
            return least(*bounds)
        return bounds[0] if bounds and upper else super().extreme(upper)

    @property
    def hint(self) -> int:
        return min(self.first.hint, self.second.hint)

    def __str__(self) -> str:
        return f"min({self.first}, {self.second})"


@dataclass(frozen=True, eq=False)
class Index(Term):
    """A sum of integer multiples of products of atoms."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def children(self) -> Sequence[Atom]:  # type: ignore[override]
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    def rebuild(self, children: Sequence[Any]) -> Term:
        new, terms = dict(zip(self.children, children, strict=True)), list[tuple[Monomial, int]]()
        for atoms, c in self.terms:
            factors = tuple(map(new.__getitem__, atoms))
            if factors == atoms:
                terms.append((atoms, c))
            else:
                value = product(map(as_index, factors)) if factors[1:] else as_index(factors[0])
                terms += [(own, c * d) for own, d in value.terms]
        return _collect(terms)

    @cached_property
    def value(self) -> int | None:
        """The integer that this index always equals, if there is one."""
        return None if self.children else sum(c for _, c in self.terms)

    @cached_property
    def hint(self) -> int:
        """The value at the first iteration, with typical sizes. A length such as `n - 4` is at least 1."""
        value = sum(c * math.prod(atom.hint for atom in atoms) for atoms, c in self.terms)
        grows = not self.varies_with and any(atoms and c > 0 for atoms, c in self.terms)
        return max(value, 1) if grows else value

    @cached_property
    def interval(self) -> Interval:
        low: float = 0
        high: float = 0
        for atoms, coefficient in self.terms:
            ends: Sequence[float] = (coefficient, coefficient)
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in ends for b in atom.interval]
                ends = min(corners), max(corners)
            low, high = low + ends[0], high + ends[1]
        return low, high

    @_remembered
    def extreme(self, upper: bool) -> Index | None:
        """A bound in terms of sizes alone."""
        bounds = []
        for moving, factor in self._by_moving_part().items():
            positive = factor.interval[0] >= 0
            if moving and (len(moving) > 1 or not (positive or factor.interval[1] <= 0)):
                return None
            bound = moving[0].extreme(upper == positive) if moving else ONE
            if bound is None:
                return None
            bounds.append(bound * factor)
        return total(bounds)

    @cached_property
    def never_negative(self) -> bool:
        if self.interval[0] >= 0:
            return True
        bound = None if math.isfinite(sum(self.interval)) else self.extreme(False)
        return bound is not None and _holds_for_all_sizes(bound, _MOST_ELIMINATED)

    def within(self, limit: Index) -> bool:
        """Whether 0 <= self < limit is certain."""
        return self.never_negative and (limit - 1 - self).never_negative

    @_remembered
    def coefficient(self, axis: Atom) -> Index:
        """What multiplies `axis` itself, leaving aside its uses inside other atoms."""
        with_axis = ((list(atoms), c) for atoms, c in self.terms if axis in atoms)
        return _collect(((*a[: a.index(axis)], *a[a.index(axis) + 1 :]), c) for a, c in with_axis)

    @_remembered
    def stride(self, axis: Atom) -> Index | None:
        """The step per iteration of `axis`, or None where it is not uniform."""
        stride = self.coefficient(axis)
        nested = any(atom is not axis and axis in atom.varies_with for atom in self.children)
        return None if nested or axis in stride.children else stride

    @_remembered
    def exact_quotient(self, divisor: Index) -> Index | None:
        """`self / divisor` where the polynomials divide without remainder."""
        if not divisor.terms:
            return None
        lead_atoms, lead = max(divisor.terms, key=_degree)
        quotient, rest = ZERO, self
        while rest.terms:
            atoms, coefficient = max(rest.terms, key=_degree)
            left = list(atoms)
            for atom in lead_atoms:
                if atom not in left:
                    return None
                left.remove(atom)
            if coefficient % lead:
                return None
            step = Index(((tuple(left), coefficient // lead),))
            quotient, rest = quotient + step, rest - step * divisor
        return quotient

    def _by_moving_part(self) -> dict[Monomial, Index]:
        """The sizes that multiply each product of varying atoms."""
        parts: dict[Monomial, list[tuple[Monomial, int]]] = {}
        for atoms, coefficient in self.terms:
            sizes = tuple(atom for atom in atoms if not atom.varies_with)
            moving = tuple(atom for atom in atoms if atom.varies_with)
            parts.setdefault(moving, []).append((sizes, coefficient))
        return {moving: _collect(sizes) for moving, sizes in parts.items()}

    def multiples_of(self, divisor: Index) -> tuple[Index, Index]:
        """`(q, r)` with `self == q * divisor + r`, where `q` takes every term that divides."""
        quotient = ZERO
        for moving, factor in self._by_moving_part().items():
            share = factor.exact_quotient(divisor)
            if share is None:
                pieces = (Index((term,)).exact_quotient(divisor) for term in factor.terms)
                share = total(piece for piece in pieces if piece is not None)
                if not moving and divisor.value:
                    constant = dict(factor.terms).get((), 0)
                    share += constant // divisor.value if constant % divisor.value else 0
            quotient += share * Index(((moving, 1),))
        return quotient, self - quotient * divisor

    @_remembered
    def __add__(self, other: Index | int) -> Index:
        return _collect(self.terms + as_index(other).terms)

    @_remembered
    def __mul__(self, other: Index | int) -> Index:
        pairs = itertools.product(self.terms, as_index(other).terms)
        return _collect((tuple(sorted(x + y, key=_SERIAL)), c * d) for (x, c), (y, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    @_remembered
    def __sub__(self, other: Index | int) -> Index:
        return _collect([*self.terms, *((atoms, -c) for atoms, c in as_index(other).terms)])

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, other: Index | int) -> Index:
        return _divide(self, as_index(other))

    def __mod__(self, other: Index | int) -> Index:
        return self - (self // other) * other

    @_remembered
    def ceildiv(self, other: Index | int) -> Index:
        return (self + other - 1) // other

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        text = ""
        for atoms, c in sorted(self.terms, key=lambda t: (not t[0], -abs(t[1]), list(map(str, t[0])))):
            factors = [str(abs(c))] * (abs(c) != 1 or not atoms) + sorted(map(str, atoms))
            sign = (" - " if c < 0 else " + ") if text else "-" * (c < 0)
            text += sign + "*".join(factors)
        return text or "0"


def as_index(value: Index | Atom | int) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Atom):
        return value.index
    return _constant(int(value))


@_remembered
def _constant(value: int) -> Index:
    return Index((((), value),) if value else ())


def total(parts: Iterable[Index]) -> Index:
    return _collect(term for part in parts for term in part.terms)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors, start=ONE)


def least(first: Index | int, second: Index | int) -> Index:
    """A side stays if it is all that shows the minimum to be bounded, as 8 does beside `n % 8`."""
    a, b = as_index(first), as_index(second)
    for smaller, larger in ((a, b), (b, a)):
        hides_bound = math.isfinite(larger.interval[1]) and not math.isfinite(smaller.interval[1])
        if not hides_bound and (larger - smaller).never_negative:
            return smaller
    return Least(a, b).index


def greatest(first: Index | int, second: Index | int) -> Index:
    return -least(-as_index(first), -as_index(second))


def flatten(coordinates: Sequence[Index], shape: Sequence[Index]) -> Index:
    offset = ZERO
    for coordinate, extent in zip(coordinates, shape, strict=True):
        offset = offset * extent + coordinate
    return offset


def unflatten(offset: Index, shape: Sequence[Index]) -> list[Index]:
    """Row-major coordinates of an offset that lies inside `shape`."""
    coordinates = []
    for extent in reversed(shape[1:]):
        coordinates.append(offset % extent)
        offset //= extent
    return [offset, *reversed(coordinates)] if shape else []


@_remembered
def _holds_for_all_sizes(slack: Index, budget: int) -> bool:
    """Whether a polynomial of sizes is never negative. Quotients and minima are replaced by bounds.

    This shows that a window's last position, such as `2 * (n // 2 - 1) + 1`, lies inside its `n` elements.
    """
    if slack.interval[0] >= 0:
        return True
    compound = [atom for atom in slack.children if isinstance(atom, Quotient | Least)]
    if not compound or not budget or slack.interval[1] < 0:
        return False
    atom = max(compound, key=lambda each: (isinstance(each, Least), len(str(each)), str(each)))
    factor = slack.coefficient(atom)
    rest, rises = slack - factor * atom.index, factor.interval[0] >= 0
    if atom in factor.children or not (rises or factor.interval[1] <= 0):
        return False
    if isinstance(atom, Least):
        cases = (_holds_for_all_sizes(rest + factor * each, budget - 1) for each in (atom.first, atom.second))
        return all(cases) if rises else any(cases)
    if (divisor := atom.denominator.value) is None:
        return False
    # An integer that is above -1 is not negative, which makes up for some of what the rounding takes.
    scaled = divisor * rest + factor * (atom.numerator - rises * (divisor - 1))
    return _holds_for_all_sizes(scaled + divisor - 1, budget - 1)


def _grouped(index: Index) -> str:
    text = str(index)
    return f"({text})" if " " in text or "*" in text else text


def _degree(term: tuple[Monomial, int]) -> tuple[int, ...]:
    return len(term[0]), *map(_SERIAL, term[0])


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    return Index(tuple(sorted(filter(_COEFFICIENT, sums.items()), key=_degree)))


@_remembered
def _divide(numerator: Index, divisor: Index) -> Index:
    if divisor is ZERO:  # only an empty tensor has such a stride, and nothing reads it
        return ZERO
    if (divisor.value or 0) < 0:
        return -numerator // -divisor
    whole, rest = numerator.multiples_of(divisor)
    if rest is ZERO or rest.within(divisor):
        return whole
    if len(divisor.terms) > 1 and (rest - (nearest := _nearest_multiple(rest, divisor)) * divisor).within(
        divisor
    ):
        return whole + nearest
    if rest.value == -1:
        return whole - 1
    low, high = rest.interval
    if divisor.value and math.isfinite(high - low) and low // divisor.value == high // divisor.value:
        return whole + int(low // divisor.value)
    if divisor.value and (carried := _carries(rest, divisor.value)) is not ZERO:
        return whole + carried + (rest - carried * divisor) // divisor
    for factor in _common_factors(rest, divisor):
        coarse, fine = rest.multiples_of(factor)
        smaller = divisor.exact_quotient(factor)
        if smaller is not None and fine.within(factor):
            return whole + coarse // smaller
    inner = [atom for atom in rest.children if isinstance(atom, Quotient)]
    if len(inner) == 1 and rest.stride(inner[0]) is ONE:
        others = (rest - inner[0].index) * inner[0].denominator
        return whole + (inner[0].numerator + others) // (inner[0].denominator * divisor)
    return whole + Quotient(rest, divisor).index


def _nearest_multiple(numerator: Index, divisor: Index) -> Index:
    """The quotient by the divisor's leading term. It is `i` for `(2*n - 3) * i + j` over `2*n - 2`."""
    return numerator.multiples_of(Index((max(divisor.terms, key=_degree),)))[0]


def _carries(numerator: Index, divisor: int) -> Index:
    """The multiples of `divisor` that hide a digit's stride, as in `(1 - 1024 * 256) * i` over 256.

    They come from a remainder that was divided before its axis was split.
    """
    terms = []
    for atoms, coefficient in numerator.terms:
        residue = min(coefficient % divisor, coefficient % divisor - divisor, key=abs)
        hidden = abs(coefficient) > divisor or (coefficient < 0 < residue < -coefficient)
        if atoms and residue and hidden and divisor % residue == 0:
            terms.append((atoms, (coefficient - residue) // divisor))
    return _collect(terms)


def _common_factors(numerator: Index, divisor: Index) -> list[Index]:
    """Factors of `divisor` that also divide some stride of `numerator`, largest first."""
    content = math.gcd(*(c for _, c in divisor.terms))
    found = {as_index(math.gcd(content, c)): None for atoms, c in numerator.terms if atoms}
    if divisor.value is None:
        found[as_index(content)] = None  # a positive divisor is at least that
        found |= {f: None for moving, f in numerator._by_moving_part().items() if moving}
        if len(divisor.terms) == 1:  # `i // (n * n)` is 0 for an `i` below `n`
            found |= {atom.index: None for atom in divisor.children}
    usable = (f for f in found if f is not ONE and f is not divisor and f.interval[0] >= 0)
    return sorted(usable, key=lambda factor: -factor.hint)


ZERO, ONE = as_index(0), as_index(1)
