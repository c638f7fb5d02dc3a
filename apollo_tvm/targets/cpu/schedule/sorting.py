"""A bitonic sorting network on vectors of 64-bit keys. It has no branch that depends on a key.

Each merge first compares a run with the next one reversed. So all comparisons put the greater key first, and
those with a place past the end can be left out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import store
from apollo_tvm.mdh.scatter import stored_index
from apollo_tvm.targets.cpu.codegen.lanes import Permute, lane_axis
from relay_passes.expr.index import ONE, ZERO, Index, as_index, greatest, least
from relay_passes.expr.scalar import Buffer, Scalar, apply, constant, index_value, load, not_negative

WIDTH = 8  # keys in a vector
LEAST_KEY = constant(-(1 << 63), "int64")
_MOST_DOUBLINGS = 32
_SORTING, _MERGING = (1, 3, 1, 7, 2, 1), (4, 2, 1)
"""Within a vector, each step compares lane `n` with lane `n ^ mask`."""


def sort_falling(writer: Writer, keys: Buffer, count: Index) -> None:
    """Sort the first `count` keys. The buffer has room for a vector more, which is overwritten."""
    lane, most = lane_axis(WIDTH).index, keys.size // WIDTH + 1
    writer.assign([store(keys, count + lane, LEAST_KEY)])
    vectors = writer.let("vectors", count.ceildiv(WIDTH), most)
    _within_vectors(writer, keys, vectors, _SORTING)
    run, gap = (writer.scratch(name, "int64", 1) for name in ("run", "gap"))
    writer.assign([store(run, ZERO, index_value(ONE))])
    with _while_between(writer, run, vectors, most) as length:
        _across_vectors(writer, keys, vectors, length, reverses=True)
        writer.assign([store(gap, ZERO, index_value(length // 2))])
        with _while_between(writer, gap, length, most) as distance:
            _across_vectors(writer, keys, vectors, distance, reverses=False)
            writer.assign([store(gap, ZERO, index_value(distance // 2))])
        _within_vectors(writer, keys, vectors, _MERGING)
        writer.assign([store(run, ZERO, index_value(2 * length))])


@contextmanager
def _while_between(writer: Writer, counter: Buffer, limit: Index, most: Index) -> Iterator[Index]:
    """While a counter that doubles or halves is above 0 and below `limit`."""
    turns = int(min(most.interval[1], 1 << _MOST_DOUBLINGS)).bit_length()
    with writer.loop(as_index(turns), kind=tirx.ForKind.SERIAL):
        value = writer.let("counter", stored_index(counter, ZERO, 2 * most), 2 * most)
        with writer.when(not_negative(value - 1) & not_negative(limit - 1 - value)):
            yield value


def _within_vectors(writer: Writer, keys: Buffer, vectors: Index, masks: tuple[int, ...]) -> None:
    with writer.loop(vectors, kind=tirx.ForKind.SERIAL) as vector:
        at = vector * WIDTH + lane_axis(WIDTH).index
        value: Scalar = load(keys, at)
        for mask in masks:
            other = _swapped(value, mask)
            picks = tuple(n if n < n ^ mask else n + WIDTH for n in range(WIDTH))
            value = Permute(apply("max", value, other), apply("min", value, other), picks)
        writer.assign([store(keys, at, value)])


def _across_vectors(writer: Writer, keys: Buffer, vectors: Index, distance: Index, reverses: bool) -> None:
    with writer.loop(vectors.ceildiv(2 * distance), kind=tirx.ForKind.SERIAL) as block:
        middle = (2 * block + 1) * distance
        with writer.loop(least(distance, greatest(vectors - middle, 0)), kind=tirx.ForKind.SERIAL) as n:
            places = middle - 1 - n if reverses else middle - distance + n, middle + n
            first, second = (each * WIDTH + lane_axis(WIDTH).index for each in places)
            mask = (WIDTH - 1) * reverses
            pair = load(keys, first), _swapped(load(keys, second), mask)
            lesser = _swapped(apply("min", *pair), mask)
            writer.assign([store(keys, first, apply("max", *pair)), store(keys, second, lesser)])


def _swapped(vector: Scalar, mask: int) -> Scalar:
    return Permute(vector, vector, tuple(n ^ mask for n in range(WIDTH))) if mask else vector
