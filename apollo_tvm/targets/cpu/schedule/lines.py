"""Top-k, and running totals."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.form import Mdh, store
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.mdh.scatter import stored_index
from apollo_tvm.targets.cpu.codegen.functions.steps import seen_as, shifted
from apollo_tvm.targets.cpu.codegen.lanes import AcrossLanes, lane_axis
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.loops import vector_at
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.sorting import LEAST_KEY, WIDTH, sort_falling
from relay_passes.expr.index import ZERO, Axis, Index, as_index, greatest, least
from relay_passes.expr.scalar import (
    FALSE,
    TRUE,
    Buffer,
    Fold,
    Scalar,
    apply,
    cast,
    constant,
    coordinate,
    index_value,
    is_float,
    load,
    not_negative,
    select,
    value_type,
)
from relay_passes.nodes import LARGEST, PRODUCT, SUM

CHUNK = 16  # elements that are compared with the threshold at once
WIDEST_STRIP = 2048  # columns; cores that shared a page would each prefetch what the other writes
_POSITIONS = 1 << 32  # that the low half of a key can tell apart
_HIGHEST = (1 << 31) - 1


def write_lines(writer: Writer, lines: Lines, cpu: Cpu) -> None:
    if lines.op in (SUM, PRODUCT):
        _running_totals(writer, lines, cpu)
        return
    for needed, limit in ((lines.count, lines.length + 1), (lines.length, as_index(_POSITIONS))):
        writer.value(coordinate(index_value(needed), limit, TRUE))  # an error, unless it is below
    fits = as_index(1) if lines.length.value else least(greatest(lines.length + 1 - lines.count, 0), 1)
    count, together = lines.outer * lines.inner * fits, max(cpu.tile_elements // max(lines.length.hint, 1), 1)
    with writer.loop(count.ceildiv(together), "tile", kind=tirx.ForKind.PARALLEL) as tile:
        ranking = _Ranking.of(writer, lines)
        with writer.loop(least(together, count - tile * together), "line", kind=tirx.ForKind.SERIAL) as n:
            ranking.write(tile * together + n)


def _running_totals(writer: Writer, lines: Lines, cpu: Cpu) -> None:
    """parallel plane and strip of columns:  for row:  totals += x[row, strip];  out[row, strip] = totals"""
    parts = max(-(-lines.inner.hint // WIDEST_STRIP), 1)
    width = -(-lines.inner.hint // (parts * CHUNK)) * CHUNK
    strips, (result,), dtype = lines.inner.ceildiv(width), lines.results, value_type(lines.results[0].dtype)
    if lines.op == SUM and dtype == "float32":  # as in PyTorch, or a long line would lose its small terms
        dtype = "float64"
    with writer.loop(lines.outer * strips, "tile", kind=tirx.ForKind.PARALLEL) as tile:
        first = writer.let("strip", tile % strips, strips) * width
        column = Axis(
            "column", as_index(width) if strips * width is lines.inner else least(width, lines.inner - first)
        )
        totals = writer.scratch("totals", dtype, width)
        pointwise(
            writer,
            Mdh((column,), (), (store(totals, column.index, constant(lines.op == PRODUCT, dtype)),)),
            cpu,
        )
        with writer.loop(lines.length) as row:
            at = (tile // strips * lines.length + row) * lines.inner + first + column.index
            value = cast(cast(load(lines.source, at), result.dtype), dtype)
            total = apply("add" if lines.op == SUM else "mul", load(totals, column.index), value)
            pointwise(
                writer,
                Mdh(
                    (column,),
                    (),
                    (
                        store(totals, column.index, total),
                        store(result, at, cast(total, value_type(result.dtype))),
                    ),
                ),
                cpu,
            )


@dataclass(frozen=True)
class _Ranking:
    """Gather the elements that beat the k-th best so far, and sort them whenever there are 2k.

    A key is the element's rank among all numbers, and below that its position, so no two are equal.
    """

    writer: Writer
    lines: Lines
    room: Index
    keys: Buffer
    state: Buffer
    bar: Buffer
    """The k-th best value so far."""

    _HELD, _THRESHOLD = map(as_index, range(2))

    @staticmethod
    def of(writer: Writer, lines: Lines) -> _Ranking:
        room = least(lines.length, 2 * lines.count + CHUNK) + 1
        keys, state = writer.scratch("keys", "int64", room + WIDTH), writer.scratch("state", "int64", 2)
        return _Ranking(writer, lines, room, keys, state, writer.scratch("bar", lines.source.dtype, 1))

    def write(self, line: Index) -> None:
        writer, s = self.writer, self.lines
        start = line // s.inner * s.length * s.inner + line % s.inner
        self._set({self._HELD: ZERO, self._THRESHOLD: LEAST_KEY})
        worst = Fold("max" if s.op == LARGEST else "min", load(self.bar, ZERO)).identity
        writer.assign([store(self.bar, ZERO, worst)])
        if (s.count.value or CHUNK) < CHUNK and (s.length.value or 0) >= 4 * CHUNK and s.inner.value == 1:
            self._raise_bar(start)
        with writer.loop(chunks := s.length.ceildiv(CHUNK)) as chunk:
            self._gather(start, chunk * CHUNK)
            full = load(self.state, self._HELD) >= index_value(2 * s.count)
            with writer.when(apply("or", full, not_negative(chunk + 1 - chunks))):
                sort_falling(writer, self.keys, self._held())
                last = load(self.keys, s.count - 1)
                writer.assign([store(self.bar, ZERO, self._element(start, last)[0])])
                self._set({self._HELD: s.count, self._THRESHOLD: last})
        with writer.loop(s.count) as n:
            value, position = self._element(start, load(self.keys, n))
            at = (line // s.inner * s.count + n) * s.inner + line % s.inner
            writer.assign([store(s.results[0], at, value), store(s.results[1], at, position)])

    def _raise_bar(self, start: Index) -> None:
        """If k lanes each meet an element as good as x, nothing worse than x is among the best k."""
        writer, s, largest = self.writer, self.lines, self.lines.op == LARGEST
        tops, lane = writer.scratch("tops", s.source.dtype, CHUNK), lane_axis(CHUNK).index
        writer.assign([store(tops, lane, load(s.source, start + lane))])
        with writer.loop(s.length // CHUNK) as chunk:
            x = load(s.source, start + chunk * CHUNK + lane)
            writer.assign([store(tops, lane, apply("max" if largest else "min", load(tops, lane), x))])
        with writer.loop(as_index(CHUNK), kind=tirx.ForKind.SERIAL) as n:
            top, others, bar = load(tops, n), load(tops, lane), load(self.bar, ZERO)
            as_good = AcrossLanes("add", cast(others >= top if largest else others <= top, "int32"))
            better = top > bar if largest else top < bar
            with writer.when(apply("and", as_good >= cast(index_value(s.count), "int32"), better)):
                writer.assign([store(self.bar, ZERO, top)])
                self._set({self._THRESHOLD: shifted("shift_left", cast(self._rank(top), "int64"), 32) - 1})

    def _element(self, start: Index, key: Scalar) -> tuple[Scalar, Scalar]:
        s = self.lines
        position = apply("bitwise_and", apply("bitwise_not", key), constant(_POSITIONS - 1, "int64"))
        return load(s.source, start + coordinate(position, s.length, FALSE) * s.inner), position

    def _gather(self, start: Index, first: Index) -> None:
        writer, s = self.writer, self.lines
        along = Axis("along", s.length)
        x, bar = load(s.source, start + along.index * s.inner), load(self.bar, ZERO)
        whole = vector_at(least(first, greatest(s.length - CHUNK, 0)), s.length, CHUNK)
        with writer.when(AcrossLanes("or", whole.of(~(x < bar if s.op == LARGEST else x > bar), along, {}))):
            vector, ranks = vector_at(first, s.length - first, CHUNK), writer.scratch("ranks", "int32", CHUNK)
            writer.assign([store(ranks, vector.lane.index, vector.of(self._rank(x), along, {}))])
            with writer.loop(least(CHUNK, s.length - first)) as n:
                high = shifted("shift_left", cast(load(ranks, n), "int64"), 32)
                key = apply("bitwise_or", high, index_value(_POSITIONS - 1 - first - n))
                held = load(self.state, self._HELD) + cast(key > load(self.state, self._THRESHOLD), "int64")
                slot = stored_index(self.state, self._HELD, self.room)
                writer.assign([store(self.keys, slot, key), store(self.state, self._HELD, held)])

    def _rank(self, x: Scalar) -> Scalar:
        if is_float(x.dtype):
            bits = seen_as(x + 0, "int32")  # the sum makes -0 equal to 0
            flips = apply("bitwise_and", shifted("shift_right", bits, 31), constant(_HIGHEST, "int32"))
            x = select(apply("isnan", x), constant(_HIGHEST, "int32"), apply("bitwise_xor", bits, flips))
        return x if self.lines.op == LARGEST else apply("bitwise_not", x)

    def _held(self) -> Index:
        return self.writer.let("held", stored_index(self.state, self._HELD, self.room), self.room)

    def _set(self, values: dict[Index, Index | Scalar]) -> None:
        self.writer.assign(
            [store(self.state, at, index_value(v) if isinstance(v, Index) else v) for at, v in values.items()]
        )
