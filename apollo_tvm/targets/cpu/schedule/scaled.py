"""A contraction whose scales change with each block of the depth, as those of 4-bit weights do.

for block:  sums = left levels · right levels, in integers
            totals += (sums - right zero * sum(left levels)) * (left scale * right scale)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from apollo_tvm.mdh.contraction import Matrices
from apollo_tvm.mdh.form import store
from apollo_tvm.mdh.scaled import Scaled, as_scaled
from apollo_tvm.targets.cpu.codegen.lanes import AcrossLanes, HalvesAdded, lane_axis
from apollo_tvm.targets.cpu.schedule.blocking import Block
from apollo_tvm.targets.cpu.schedule.contraction import Contractor
from apollo_tvm.targets.cpu.schedule.fetches import Fetch, within
from relay_passes.expr.index import Axis, Index, as_index
from relay_passes.expr.scalar import Buffer, Scalar, cast, constant, fma, load
from relay_passes.expr.term import substitute


class ScaledContractor(Contractor):
    """Its left operand has no zero point, so that field carries the negated sums of its blocks."""

    def _unroll(self, m: Matrices) -> int:
        """Enough to make the nibble that a step takes a constant. Otherwise it only spills registers."""
        return 8 if self.blocking.decodes_right else 1

    def _operands(self, m: Matrices, left: Scalar, right: Scalar) -> tuple[Scalar, Scalar]:
        first, second, writer, block = as_scaled(left), as_scaled(right), self.writer, self.blocking.block
        assert first and second
        levels = super()._operands(m, first.levels, second.levels)
        count = m.depth.extent // block
        sums = writer.scratch("blocks", "float32", m.row.extent * count)
        with writer.loop(m.row.extent) as row, writer.loop(count) as number:
            (whole,) = substitute([levels[0]], {m.row: row, m.depth: number * block + lane_axis(block).index})
            total = cast(0 - AcrossLanes("add", cast(whole, "int32")), "float32")
            writer.assign([store(sums, row * count + number, total)])
        negated = load(sums, m.row.index * count + m.depth.index // block)
        return Scaled(levels[0], negated, first.scale), second.with_levels(levels[1])

    def _packed_right(self, right: Scalar, block: Block, depth: Axis, done: Index, whole: Index) -> Scalar:
        assert isinstance(right, Scaled)
        return right.with_levels(super()._packed_right(right.levels, block, depth, done, whole))

    def _multiply(self, m: Matrices, pitch: int, fetches: Sequence[Fetch]) -> Buffer:
        assert isinstance(m.left, Scaled) and isinstance(m.right, Scaled)
        writer, cells, lane = self.writer, self._cells(m.row, pitch), lane_axis(self.blocking.lanes).index
        totals = writer.scratch("totals", "float32", len(cells) * self.blocking.lanes)
        writer.assign([store(totals, at, constant(0, "float32")) for at in cells.values()])
        step, dot = Axis("step", as_index(self.blocking.block)), self.blocking.dot
        with writer.loop(count := m.depth.extent // step.extent) as number:
            left, right = substitute([m.left, m.right], {m.depth: number * step.extent + step.index})
            inner = replace(m, depth=step, left=left.levels, right=right.levels)
            sums = super()._multiply(inner, pitch, within(fetches, number, count))
            for (r, c), at in cells.items():
                a, b = substitute([left, right], {m.row: as_index(r), m.column: c + lane})
                whole = HalvesAdded(dot, load(sums, at)) if dot.in_halves else load(sums, at)
                centred = fma(cast(b.zero, "float32"), a.zero, cast(whole, "float32"))
                writer.assign([store(totals, at, fma(centred, a.scale * b.scale, load(totals, at)))])
        return totals
