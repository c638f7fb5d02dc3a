"""Let a window share a tile with what it reads: each tile computes the lines around its own again.

So a convolution shares a tile with its padding, and a depthwise one with the products before and after it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.canonical import step
from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.plan.common_tile import aligned, shared_axes, spans_of, tile_lengths
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tiles import Cut, HaloCut, fixed_first
from relay_passes.expr.guards import narrowed
from relay_passes.expr.index import Axis, Index
from relay_passes.expr.scalar import TRUE, Buffer, Load
from relay_passes.expr.term import substitute

LONGEST_STRIDE = 4  # of a window, in lines


@dataclass(frozen=True)
class _Reach:
    """Line `y` of the last stage needs the lines from `scale * y + low` to `scale * y + high` of this one."""

    axis: Axis
    scale: int = 1
    low: int = 0
    high: int = 0

    def cut(self, last: Cut) -> HaloCut:
        lines = self.scale * (last.length - 1) + self.high - self.low + 1
        return HaloCut(self.axis, lines, Axis("halo_tile", last.count), self.scale * last.length, self.low)


def halo_tilings(stages: Sequence[Mdh], outputs: Collection[Buffer]) -> Iterator[tuple[TiledStage, ...]]:
    """Tiles of a few lines of the last stage. Only its results may be needed afterwards."""
    if any(mdh.block for mdh in stages) or any(b in outputs for mdh in stages[:-1] for b in mdh.outputs):
        return
    if not any(_looks_around(mdh, stages[:n]) for n, mdh in enumerate(stages)):
        return
    stages = aligned(list(stages), _line_strides)
    found = (_reaches(stages, axis) for axis in stages[-1].kept[:-1])
    reaches = next((each for each in found if each and any(r != _Reach(r.axis) for r in each)), None)
    if reaches is None:
        return
    written, line = stages[-1].stores[0].offset, reaches[-1].axis
    outer = [axes for axes in shared_axes(stages) if step(written, axes[-1]) > step(written, line)]
    for length in tile_lengths(line, of_rows=True):
        lines = [each.cut(Cut(line, length)) for each in reaches]
        yield tuple(
            TiledStage(mdh, fixed_first([*(Cut(axes[n], 1) for axes in outer), lines[n]]))
            for n, mdh in enumerate(stages)
        )


def _looks_around(reader: Mdh, earlier: Sequence[Mdh]) -> bool:
    """A quick test for a padded read, or for one whose taps step no further than a kept axis does."""
    for read in (read for read in reader.loads if any(read.buffer in mdh.outputs for mdh in earlier)):
        spans = spans_of(reader, read.offset)
        kept = [spans[axis][0].hint for axis in reader.kept if axis in spans]
        taps = (spans[axis] for axis in reader.reduced if axis in spans)
        if read.guard is not TRUE or any(
            a.hint <= n * LONGEST_STRIDE and n < b.hint for a, b in taps for n in kept
        ):
            return True
    return False


def _line_strides(mdh: Mdh, offset: Index) -> list[Index]:
    """Those of the kept axes. One that skips lines gives way to its taps, which do not."""
    strides = {axis: stride for axis, (stride, _) in spans_of(mdh, offset).items()}
    taps = [strides[axis] for axis in mdh.reduced if axis in strides]
    return [
        next((tap for tap in taps for n in range(2, LONGEST_STRIDE + 1) if tap * n is stride), stride)
        for axis, stride in strides.items()
        if axis in mdh.kept
    ]


def _reaches(stages: Sequence[Mdh], line: Axis) -> list[_Reach] | None:
    """For each stage, if every read inside the group provably keeps near its reader's line."""
    writers = {each.buffer: (n, each.offset) for n, mdh in enumerate(stages) for each in mdh.stores}
    reaches = {len(stages) - 1: _Reach(line)}
    for n in reversed(range(len(stages))):
        if (own := reaches.get(n)) is None:
            return None
        for read in (read for read in stages[n].loads if read.buffer in writers):
            writer, offset = writers[read.buffer]
            near = _lines_read(stages[n], own.axis, read, stages[writer], offset) if writer < n else None
            if near is None:
                return None
            low, high = near.scale * own.low + near.low, near.scale * own.high + near.high
            known = reaches.get(writer) or _Reach(near.axis, near.scale * own.scale, low, high)
            if (known.axis, known.scale) != (near.axis, near.scale * own.scale):
                return None
            reaches[writer] = _Reach(known.axis, known.scale, min(known.low, low), max(known.high, high))
    return [reaches[n] for n in range(len(stages))]


def _lines_read(reader: Mdh, line: Axis, read: Load, writer: Mdh, written: Index) -> _Reach | None:
    """In terms of the reader's own line."""
    narrow, back = narrowed(reader.axes, read.guard)
    (offset,), moved = substitute([read.offset], narrow), read.offset.stride(line)
    columns = roles.columns if (roles := find_contraction(writer)) else ()  # their panels cannot overlap
    for axis, (stride, _) in spans_of(writer, written).items():
        scale = next((n for n in range(1, LONGEST_STRIDE + 1) if stride * n is moved), 0)
        if (
            not scale
            or axis in (*columns, *writer.reduced)
            or written // stride % axis.extent is not axis.index
        ):
            continue
        rest = substitute([offset // stride % axis.extent], back)[0] - line.index * scale
        is_linear = all(atom in reader.axes and atom is not line for atom in rest.children)
        if is_linear and math.isfinite(sum(rest.interval)):
            return _Reach(axis, scale, *map(int, rest.interval))
    return None
