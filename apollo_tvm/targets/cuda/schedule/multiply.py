"""The two ways in which a block multiplies operands that lie in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from apollo_tvm.mdh.form import store
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter
from apollo_tvm.targets.cuda.schedule.parameters import FRAGMENT, Panel
from apollo_tvm.targets.cuda.schedule.spread import unrolled_loop
from relay_passes.expr.index import ZERO, Index, as_index
from relay_passes.expr.scalar import Buffer, fma, load


@dataclass(frozen=True)
class Staged:
    """An operand's block in shared memory. Its side is the rows of the left one, or the right's columns."""

    buffer: Buffer
    pitch: int
    depth_is_contiguous: bool

    def offset(self, side: Index, depth: Index) -> Index:
        return side * self.pitch + depth if self.depth_is_contiguous else depth * self.pitch + side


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

    def add(self, sums: Buffer, left: Staged, right: Staged, thread: Index) -> None:
        p = self.panel
        part, down, across = self._place(thread)
        with unrolled_loop(self.writer, p.depth // p.slices) as step:
            k = step * p.slices + part
            updates = []
            for slot, (r, c) in enumerate(itertools.product(range(p.unit_rows), range(p.unit_columns))):
                a = load(left.buffer, left.offset(_fours(as_index(r), down, p.rows, p.unit_rows), k))
                b = load(
                    right.buffer, right.offset(_fours(as_index(c), across, p.columns, p.unit_columns), k)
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


class ByTensorCores(Multiplier):
    """for k by 16:  load a warp's fragments;  sums[16 rows, 8 columns] += left * right, for each pair"""

    @property
    def sum_count(self) -> int:
        return self.panel.unit_rows * self.panel.unit_columns // WARP

    def add(self, sums: Buffer, left: Staged, right: Staged, thread: Index) -> None:
        writer, p = self.writer, self.panel
        part, down, across = self._place(thread // WARP)
        line, odd, upper = thread % 8, thread // 8 % 2 * 8, thread // 16 % 2 * 8
        with unrolled_loop(writer, p.depth // p.slices // FRAGMENT) as step:
            k = (step * p.slices + part) * FRAGMENT
            a = self._fragments(left, down * p.unit_rows + odd, k + upper, line, p.unit_rows)
            b = self._fragments(right, across * p.unit_columns + upper, k + odd, line, p.unit_columns)
            with (
                unrolled_loop(writer, p.unit_rows // FRAGMENT) as r,
                unrolled_loop(writer, p.unit_columns // 8) as c,
            ):
                slot = (r * (p.unit_columns // 8) + c) * 4
                writer.call(f"multiply_{p.dtype}", (sums, slot), (a, r * 4), (b, c * 2))

    def _fragments(self, operand: Staged, side: Index, depth: Index, line: Index, length: int) -> Buffer:
        """Each lane names one line of one of the four 8×8 matrices of a fragment."""
        fragments = self.writer.scratch("fragments", "uint32", length // FRAGMENT * 4)
        plain = operand.depth_is_contiguous
        with unrolled_loop(self.writer, length // FRAGMENT) as n:
            at = operand.offset(
                side + n * FRAGMENT + (line if plain else ZERO), depth + (ZERO if plain else line)
            )
            function = "load_matrices" if plain else "load_transposed_matrices"
            self.writer.call(function, (fragments, n * 4), (operand.buffer, at))
        return fragments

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
