"""The ways in which a block multiplies operands that lie in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.codegen.instructions import Expr
from apollo_tvm.mdh.form import Store, store
from apollo_tvm.targets.cuda.codegen.group_products import GroupProduct
from apollo_tvm.targets.cuda.codegen.writer import WARP, CudaWriter, Exchange
from apollo_tvm.targets.cuda.schedule.operands import Staged
from apollo_tvm.targets.cuda.schedule.parameters import Panel
from apollo_tvm.targets.cuda.schedule.spread import unrolled_loop
from apollo_tvm.targets.cuda.tensor_cores import FRAGMENT, GROUP_ROWS, Mma
from relay_passes.expr.index import ZERO, Index, as_index
from relay_passes.expr.scalar import Buffer, Scalar, bytes_of, fma, load, not_negative, select


@dataclass(frozen=True)
class Cells:
    """The slots of some neighbouring sums of a thread, and where in the panel they lie."""

    slots: Sequence[Index]
    row: Index
    column: Index


@dataclass(frozen=True)
class Part:
    """One stage of an operand, from some place along its side on."""

    staged: Staged
    stage: Index
    side: Index


@dataclass(frozen=True)
class Multiplier:
    writer: CudaWriter
    panel: Panel

    def _place(self, unit: Index) -> list[Index]:
        """The slice, row and column of a thread or a warp."""
        p = self.panel
        counts = p.slices, p.rows // p.unit_rows, p.columns // p.unit_columns
        return self.writer.digits(unit, counts)

    def await_operands(self, pending: int) -> None:
        """Wait until the whole block's copies have arrived, but for the last few."""
        self.writer.call(f"await_copies<{pending}>")
        self.writer.barrier()

    def await_sums(self, sums: Buffer, pending: int) -> None:
        """Wait until the products are complete, but for those of the last few blocks."""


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

    def cells(self, sums: Buffer, thread: Index, result_bytes: int) -> Iterator[Cells]:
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
            yield Cells([r * p.unit_columns + c * 4 + n for n in range(4)], row, column)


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


class WarpGroup:
    """Four warps that multiply 64 rows straight from shared memory, while they go on with other work.

    Each warp's sums lie as those of a `Warp` with 16 rows.
    """

    def __init__(self, writer: CudaWriter, mma: Mma) -> None:
        self._writer, self._mma = writer, mma

    def await_operands(self, pending: int) -> None:
        self._writer.call(f"await_copies<{pending}>")
        self._writer.call("publish_operands")
        self._writer.barrier()

    def multiply(self, sums: Buffer, left: Part | Buffer, right: Part, depth: int, adds: bool = True) -> None:
        """Start the products. A left operand that is a buffer holds fragments, in registers."""
        writer, columns = self._writer, 2 * sums.size.hint
        is_transposed = None if isinstance(left, Buffer) else not left.staged.depth_is_contiguous
        product = GroupProduct(self._mma, columns, is_transposed, not right.staged.depth_is_contiguous)
        writer.call("open_products")
        with unrolled_loop(writer, depth // self._mma.depth) as k:
            a = (left, k * 4) if isinstance(left, Buffer) else self._described(left, k)
            arguments = (sums, ZERO), a, self._described(right, k), not_negative(k - (not adds))
            writer.call(product.name, *arguments, definition=product.definition)
        writer.call("close_products")

    def await_sums(self, sums: Buffer, pending: int = 0) -> None:
        self._writer.call(f"await_products<{pending}>")
        if not pending:
            self.pin(sums)

    def pin(self, registers: Buffer) -> None:
        self._writer.call(f"pin<{registers.size.hint}>", (registers, ZERO))

    def _described(self, part: Part, step: Index) -> Expr:
        staged = part.staged
        pitch = staged.pitch * bytes_of(staged.buffer.dtype)
        start = staged.buffer, staged.offset(part.stage, part.side, step * self._mma.depth)
        return self._writer.result_of(f"describe<{pitch}, {pitch * staged.lines}>", "uint64", start)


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

    def cells(self, sums: Buffer, thread: Index, result_bytes: int) -> Iterator[Cells]:
        """A lane has pairs of columns. For narrow results, lanes swap pairs so that stores fill sectors."""
        p, blocks = self.panel, 2 if result_bytes < 4 else 1
        _, down, across = self._place(thread // WARP)
        line, upper, odd = self.writer.digits(thread % WARP, [8, 2, 2])
        with (
            unrolled_loop(self.writer, p.unit_rows // FRAGMENT) as r,
            unrolled_loop(self.writer, p.unit_columns // 8 // blocks) as c,
            unrolled_loop(self.writer, 2) as half,
        ):
            first = (r * (p.unit_columns // 8) + c * blocks) * 4 + half * 2
            slots = [first + block * 4 + n for block in range(blocks) for n in range(2)]
            if blocks > 1:
                self._swap_pairs(sums, slots, not_negative(-odd))
            row = down * p.unit_rows + r * FRAGMENT + half * 8 + line
            column = across * p.unit_columns + c * 8 * blocks + upper * 4 + odd * (8 if blocks > 1 else 2)
            yield Cells(slots, row, column)

    def _swap_pairs(self, sums: Buffer, slots: Sequence[Index], is_even: Scalar) -> None:
        """An even lane gives its second pair for its neighbour's first."""
        stores = list[Store]()
        for low, high in zip(slots[:2], slots[2:], strict=True):
            first, second = load(sums, low), load(sums, high)
            got = Exchange(select(is_even, second, first), 1)
            stores += (
                store(sums, low, select(is_even, first, got)),
                store(sums, high, select(is_even, got, second)),
            )
        self.writer.assign(stores)


class ByWarpGroups(ByTensorCores):
    """for k:  sums[64 rows, columns] += left * right, in the background"""

    @property
    def _group(self) -> WarpGroup:
        assert self.panel.mma
        return WarpGroup(self.writer, self.panel.mma)

    def _place(self, unit: Index) -> list[Index]:
        p = self.panel
        across, down = self.writer.digits(unit, [p.columns // p.unit_columns, p.rows // FRAGMENT])
        return [ZERO, down, across]

    def add(self, sums: Buffer, thread: Index, stage: Index, left: Staged, right: Staged) -> None:
        p = self.panel
        _, down, across = self._place(thread // WARP)
        parts = Part(left, stage, down // 4 * GROUP_ROWS), Part(right, stage, across * p.unit_columns)
        self._group.multiply(sums, *parts, p.depth)

    def await_operands(self, pending: int) -> None:
        self._group.await_operands(pending)

    def await_sums(self, sums: Buffer, pending: int) -> None:
        self._group.await_sums(sums, pending)
