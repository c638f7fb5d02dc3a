"""Loop shapes that the CPU schedules share: nests, blocks, and vectors with masked tails."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import Store
from apollo_tvm.targets.cpu.codegen.functions import polynomials
from apollo_tvm.targets.cpu.codegen.lanes import Lane, lane_axis
from apollo_tvm.targets.cpu.hardware import Cpu
from relay_passes.classify import factors
from relay_passes.expr.index import ZERO, Axis, Index, as_index, least
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Lookup,
    Scalar,
    apply,
    bytes_of,
    combine,
    constant,
    fma,
    guarded,
    is_float,
    not_negative,
    select,
)
from relay_passes.expr.term import find, rewrite, substitute, walk

Point = Mapping[Axis, Index]


def blocks(writer: Writer, extent: Index, length: int) -> Iterator[tuple[Index, Index]]:
    """Start and length: inside a loop over the full blocks, then for the rest if there is any."""
    full = extent // length
    if full is not ZERO:
        with writer.loop(full) as block:
            yield block * length, as_index(length)
    rest = extent - full * length
    if rest.value is None:
        with writer.when(not_negative(rest - 1)):
            yield full * length, least(rest, length - 1)
    elif rest is not ZERO:
        yield full * length, rest


@dataclass(frozen=True)
class Vector:
    """Consecutive iterations of an axis, one in each lane where `mask` holds."""

    position: Index
    mask: Scalar
    lane: Lane

    def of(self, value: Scalar, axis: Axis, point: Point) -> Scalar:
        return guarded(substitute([value], {**point, axis: self.position})[0], self.mask, self.lane)

    def stores(self, stores: Sequence[Store], axis: Axis, point: Point) -> list[Store]:
        placed = substitute(stores, {**point, axis: self.position})
        if self.mask is TRUE:
            return placed
        safe = functools.partial(guarded, guard=self.mask, along=self.lane)
        return [type(s)(s.buffer, safe(s.offset), safe(s.value), self.mask & s.guard) for s in placed]


def vector_at(start: Index, remaining: Index, width: int) -> Vector:
    lane = lane_axis(width)
    return Vector(start + lane.index, not_negative(remaining - 1 - lane.index), lane)


def vectors(writer: Writer, extent: Index, width: int, unroll: int) -> Iterator[list[Vector]]:
    """Groups of vectors that cover `extent`, each yielded inside the loop that repeats it."""
    for start, length in blocks(writer, extent, width * unroll):
        if length.value is not None:
            yield [vector_at(start + at, length - at, width) for at in range(0, length.value, width)]
        else:
            with writer.loop(length.ceildiv(width)) as step:
                yield [vector_at(start + step * width, length - step * width, width)]


def width_for(extent: Index, cpu: Cpu, stores: Sequence[Store] = ()) -> int:
    """The machine's vector width, or a narrower one that still holds a short axis.

    More lanes fit if `stores` compute on narrow integers alone. AVX2 cannot mask those, so the
    extent must be fixed.
    """
    types = {term.dtype for term in walk(stores) if isinstance(term, Scalar | Buffer)}
    narrow = types and extent.value is not None and not find(stores, Lookup)
    most = cpu.lanes * max(4 // max(map(bytes_of, types)), 1) if narrow else cpu.lanes
    return next(width for width in (2, 4, 8, 16, 32, 64) if width >= min(extent.interval[1], most))


def unroll_for(work: int, cpu: Cpu) -> int:
    """Enough independent chains to hide latency, without a huge loop body."""
    if work > (15 if cpu.brief else 150):
        return 1
    return 2 if work > 60 else 4


def fold_values(op: str, values: Sequence[Scalar], total: Scalar | None = None) -> Scalar:
    """Combine values as a tree, or products as a chain of FMAs, and then with a running total.

    Keeping NaN in every `max` would take four instructions, so NaN is looked for once.
    """
    if op == "add" and is_float(values[0].dtype) and all(pairs := list(map(factors, values))):
        chain = functools.reduce(lambda rest, pair: fma(*pair, rest), filter(None, pairs[1:]), values[0])  # type: ignore[call-arg]
        return chain if total is None else total + chain
    if op not in ("max", "min") or not is_float(values[0].dtype):
        return combine(op, values) if total is None else apply(op, total, combine(op, values))
    quick = "clamp_low" if op == "max" else "clamp_high"
    result = combine(quick, values) if total is None else apply(quick, combine(quick, values), total)
    any_nan = combine("or", [apply("isnan", value) for value in values])
    return select(any_nan, constant(math.nan, result.dtype), result)


def emit(writer: Writer, stores: Sequence[Store], cpu: Cpu) -> None:
    """Assign, with transcendental functions as polynomials."""
    writer.assign(rewrite(stores, polynomials(cpu.avx512, cpu.has_fma)))


def exchanges(width: int, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The picks that swap every second block of `size` lanes of one vector with the others of the next."""
    upper = tuple(n + width - size if n & size else n for n in range(width))
    return upper, tuple(n + width if n & size else n + size for n in range(width))
