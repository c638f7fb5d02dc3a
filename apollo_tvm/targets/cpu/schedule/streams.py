"""Fetch the next tile's data while this tile computes.

The stages of a stitched tile take turns, so memory would idle while the CPU works in its cache,
and the CPU while the first stage waits for memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from apollo_tvm.mdh.canonical import Form, memory_order
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.schedule.layout import TileBuffer, TiledStage, tile_extents
from apollo_tvm.targets.cpu.codegen.vector_writer import Prefetch
from apollo_tvm.targets.cpu.hardware import Cpu
from relay_passes.expr.index import ONE, Axis, Index, as_index, flatten, total, unflatten
from relay_passes.expr.scalar import TRUE, Buffer, Weight, bytes_of, work

_SWEEPS = (Form.ELEMENTWISE, Form.BROADCAST, Form.X_REDUCE, Form.Y_REDUCE)


@dataclass(frozen=True)
class Stream:
    """One tile's part of a buffer: nested runs, from a start that moves with the tile."""

    buffer: Buffer
    start: Index
    steps: tuple[int, ...]
    """How far the start moves with each of the tile's coordinates."""
    runs: tuple[tuple[int, int], ...]
    """Length and stride, outermost first."""

    @property
    def count(self) -> int:
        return math.prod(length for length, _ in self.runs)

    def after(self, coordinates: Sequence[Index]) -> Stream:
        """The part that the next tile to need a new one will touch."""
        onward = next(step for step in reversed(self.steps) if step)
        here = total(coordinate * step for coordinate, step in zip(coordinates, self.steps, strict=True))
        return replace(self, start=self.start + here + onward)

    def fetch(self, element: Index) -> Prefetch:
        places = unflatten(element, [as_index(length) for length, _ in self.runs])
        offset = total(place * stride for place, (_, stride) in zip(places, self.runs, strict=True))
        return Prefetch(self.buffer, self.start + offset, TRUE, TRUE)


def share_streams(stages: Sequence[TiledStage], forms: Sequence[Form], cpu: Cpu) -> list[list[Stream]]:
    """For each stage, the streams that it fetches: the more it computes, the more it takes."""
    streams = {s.buffer: s for stage in reversed(stages) for s in _streams(stage, cpu)}
    shares: list[list[Stream]] = [[] for _ in stages]
    if not cpu.parameters.prefetch or sum(buffer.byte_count for buffer in streams) < cpu.l2_bytes * cpu.cores:
        return shares
    if len(stages) == 1 and forms[0] is not Form.CONTRACTION:
        return shares  # one sweep is a steady stream, which the hardware follows by itself
    points = [math.prod(tile_extents(stage).values()) for stage in stages]
    busy = [
        n * (2 + work([s.value for s in stage.mdh.stores])) for n, stage in zip(points, stages, strict=True)
    ]
    for stream in streams.values():
        hosts = [n for n, form in enumerate(forms) if form is Form.CONTRACTION]
        hosts = hosts or [n for n, form in enumerate(forms) if form in _SWEEPS and points[n] == stream.count]
        if hosts:
            shares[max(hosts, key=lambda n: busy[n] / (1 + len(shares[n])))].append(stream)
    return shares


def with_fetches(tile: Mdh, streams: Sequence[Stream]) -> Mdh:
    """A sweep that fetches one element of each stream for each of its iterations."""
    order = [axis for axis in (memory_order(tile) if tile.reduced else tile.kept) if axis.extent is not ONE]
    extents = [axis.extent.extreme(True) or axis.extent for axis in order]
    element = flatten([axis.index for axis in order], extents)
    return replace(tile, stores=(*tile.stores, *(stream.fetch(element) for stream in streams)))


def _streams(stage: TiledStage, cpu: Cpu) -> list[Stream]:
    extents = tile_extents(stage)
    found = []
    for access in (a for a in stage.mdh.accesses if not isinstance(a.buffer, Weight | TileBuffer)):
        strides: dict[Axis, int] = {axis: access.offset.coefficient(axis).value or 0 for axis in extents}
        start = access.offset - total(axis.index * stride for axis, stride in strides.items())
        moving = [(extents[axis], stride) for axis, stride in strides.items() if stride and extents[axis] > 1]
        runs = tuple(sorted(moving, key=lambda run: -run[1]))
        stream = Stream(access.buffer, start, tuple(strides[cut.axis] * cut.step for cut in stage.cuts), runs)
        fits = stream.count * bytes_of(access.buffer.dtype) <= cpu.l2_bytes // 4
        # One that many tiles in a row share would be fetched in vain by all but the last.
        moves = any(stream.steps) and (stream.steps[-1] or stage.cuts[-1].count.hint <= 2)
        if start.value is not None and moves and runs and runs[-1][1] == 1 and fits:
            found.append(stream)
    return found
