"""A stream on a CPU. With a row in each lane no sum crosses lanes, and keys and values are read in place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.contraction import as_matrices, find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.form import Streamed, sides_of
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.stream import StreamWriter, put
from apollo_tvm.schedule.tiles import restrict, tile_count
from apollo_tvm.targets.cpu.codegen.vector_writer import Prefetch, VectorWriter
from apollo_tvm.targets.cpu.cost.streaming import FILLS_LANES
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import WIDEST_PITCH, blocking_of
from apollo_tvm.targets.cpu.schedule.contraction import Contractor
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.reduce import reduce
from relay_passes.expr.index import ONE, ZERO, Axis, Index, as_index
from relay_passes.expr.scalar import TRUE, Buffer, Load, Scalar
from relay_passes.expr.term import find, substitute


@dataclass(frozen=True)
class CpuStream:
    stage: TiledStage
    cpu: Cpu
    packings = ()

    def write(self, writer: Writer) -> None:
        assert isinstance(self.stage.mdh, Streamed)
        with writer.loop(tile_count(self.stage.cuts), "tile", kind=tirx.ForKind.PARALLEL) as tile:
            _Tile(writer, self.stage.mdh, tile, self.cpu).write()


class _Tile(StreamWriter):
    def __init__(self, writer: Writer, stream: Streamed, tile: Index, cpu: Cpu) -> None:
        super().__init__(writer, stream, tile)
        self._cpu, self.rows_last = cpu, stream.sides[0] >= FILLS_LANES

    def allocate(self, name: str, dtype: str, size: Index) -> Buffer:
        return self.writer.scratch(name, dtype, size)

    def settle(self) -> None:
        """One thread takes the whole tile."""

    def operand(self, value: Scalar, outer: Axis, inner: Axis) -> Scalar:
        """Far apart, the lines of a block would all fall into a few sets of the cache."""
        lying = (read.offset.stride(inner) in (ZERO, ONE) for read in find([value], Load))
        if not self.rows_last and outer is self.stream.key and all(lying):  # all rows use it at once
            return value
        if isinstance(value, Load) and value.guard is TRUE and value.buffer.dtype == value.dtype:
            pitch = value.offset.stride(outer)
            near = pitch is not None and 0 <= pitch.hint <= WIDEST_PITCH
            if near and value.offset.stride(inner) is ONE and inner is not self.stream.row:
                return value
        copy = self.scratch("operand", [outer, inner])
        self.step([outer, inner], [], put(copy, value))
        return copy

    def run(self, step: TiledStage, coordinates: Sequence[Index]) -> None:
        if not self.rows_last and step.mdh.reduced and len(step.mdh.axes) == 3:
            step, coordinates = self._all_rows_at_once(step), [self._at[self.stream.key]]
        tile = restrict(step.mdh, step.cuts, coordinates)
        roles = find_contraction(step.mdh) if self.rows_last else None
        if roles is None:
            (reduce if tile.reduced else pointwise)(self.writer, tile, self._cpu)
            return
        assert isinstance(self.writer, VectorWriter)
        in_place = {"packs_right": False, "keeps_right": False, "left_run": 0}
        blocking = replace(blocking_of(step, roles, self._cpu), **in_place)  # type: ignore[arg-type]
        Contractor(self.writer, blocking, self._cpu, ()).write(as_matrices(tile, roles), ZERO)

    def _all_rows_at_once(self, product: TiledStage) -> TiledStage:
        """A few rows wait for memory. So the keys' product fetches the values, and theirs the next keys."""
        s, mdh = self.stream, product.mdh
        rows = (substitute(mdh.stores, {s.row: as_index(n)}) for n in range(s.sides[0]))
        (along,) = (axis for axis in mdh.axes if axis not in (s.row, s.key))
        fold, axis, ahead = (s.mixture, s.column, 0) if along is s.depth else (s.inner, s.depth, s.sides[1])
        place = {s.key: s.key.index + ahead, axis: along.index}
        fetches = (
            Prefetch(read.buffer, substitute([read.offset], place)[0], TRUE, TRUE)
            for read in find([sides_of(fold)[1]], Load)
            if s.key in read.varies_with and read.offset.stride(axis) is ONE and not find([read.offset], Load)
        )
        kept = tuple(each for each in mdh.kept if each is not s.row)
        whole = Mdh(kept, mdh.reduced, (*itertools.chain(*rows), *fetches))
        return TiledStage(whole, tuple(cut for cut in product.cuts if cut.axis is s.key))
