"""A stream on a GPU: a block for each tile of rows, with its scores in shared memory or in fragments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from apollo_tvm.codegen.threads import SHARED
from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.streaming.form import DECAY, Streamed
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.stream import StreamShape, StreamWriter, put
from apollo_tvm.schedule.tiles import tile_count
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.hardware import KIB, Gpu
from apollo_tvm.targets.cuda.schedule.body import schedule_for_cuda
from apollo_tvm.targets.cuda.schedule.parameters import USUAL_THREADS
from apollo_tvm.targets.cuda.schedule.spread import power_above
from apollo_tvm.targets.cuda.schedule.streamed_fragments import ROWS, Fragments, instruction_of
from apollo_tvm.targets.cuda.tensor_cores import FRAGMENT
from relay_passes.expr.index import ZERO, Index, as_index, least, product
from relay_passes.expr.scalar import (
    TRUE,
    Apply,
    Buffer,
    Load,
    Scalar,
    apply,
    constant,
    index_value,
    is_exact_in,
    not_negative,
)
from relay_passes.expr.term import Term

KEYS, MOST_ROWS = 64, 64
LONG_ROW = 512  # keys; with fewer, a block holds whole rows of scores
FEW_TILES, PART = 128, 1024
STAGING_BYTES = 40 * KIB  # the most that a product takes for its operands


def stream_shape(stream: Streamed, gpu: Gpu) -> StreamShape | None:
    keys, columns = stream.key.extent, stream.column.extent.value
    in_fragments = instruction_of(stream, gpu) and stream.row.extent.hint >= FRAGMENT
    if columns is None or (keys.interval[1] <= LONG_ROW and not in_fragments):
        return None
    height = ROWS if in_fragments else min(power_above(stream.row.extent.value or MOST_ROWS), MOST_ROWS)
    while (
        not in_fragments and height and STAGING_BYTES + height * (columns + 2 * KEYS) * 4 > gpu.shared_bytes
    ):
        height //= 2
    if not height:
        return None
    tiles = (product(axis.extent for axis in stream.batch) * stream.row.extent.ceildiv(height)).value
    few = tiles is not None and tiles < FEW_TILES and stream.row.extent.hint <= height
    return StreamShape((height, KEYS), PART if few and keys.interval[1] >= 2 * PART else None)


@dataclass(frozen=True)
class CudaStream:
    stage: TiledStage
    gpu: Gpu
    packings = ()

    def write(self, writer: Writer) -> None:
        assert isinstance(self.stage.mdh, Streamed) and isinstance(writer, CudaWriter)
        with writer.launch(tile_count(self.stage.cuts), USUAL_THREADS) as (block, thread):
            _Tile(writer, self.stage.mdh, block, thread, self.gpu).write()


class _Tile(StreamWriter):
    writer: CudaWriter

    def __init__(self, writer: CudaWriter, stream: Streamed, block: Index, thread: Index, gpu: Gpu) -> None:
        super().__init__(writer, stream, block)
        self._thread, self._gpu = thread, replace(gpu, shared_bytes=STAGING_BYTES)

    def write(self) -> None:
        s = self.stream
        if s.sides[0] != ROWS or (mma := instruction_of(s, self._gpu)) is None:
            super().write()
            return
        fragments = Fragments(self.writer, s, mma, self._gpu, self._thread, self._at[s.row] * ROWS)
        peaks = self.scratch("peak", [s.row]) if s.decay.skips else s.peak
        if isinstance(peaks, Load):
            fragments.publish_peaks(peaks)
        with self._turns(peaks) as (count, visit):
            self._one_block_behind(fragments, count, visit)
            if isinstance(peaks, Load):
                fragments.publish_peaks(peaks)
        fragments.finish(self._part * s.block[1] if s.block else ZERO)

    def _one_block_behind(self, fragments: Fragments, count: Index, visit: Callable[[Index], Scalar]) -> None:
        """Each block that is due starts to travel, and the one before it is added. A last round only adds."""
        s, writer, two = self.stream, self.writer, as_index(2)
        every = s.key.extent.ceildiv(s.sides[1])
        waiting, fetched = (
            Load(writer.scratch(name, "int32", 1), ZERO, TRUE) for name in ("waiting", "fetched")
        )
        writer.assign([put(each, constant(0, "int32")) for each in (waiting, fetched)])
        with writer.loop(count + 1) as number, writer.when(not_negative(count - 1)):
            is_due, is_last = visit(least(number, count - 1)), not_negative(number - count)
            with writer.when(apply("or", is_due, is_last)):
                before, block = writer.as_axis("before", fetched, every + 1), self._at[s.key]
                fragments.await_block()
                with writer.when(~is_last):
                    fragments.fetch_block(before % two, block * s.sides[1])
                with writer.when(not_negative(before - 1)):
                    self._at[s.key] = earlier = writer.as_axis("earlier", waiting, every)
                    fragments.add_block(
                        (before + 1) % two, earlier * s.sides[1], self._in_block(s.decay.is_even)
                    )
                with writer.when(~is_last):
                    fragments.share_block(before % two)
                writer.assign([put(waiting, index_value(block, "int32")), put(fetched, fetched + 1)])

    def allocate(self, name: str, dtype: str, size: Index) -> Buffer:
        return self.writer.scratch(name, dtype, size, SHARED)

    def settle(self) -> None:
        self.writer.barrier()

    def weight_type(self, value: Scalar) -> str:
        return next((half for half in self._gpu.tensor_core_types if is_exact_in(value, half)), "float32")

    def run(self, step: TiledStage, coordinates: Sequence[Index]) -> None:
        self.writer.barrier()
        (schedule,) = schedule_for_cuda(
            [replace(step, mdh=step.mdh.rewritten(_as_exp))], USUAL_THREADS, self._gpu
        )
        with self.writer.loop(1, annotations={}):  # a scope, so that steps share their staging memory
            schedule.write_tile(self.writer, coordinates, self._thread)


def _as_exp(term: Term) -> Term:
    return apply("exp", *term.operands) if isinstance(term, Apply) and term.op == DECAY else term
