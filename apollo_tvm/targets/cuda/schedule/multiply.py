"""The two ways in which a block multiplies operands that lie in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from apollo_tvm.mdh.form import store
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter
from apollo_tvm.targets.cuda.schedule.operands import Staged
from apollo_tvm.targets.cuda.schedule.parameters import Panel
from apollo_tvm.targets.cuda.schedule.spread import unrolled_loop
from apollo_tvm.targets.cuda.tensor_cores import FRAGMENT, Mma
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.scalar import Buffer, fma, load


@dataclass(frozen=True)
class Cells:
    """`count` neighbouring sums of a thread, from `slot` on, and where in the panel they lie."""

    slot: Index
    row: Index
    column: Index
    count: int


@dataclass(frozen=True)
class Multiplier:
    writer: CudaWriter
    panel: Panel

    def _place(self, unit: Index) -> list[Index]:
        """The slice, row and column of a thread or a warp."""
        p = self.panel
        counts = p.slices, p.rows // p.unit_rows, p.columns // p.unit_columns
        return self.writer.digits(unit, counts)


class ByThreads(Multiplier):
    """for k:  sums[rows, columns] += left[k, rows] * right[k, columns]

    A thread's rows and columns come in fours, so that a warp's 128-bit loads are contiguous.
    """

    @property
    def sum_count(self) -> int:
        return self.panel.unit_rows * self.panel.unit_columns

    def add(self, sums: Buffer, thread: Index, stage: Index, left: Staged, right: Staged) -> None:
        p = self.panel
        part, down, across = self._place(thread)
        with unrolled_loop(self.writer, p.depth // p.slices) as step:
            k = step * p.slices + part
            updates = []
            for slot, (r, c) in enumerate(itertools.product(range(p.unit_rows), range(p.unit_columns))):
                a = load(left.buffer, left.offset(stage, _fours(as_index(r), down, p.rows, p.unit_rows), k))
                b = load(
                    right.buffer,
                    right.offset(stage, _fours(as_index(c), across, p.columns, p.unit_columns), k),
                )
                updates.append(store(sums, as_index(slot), fma(a, b, load(sums, as_index(slot)))))
            self.writer.assign(updates)

    def cells(self, thread: Index) -> Iterator[Cells]:
        p = self.panel
        _, down, across = self._place(thread)
        with (
            unrolled_loop(self.writer, p.unit_rows) as r,
            unrolled_loop(self.writer, p.unit_columns // 4) as c,
        ):
            row, column = (
                _fours(r, down, p.rows, p.unit_rows),
                _fours(c * 4, across, p.columns, p.unit_columns),
            )
            yield Cells(r * p.unit_columns + c * 4, row, column, 4)


def _fours(number: Index, thread: Index, side: int, unit: int) -> Index:
    return number // 4 * (side // unit * 4) + thread * 4 + number % 4


class Warp:
    """Loads fragments, for which each lane names a line of one of four 8×8 matrices, and multiplies them."""

    def __init__(self, writer: CudaWriter, thread: Index, mma: Mma) -> None:
        self._writer, self._mma = writer, mma
        self._upper, self._odd, self._line = writer.digits(thread % WARP, [2, 2, 8])

    def left(self, operand: Staged, stage: Index, side: Index, depth: Index, length: int) -> Buffer:
        return self._load(
            operand, stage, side + self._odd * 8, depth + self._upper * (self._mma.depth // 2), length
        )

    def right(self, operand: Staged, stage: Index, side: Index, depth: Index, length: int) -> Buffer:
        return self._load(
            operand, stage, side + self._upper * 8, depth + self._odd * (self._mma.depth // 2), length
        )

    def multiply(
        self, sums: tuple[Buffer, Index], left: tuple[Buffer, Index], right: Buffer, columns: int
    ) -> None:
        """One left fragment by all the right ones. A lane has four sums for every eight columns."""
        with unrolled_loop(self._writer, columns // 8) as c:
            self._writer.call(self._mma.function, (sums[0], sums[1] + c * 4), left, (right, c * 2))

    def _load(self, operand: Staged, stage: Index, side: Index, depth: Index, length: int) -> Buffer:
        fragments = self._writer.scratch("fragments", "uint32", length // FRAGMENT * 4)
        plain = operand.depth_is_contiguous
        side, depth = (side + self._line, depth) if plain else (side, depth + self._line)
        with unrolled_loop(self._writer, length // FRAGMENT) as n:
            at = operand.offset(stage, side + n * FRAGMENT, depth)
            function = "load_matrices" if plain else "load_transposed_matrices"
            self._writer.call(function, (fragments, n * 4), (operand.buffer, at))
        return fragments


class ByTensorCores(Multiplier):
    """for k:  load a warp's fragments;  sums[16 rows, 8 columns] += left * right, for each pair"""

    @property
    def sum_count(self) -> int:
        return self.panel.unit_rows * self.panel.unit_columns // WARP

    def add(self, sums: Buffer, thread: Index, stage: Index, left: Staged, right: Staged) -> None:
        writer, p = self.writer, self.panel
        part, down, across = self._place(thread // WARP)
        assert p.mma
        warp = Warp(writer, thread, p.mma)
        with unrolled_loop(writer, p.depth // p.slices // p.mma.depth) as step:
            k = (step * p.slices + part) * p.mma.depth
            a = warp.left(left, stage, down * p.unit_rows, k, p.unit_rows)
            b = warp.right(right, stage, across * p.unit_columns, k, p.unit_columns)
            with unrolled_loop(writer, p.unit_rows // FRAGMENT) as r:
                warp.multiply((sums, r * (p.unit_columns // 2)), (a, r * 4), b, p.unit_columns)

    def cells(self, thread: Index) -> Iterator[Cells]:
        p = self.panel
        _, down, across = self._place(thread // WARP)
        with (
            unrolled_loop(self.writer, p.unit_rows // FRAGMENT) as r,
            unrolled_loop(self.writer, p.unit_columns // 8) as c,
            unrolled_loop(self.writer, 2) as half,
        ):
            row = down * p.unit_rows + r * FRAGMENT + half * 8 + thread % WARP // 4
            column = across * p.unit_columns + c * 8 + thread % 4 * 2
            yield Cells((r * (p.unit_columns // 8) + c) * 4 + half * 2, row, column, 2)
