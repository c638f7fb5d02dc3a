"""A stream on a CPU. With a row in each lane no sum crosses lanes, and keys and values are read in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.contraction import as_matrices, find_contraction
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.stream import StreamWriter, put
from apollo_tvm.schedule.tiles import restrict, tile_count
from apollo_tvm.targets.cpu.codegen.vector_writer import VectorWriter
from apollo_tvm.targets.cpu.cost.streaming import FILLS_LANES
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.schedule.blocking import WIDEST_PITCH, blocking_of
from apollo_tvm.targets.cpu.schedule.contraction import Contractor
from apollo_tvm.targets.cpu.schedule.pointwise import pointwise
from apollo_tvm.targets.cpu.schedule.reduce import reduce
from relay_passes.expr.index import ONE, ZERO, Axis, Index
from relay_passes.expr.scalar import TRUE, Buffer, Load, Scalar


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
        if isinstance(value, Load) and value.guard is TRUE and value.buffer.dtype == value.dtype:
            pitch = value.offset.stride(outer)
            near = pitch is not None and (0 <= pitch.hint <= WIDEST_PITCH or not self.rows_last)
            if near and value.offset.stride(inner) is ONE and inner is not self.stream.row:
                return value
        copy = self.scratch("operand", [outer, inner])
        self.step([outer, inner], [], put(copy, value))
        return copy

    def run(self, step: TiledStage, coordinates: Sequence[Index]) -> None:
        tile = restrict(step.mdh, step.cuts, coordinates)
        roles = find_contraction(step.mdh) if self.rows_last else None
        if roles is None:
            (reduce if tile.reduced else pointwise)(self.writer, tile, self._cpu)
            return
        assert isinstance(self.writer, VectorWriter)
        in_place = {"packs_right": False, "keeps_right": False, "left_run": 0}
        blocking = replace(blocking_of(step, roles, self._cpu), **in_place)  # type: ignore[arg-type]
        Contractor(self.writer, blocking, self._cpu, ()).write(as_matrices(tile, roles), ZERO)
