"""TIR for loads and stores: contiguous, strided or scattered, each with or without a mask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.codegen.instructions import (
    Expr,
    Name,
    fenced,
    lanes,
    number,
    split_type,
    spread,
    vector_type,
)
from relay_passes.expr.scalar import bytes_of, is_float

WIDEST_STRIDE = 4  # up to here, loading the gaps too beats a gather


@dataclass(frozen=True)
class Access:
    buffer: Any
    prefix: tuple[Expr, ...]
    """The row, for a buffer that is laid out by tile."""
    offset: Expr
    """That of the first lane if `stride` is known; otherwise one for each lane."""
    stride: int | None
    width: int
    mask: Expr | None
    live: range | None = None
    """The lanes in which the mask holds, if an access is to do without it."""
    place: int | None = None
    """Where each lane's element lies in its group of `stride`, if the buffer is made of whole groups."""

    def _ramp(self, stride: int, width: int, start: int = 0) -> list[Expr]:
        first = tirx.Add(self.offset, number(start, "int64")) if start else self.offset
        return [*self.prefix, tirx.Ramp(first, number(stride, "int64"), width) if width > 1 else first]

    def _offsets(self) -> Expr:
        if self.width == 1 or self.stride is None:
            return spread(self.offset, self.width)
        return self._ramp(self.stride, self.width)[-1]

    def load(self, name: Name) -> Expr:
        dtype = str(self.buffer.dtype)
        if self.width == 1:
            value = tirx.BufferLoad(self.buffer, [*self.prefix, self.offset])
            return value if self.mask is None else tirx.if_then_else(self.mask, value, number(0, dtype))
        if self.stride == 1 and self.mask is None:
            return tirx.BufferLoad(self.buffer, self._ramp(1, self.width))
        if self.stride == 1 and self.live is not None and tvm.DataType(dtype).bits < 32:
            return self._from_both_ends(self.live)
        if self.stride is not None and 0 < self.stride <= WIDEST_STRIDE:
            if self.mask is None and self.stride <= self.width:
                return self._with_gaps(self.stride)
            wide = self.width * self.stride
            mask = number(True, "bool", self.width) if self.mask is None else self.mask
            picks = [self.width if n % self.stride else n // self.stride for n in range(wide)]
            if self.stride > 1:
                mask = tirx.Shuffle([mask, *[number(False, "bool", self.width)] * (self.stride - 1)], picks)
            value = tirx.op.masked_load(vector_type(dtype, wide), self.buffer, *self._ramp(1, wide), mask)
            # The skipped lanes would be poison to LLVM, which spreads even through `false and x`.
            value = tirx.Select(mask, value, number(0, dtype, wide))
            return value if self.stride == 1 else lanes(name(value), range(0, wide, self.stride))
        offsets = self._offsets()
        if self.mask is not None:
            offsets = name(tirx.Select(self.mask, offsets, number(0, "int64", self.width)))
        return tirx.BufferLoad(self.buffer, [*self.prefix, offsets])

    def _from_both_ends(self, live: range) -> Expr:
        """Two plain loads, since LLVM would mask narrow elements one by one. Idle lanes repeat a live one."""
        count = 1 << len(live).bit_length() - 1
        parts = [
            tirx.BufferLoad(self.buffer, self._ramp(1, count, at)) for at in (live.start, live.stop - count)
        ]
        parts *= -(-self.width // (2 * count))  # TVM picks no more lanes than it is given
        picks = [*range(count), *range(3 * count - len(live), 2 * count)]
        return tirx.Shuffle(parts, [picks[n - live.start] if n in live else 0 for n in range(self.width)])

    def _with_gaps(self, stride: int) -> Expr:
        """Neighbouring taps share the loads of whole groups. Otherwise the last one ends with the lanes."""
        width, picks = self.width, range(0, self.width * stride, stride)
        if self.place is not None:
            groups = tirx.BufferLoad(self.buffer, self._ramp(1, width * stride, -self.place))
            return lanes(groups, [n + self.place for n in picks])
        whole = width * (stride - 1)
        starts = [*range(0, whole, width), whole - stride + 1]
        parts = [tirx.BufferLoad(self.buffer, self._ramp(1, width, start)) for start in starts]
        return tirx.Shuffle(parts, [n if n < whole else n + stride - 1 for n in picks])

    def store(self, value: Expr, name: Name) -> list[tirx.Stmt]:
        value = spread(value, self.width)
        if self.mask is None:
            return [tirx.BufferStore(self.buffer, value, [*self.prefix, self._offsets()])]
        if self.stride == 1 and self.live is not None:
            return self._overlapping(name(value), self.live)
        if self.stride == 1 and self.width > 1 and (safe := _safe_to_mask(value)) is not None:
            place = self._ramp(1, self.width)
            return [tirx.Evaluate(tirx.op.masked_store(self.buffer, safe, *place, self.mask))]
        vectors = [self.mask, name(value), name(self._offsets())]
        statements = []
        for lane in range(self.width):
            mask, element, offset = (lanes(v, [lane]) if split_type(v)[1] > 1 else v for v in vectors)
            statements.append(
                tirx.IfThenElse(mask, tirx.BufferStore(self.buffer, element, [*self.prefix, offset]), None)
            )
        return statements

    def _overlapping(self, value: Expr, live: range) -> list[tirx.Stmt]:
        """One plain store from each end."""
        count = 1 << len(live).bit_length() - 1
        return [
            tirx.BufferStore(self.buffer, lanes(value, range(at, at + count)), self._ramp(1, count, at))
            for at in sorted({live.start, live.stop - count})
        ]


def _safe_to_mask(value: Expr) -> Expr | None:
    """LLVM merges an integer's narrowing into a masked store, and stores a lone live lane at its old width.

    A fence prevents that, but a vector of less than a word cannot have one.
    """
    dtype, width = split_type(value)
    if is_float(dtype) or bytes_of(dtype) == 8:
        return value
    return None if width * bytes_of(dtype) % 4 else fenced(value)
