"""The scalar function of a stage: loads, arithmetic and folds.

Half types exist only in buffers; their values are float32. `max` and `min` keep NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from relay_passes.expr.index import Atom, Axis, Index, Interval, Size, as_index, greatest, least
from relay_passes.expr.term import T, Term, find, rewrite, substitute, walk

HALF_TYPES = ("float16", "bfloat16")
MATH_FUNCTIONS = frozenset(
    "exp exp2 exp10 log log2 log10 log1p erf tanh sigmoid sin cos tan asin acos atan atan2 "
    "sinh cosh asinh acosh atanh pow fmod hypot nextafter".split()
)
EXACT_FUNCTIONS = frozenset("sqrt fabs floor ceil trunc nearbyint copysign isnan fma".split())
_POLYNOMIALS = frozenset("exp decay log erf tanh sigmoid sin cos asin acos atan".split())
_PREDICATES = frozenset("lt le eq and or not isnan".split())


def value_type(stored: str) -> str:
    return "float32" if stored in HALF_TYPES else stored


def is_float(dtype: str) -> bool:
    return "float" in dtype


def bytes_of(dtype: str) -> int:
    return 2 if dtype in HALF_TYPES else np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Buffer(Term):
    """A tensor, seen as a flat row-major array."""

    name: str
    dtype: str
    size: Index

    def dependencies(self) -> frozenset[Term]:
        return frozenset([self])

    @property
    def byte_count(self) -> int:
        return self.size.hint * bytes_of(self.dtype)


@dataclass(frozen=True, eq=False)
class Weight(Buffer):
    """A buffer whose contents are the same in every call."""


@dataclass(frozen=True, eq=False)
class Parameter(Weight):
    """One whose contents are not known while compiling."""


class Scalar(Term):
    dtype: str

    def _like(self, other: Scalar | float) -> Scalar:
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    def __add__(self, other: Scalar | float) -> Scalar:
        return apply("add", self, self._like(other))

    def __sub__(self, other: Scalar | float) -> Scalar:
        return apply("sub", self, self._like(other))

    def __mul__(self, other: Scalar | float) -> Scalar:
        return apply("mul", self, self._like(other))

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return apply("div", self, self._like(other))

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Scalar:
        return self._like(other) - self

    def __rtruediv__(self, other: float) -> Scalar:
        return self._like(other) / self

    def __neg__(self) -> Scalar:
        return self * -1

    def __lt__(self, other: Scalar | float) -> Scalar:
        return apply("lt", self, self._like(other))

    def __le__(self, other: Scalar | float) -> Scalar:
        return apply("le", self, self._like(other))

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self._like(other) < self

    def __ge__(self, other: Scalar | float) -> Scalar:
        return self._like(other) <= self

    def __and__(self, other: Scalar) -> Scalar:
        return apply("and", self, other)

    def __invert__(self) -> Scalar:
        return apply("not", self)


@dataclass(frozen=True, eq=False)
class Constant(Scalar):
    dtype: str
    bits: bytes  # not a number, so that -0.0 differs from 0.0 and NaN equals itself

    @cached_property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype)[0].item()


@dataclass(frozen=True, eq=False)
class Passed(Scalar):
    """A number that is fixed for each launch, and lies from `low` to `high`. A kernel reads `table[place]`.

    Schedules take it for a constant, so the table is no child of it.
    """

    dtype: str
    table: Weight
    place: int
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class IndexValue(Scalar):
    """An index used as a number."""

    dtype: str
    index: Index

    @property
    def children(self) -> Sequence[Term]:
        return (self.index,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return index_value(children[0], self.dtype)


@dataclass(frozen=True, eq=False)
class NotNegative(Scalar):
    """The condition `index >= 0`."""

    index: Index
    dtype = "bool"

    @property
    def children(self) -> Sequence[Term]:
        return (self.index,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return not_negative(children[0])


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """`buffer[offset]`. Where `guard` is false, memory is not touched and the value is junk."""

    buffer: Buffer
    offset: Index
    guard: Scalar

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return value_type(self.buffer.dtype)

    @property
    def children(self) -> Sequence[Term]:
        return self.buffer, self.offset, self.guard

    def rebuild(self, children: Sequence[Any]) -> Term:
        return load(*children)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    dtype: str
    op: str
    operands: tuple[Scalar, ...]

    @property
    def children(self) -> Sequence[Term]:
        return self.operands

    def rebuild(self, children: Sequence[Any]) -> Term:
        if self.op == "cast":
            return cast(children[0], self.dtype)
        if self.op.startswith("round_"):
            return cast(children[0], self.op.removeprefix("round_"))
        return apply(self.op, *children, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Fold(Scalar):
    """`operand` combined by `op` over all the reduced axes of its stage."""

    op: str
    operand: Scalar

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.operand.dtype

    @property
    def children(self) -> Sequence[Term]:
        return (self.operand,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Fold(self.op, children[0])

    def dependencies(self) -> frozenset[Term]:
        return self.operand.varies_with | {FOLDED}

    @property
    def identity(self) -> Scalar:
        if self.op in ("add", "or", "mul", "and"):
            return constant(self.op in ("mul", "and"), self.dtype)
        if self.dtype == "bool":
            return constant(self.op == "min", self.dtype)
        if is_float(self.dtype):
            return constant(math.inf if self.op == "min" else -math.inf, self.dtype)
        limits = np.iinfo(self.dtype)
        return constant(limits.max if self.op == "min" else limits.min, self.dtype)


FOLDED = Term()
"""In `varies_with` of everything that is computed from a fold."""


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """A computed coordinate, as in a gather. Outside `[0, limit)` it is an error at run time."""

    value: Scalar
    limit: Index
    guard: Scalar

    @property
    def children(self) -> Sequence[Term]:
        return self.value, self.limit, self.guard

    def rebuild(self, children: Sequence[Any]) -> Term:
        """It stays an atom if it must still be checked, so that `guarded` finds it."""
        rebuilt = coordinate(*children)
        return rebuilt if rebuilt is index_of(children[0]) else rebuilt.children[0]

    def dependencies(self) -> frozenset[Term]:
        return super().dependencies() or frozenset([self])

    @property
    def interval(self) -> Interval:
        return 0, max(self.limit.interval[1] - 1, 0)

    def extreme(self, upper: bool) -> Index | None:
        return (self.limit - 1).extreme(True) if upper else as_index(0)

    @property
    def hint(self) -> int:
        return 0

    def __str__(self) -> str:
        sources = (term.name for term in self.varies_with if isinstance(term, Buffer))
        return f"lookup({', '.join(sorted(sources))})"


@dataclass(frozen=True, eq=False)
class Checked(Scalar):
    """`value`, unless `holds` is false where `guard` is true. The call then fails with the `complaint`."""

    value: Scalar
    holds: Scalar
    guard: Scalar
    complaint: str

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.value, self.holds, self.guard

    def rebuild(self, children: Sequence[Any]) -> Term:
        return checked(children[0], children[1], children[2], self.complaint)


@dataclass(frozen=True, eq=False)
class Resummed(Scalar):
    """`value` where that is finite, and elsewhere the sum of `summand` over `axes`.

    The sum is almost never taken, so it must not steer the choice of loops and tiles. `summand` is therefore
    no child: it is written in terms of `parameters`, for which the `arguments` stand. Its tensors must be
    whole and in memory. Where `guard` is false they are not read.
    """

    value: Scalar
    guard: Scalar
    arguments: tuple[Term, ...]
    parameters: tuple[Term, ...]
    axes: tuple[Axis, ...]
    summand: Scalar

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> Sequence[Term]:
        return self.value, self.guard, *self.arguments

    def rebuild(self, children: Sequence[Any]) -> Term:
        value, guard, *arguments = children
        return Resummed(value, guard, tuple(arguments), self.parameters, self.axes, self.summand)

    def summand_at(self, point: Sequence[Index]) -> Scalar:
        """One term of the sum, over the real tensors."""
        meanings = zip((*self.parameters, *self.axes), (*self.arguments, *point), strict=True)
        return guarded(substitute([self.summand], dict(meanings))[0], self.guard)


def checked(value: Scalar, holds: Scalar, guard: Scalar, complaint: str) -> Scalar:
    return value if holds is TRUE or guard is FALSE else Checked(value, holds, guard, complaint)


def resummed(value: Scalar, summand: Scalar, axes: Sequence[Axis], guard: Scalar) -> Scalar:
    free = [t for t in walk([summand]) if isinstance(t, Buffer | Axis | Size) and t not in axes]
    arguments = (each.index if isinstance(each, Atom) else each for each in free)
    return Resummed(value, guard, tuple(arguments), tuple(free), tuple(axes), summand)


def consulted_by(roots: Sequence[Term]) -> list[Buffer]:
    """The tensors that a sum reads if it is taken again."""
    arguments = (each for term in find(roots, Resummed) for each in term.arguments)
    return list(dict.fromkeys(each for each in arguments if isinstance(each, Buffer)))


def without_rare_cases(term: Term) -> Term:
    """For `rewrite`. It leaves what is computed when every check passes and every value is finite."""
    return term.value if isinstance(term, Checked | Resummed) else term


def constant(value: Any, dtype: str) -> Scalar:
    dtype = value_type(dtype)
    with np.errstate(over="ignore"):
        return Constant(dtype, np.array(value).astype(dtype).tobytes())


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def index_value(index: Index, dtype: str = "int64") -> Scalar:
    return IndexValue(dtype, index) if index.value is None else constant(index.value, dtype)


def not_negative(index: Index) -> Scalar:
    if index.never_negative:
        return TRUE
    return FALSE if (-1 - index).never_negative else NotNegative(index)


def load(buffer: Buffer, offset: Index, guard: Scalar = TRUE) -> Scalar:
    if guard is FALSE or buffer.size.value == 0:
        return constant(0, buffer.dtype)
    return Load(buffer, offset, guard)


def index_of(value: Scalar) -> Index | None:
    """The index that an integer value equals, if it is one."""
    if isinstance(value, IndexValue):
        return value.index
    if isinstance(value, Constant) and value.dtype in ("int32", "int64"):
        return as_index(value.value)
    return None


def coordinate(value: Scalar, limit: Index, guard: Scalar) -> Index:
    """A computed position on an axis of length `limit`, checked unless it is surely inside."""
    index = index_of(value)
    if index is not None and index.within(limit):
        return index
    return Lookup(cast(value, "int64"), limit, guard).index


def guarded(value: T, guard: Scalar, along: Term | None = None) -> T:
    """`value`, made safe where `guard` is false; with `along`, only what varies with that axis."""
    if guard is TRUE:
        return value

    def protect(term: Term) -> Term:
        if along is not None and along not in term.varies_with:
            return term
        if isinstance(term, Load):
            return load(term.buffer, term.offset, guard & term.guard)
        if isinstance(term, Lookup):
            return Lookup(term.value, term.limit, guard & term.guard)
        if isinstance(term, Checked):
            return checked(term.value, term.holds, guard & term.guard, term.complaint)
        if isinstance(term, Resummed):
            return term.rebuild([term.value, guard & term.guard, *term.arguments])
        return term

    return rewrite([value], protect)[0]


def cast(value: Scalar, dtype: str) -> Scalar:
    if dtype in HALF_TYPES:
        return (
            value
            if is_exact_in(value, dtype)
            else Apply("float32", f"round_{dtype}", (cast(value, "float32"),))
        )
    if value.dtype == dtype:
        return value
    if isinstance(value, Constant) and not is_float(value.dtype):
        return constant(value.value, dtype)
    if isinstance(value, IndexValue) and dtype == "int64":
        return IndexValue(dtype, value.index)
    return Apply(dtype, "cast", (value,))


def is_exact_in(value: Scalar, half: str) -> bool:
    """Whether rounding to a half type would surely change nothing."""
    choices = walk([value], lambda term: isinstance(term, Apply) and term.op == "select")
    return value.dtype == "float32" and all(
        term.op in ("select", f"round_{half}")
        if isinstance(term, Apply)
        else (isinstance(term, Load) and term.buffer.dtype == half) or term is constant(0, half)
        for term in choices
        if isinstance(term, Scalar) and term.dtype != "bool"
    )


def fma(a: Scalar, b: Scalar | float, c: Scalar | float) -> Scalar:
    return apply("fma", a, a._like(b), a._like(c)) if is_float(a.dtype) else a * b + c


def shift(op: str, value: Scalar, places: Scalar) -> Scalar:
    """As in NumPy, all bits leave if `places` is negative or past the width. LLVM leaves that undefined."""
    bits = 8 * bytes_of(value.dtype)
    bound = places.operands[1] if isinstance(places, Apply) and places.op == "bitwise_and" else places
    if isinstance(bound, Constant) and 0 <= bound.value < bits:
        return apply(op, value, places)
    last = constant(bits - 1, places.dtype)
    within = apply("bitwise_and", places, last)
    signed = op == "shift_right" and not value.dtype.startswith("u")
    emptied = apply(op, value, last) if signed else constant(0, value.dtype)
    return select(apply("eq", within, places), apply(op, value, within), emptied)


def combine(op: str, values: Sequence[Scalar]) -> Scalar:
    """A balanced tree, which is both more accurate and more parallel than a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return apply(op, combine(op, values[:half]), combine(op, values[half:]))


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    return apply("select", condition, if_true, if_false)


def apply(op: str, *operands: Scalar, dtype: str | None = None) -> Scalar:
    """`op(*operands)`, simplified only in ways that hold for NaN, infinities and -0.0."""
    dtype = dtype or ("bool" if op in _PREDICATES else operands[-1].dtype)
    simpler = _logic(op, operands) or _index_arithmetic(op, operands) or _power(op, operands)
    return simpler or Apply(dtype, op, operands)


def _logic(op: str, operands: Sequence[Scalar]) -> Scalar | None:
    first = operands[0]
    if op == "select" and (isinstance(first, Constant) or operands[1] is operands[2]):
        return operands[1] if first is TRUE else operands[2]
    if op == "not" and isinstance(first, Constant):
        return FALSE if first is TRUE else TRUE
    if op == "not" and isinstance(first, NotNegative):
        return not_negative(-1 - first.index)
    if op in ("and", "or"):
        neutral = TRUE if op == "and" else FALSE
        for this, other in (operands, operands[::-1]):
            if isinstance(this, Constant) or this is other:
                return other if this is neutral else this
    return None


def _index_arithmetic(op: str, operands: Sequence[Scalar]) -> Scalar | None:
    if len(operands) != 2:
        return None
    a, b = map(index_of, operands)
    if a is None or b is None:
        return None
    if op in ("lt", "le"):
        return not_negative(b - a - (op == "lt"))
    if op == "eq":
        return not_negative(a - b) & not_negative(b - a)
    divides = b.value != 0 and b.never_negative and not b.varies_with
    if divides and op in ("div", "mod") and a.never_negative:
        op = "floor" + op
    divides = divides or (op.startswith("floor") and bool(b.value))
    results = {
        "add": lambda: a + b,
        "sub": lambda: a - b,
        "mul": lambda: a * b,
        "min": lambda: least(a, b),
        "max": lambda: greatest(a, b),
        **({"floordiv": lambda: a // b, "floormod": lambda: a % b} if divides else {}),
    }
    return index_value(results[op](), operands[0].dtype) if op in results else None


def _power(op: str, operands: Sequence[Scalar]) -> Scalar | None:
    if op != "pow" or not isinstance(operands[1], Constant) or operands[1].value not in (1, 2, 3, 4):
        return None
    result = operands[0]
    for _ in range(int(operands[1].value) - 1):
        result *= operands[0]
    return result


def work(values: Sequence[Scalar]) -> int:
    """Roughly how many vector instructions one evaluation of `values` takes."""
    return _work(tuple(values))


@lru_cache(maxsize=1024)
def _work(values: tuple[Scalar, ...]) -> int:
    return sum(map(own_work, walk(values)))


def own_work(term: Term) -> int:
    """Without its operands'."""
    if not isinstance(term, Apply):
        return int(isinstance(term, Fold))
    if term.op in _POLYNOMIALS:
        return 18
    if term.op in MATH_FUNCTIONS:
        return 200  # a library call for each lane
    return 6 if term.op in ("div", "sqrt", "mod", "floordiv", "floormod") else 1
