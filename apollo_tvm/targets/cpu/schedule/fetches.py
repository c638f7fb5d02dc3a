"""What a contraction prefetches while it multiplies, spread over its steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.mdh.contraction import Matrices, is_weight
from apollo_tvm.schedule.layout import TileBuffer
from apollo_tvm.targets.cpu.codegen.vector_writer import CACHE_LINE
from apollo_tvm.targets.cpu.schedule.blocking import SHARED_WIDTH, Block
from apollo_tvm.targets.cpu.schedule.loops import Point
from apollo_tvm.targets.cpu.schedule.streams import Stream
from relay_passes.expr.index import ZERO, Axis, Index, as_index
from relay_passes.expr.scalar import TRUE, Load, bytes_of
from relay_passes.expr.term import find, substitute

NEAR_BYTES = 1 << 18  # an operand of this size stays cached


@dataclass(frozen=True)
class Fetch:
    """A stream that is spread over `end` steps, of which `now` have passed."""

    stream: Stream
    now: Index = ZERO
    end: int = 1

    def within(self, step: Index, steps: Index) -> Fetch:
        count = max(steps.hint, 1)
        return Fetch(self.stream, self.now * count + step, self.end * count)

    @property
    def lines(self) -> range:
        """Where the cache lines start in one step's share."""
        return range(0, -(-self.stream.count // self.end), CACHE_LINE // bytes_of(self.stream.buffer.dtype))

    def write(self, writer: Writer) -> None:
        writer.assign([self.stream.fetch(self.now * self.lines.stop + ahead) for ahead in self.lines])


def within(fetches: Sequence[Fetch], step: Index, steps: Index) -> list[Fetch]:
    return [fetch.within(step, steps) for fetch in fetches]


def next_weights(m: Matrices, corner: Point, depth: Axis, block: Block, width: int) -> list[Stream]:
    """Packed weights come from far memory, so each panel fetches the one that takes its place."""
    streams, length = [], max(depth.extent.hint, 1)
    for read in find([m.right], Load) if is_weight(m.right) else ():
        start, end, beside = (
            substitute([read.offset], {m.depth: as_index(k), m.column: as_index(n)})[0]
            for k, n in ((0, 0), (4 * length, 0), (0, SHARED_WIDTH))
        )
        if 0 < (count := ((end - start).value or 0) // 4) < read.buffer.size.hint:
            apart = (beside - start).value or 0
            is_of_several = apart >= count and width > SHARED_WIDTH  # narrow panels, as plans share them
            runs = (
                [(block.pitch // SHARED_WIDTH, apart), (count, 1)]
                if is_of_several
                else [(count * block.pitch // width, 1)]
            )
            streams.append(Stream(read.buffer, substitute([read.offset], corner)[0], (), tuple(runs)))
    return streams


def next_block(m: Matrices, corner: Point, depth: Axis, block: Block) -> list[Stream]:
    """What will be packed next. Its short runs lie too far apart for the hardware to follow them."""
    streams = []
    for read in find([m.right], Load):
        strides = [read.offset.coefficient(axis).value or 0 for axis in (m.depth, m.column)]
        runs = sorted(
            zip((max(depth.extent.hint, 1), block.width), strides, strict=True), key=lambda run: -run[1]
        )
        far = read.buffer.byte_count > NEAR_BYTES and not isinstance(read.buffer, TileBuffer)
        more = m.depth.extent.hint > depth.extent.hint or m.column.extent.hint > block.width
        if far and more and runs[-1][1] == 1 and read.guard is TRUE and not find([read.offset], Load):
            streams.append(Stream(read.buffer, substitute([read.offset], corner)[0], (), tuple(runs)))
    return streams
