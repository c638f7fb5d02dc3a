"""Wide accesses along open lengths: each stage is written twice, and the lengths choose as it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.schedule.function import StageSchedule
from apollo_tvm.schedule.layout import TileBuffer, TiledStage
from apollo_tvm.schedule.tile_loop import enter_tile
from apollo_tvm.schedule.tiles import Cut, tile_count
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.hardware import Gpu
from apollo_tvm.targets.cuda.schedule.body import CudaSchedule, schedule_for_cuda
from apollo_tvm.targets.cuda.schedule.parameters import matrix_roles, widest_vector
from relay_passes.expr.index import ONE, Axis, Index, as_index, total
from relay_passes.expr.scalar import not_negative
from relay_passes.expr.term import Term, rewrite


@dataclass(frozen=True)
class _Either:
    ragged: CudaSchedule
    whole: CudaSchedule
    remainder: Index
    """0 if every length holds a whole number of vectors. All threads agree, so barriers may follow."""
    packings = ()

    @property
    def stage(self) -> TiledStage:
        """With the buffers of both."""
        stage = self.ragged.stage
        return replace(stage, mdh=replace(stage.mdh, stores=stage.mdh.stores + self.whole.stage.mdh.stores))

    def write(self, writer: Writer) -> None:
        assert isinstance(writer, CudaWriter)
        with writer.launch(tile_count(self.stage.cuts), self.ragged.threads) as (block, thread):
            coordinates = enter_tile(writer, self.stage, block)
            with writer.when(not_negative(-self.remainder)):
                self.whole.write_tile(writer, coordinates, thread)
            with writer.when(not_negative(self.remainder - 1)):
                self.ragged.write_tile(writer, coordinates, thread)


def schedule_for_any_length(stages: Sequence[TiledStage], threads: int, gpu: Gpu) -> Sequence[StageSchedule]:
    ragged, vector = schedule_for_cuda(stages, threads, gpu), widest_vector(stages)
    if not (lengths := _ragged_lengths(stages, vector)):
        return ragged
    whole = schedule_for_cuda([_in_whole_vectors(s, lengths, vector) for s in stages], threads, gpu, "_wide")
    remainder = total(length % vector for length in lengths)
    return [_Either(*pair, remainder) for pair in zip(ragged, whole, strict=True)]


def _ragged_lengths(stages: Sequence[TiledStage], vector: int) -> list[Index]:
    """The open lengths of contiguous runs in global memory that may end within a vector.

    Outside contractions, what is touched once for a whole row is too little to matter.
    """
    lengths = (
        axis.extent
        for mdh in (stage.mdh for stage in stages)
        for access in mdh.accesses
        if not isinstance(access.buffer, TileBuffer)
        and (matrix_roles(mdh) or access.offset.varies_with.issuperset(mdh.axes))
        for axis in mdh.axes
        if axis.extent.value is None and access.offset.stride(axis) is ONE
    )
    return [length for length in dict.fromkeys(lengths) if length.exact_quotient(as_index(vector)) is None]


def _in_whole_vectors(stage: TiledStage, lengths: Sequence[Index], vector: int) -> TiledStage:
    """With each `length` spelt `vector * (length // vector)`, from which alignment can be proved."""

    def respelt(term: Term) -> Term:
        for length in lengths:
            if isinstance(term, Index):
                count, rest = term.multiples_of(length)
                term = count * (length // vector) * vector + rest
        return term

    old = stage.mdh.axes
    extents = rewrite([axis.extent for axis in old], respelt)
    new = {axis: Axis(axis.name, extent) for axis, extent in zip(old, extents, strict=True)}
    mdh = stage.mdh.rewritten(respelt).renamed(new)
    return TiledStage(
        replace(mdh, block=mdh.block and (new[mdh.block[0]], mdh.block[1])),
        tuple(Cut(new[cut.axis], cut.length) for cut in stage.cuts),
    )
