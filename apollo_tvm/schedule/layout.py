"""Stages that share a tile loop, and the layout of what they pass to each other."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.schedule.tiles import Cut, HaloCut, tile_count
from relay_passes.expr.guards import narrowed
from relay_passes.expr.index import ZERO, Axis, Index, as_index, flatten, product
from relay_passes.expr.scalar import Buffer, Load, guarded, load
from relay_passes.expr.term import Term, substitute


@dataclass(frozen=True)
class Parameters:
    """Of a schedule, beside the tile. None changes the order of a sum. 0 is its own choice."""

    vectors: int = 0
    """Across a contraction's register tile."""
    unroll: int = 0
    """Vectors in one turn of a pointwise loop."""
    prefetch: bool = True
    """Whether a tile fetches the next one's data."""
    panels: int = 0
    """In a contraction's block of columns."""


@dataclass(frozen=True)
class TiledStage:
    mdh: Mdh
    cuts: tuple[Cut, ...]
    """The n-th cuts of all the stages of a group have the same count."""


@dataclass(frozen=True)
class TileGroup:
    """What one tile loop computes."""

    stages: tuple[TiledStage, ...]
    outputs: tuple[Buffer, ...]
    """What is needed after the loop; everything else that it writes stays in the tile."""
    parameters: Parameters = Parameters()

    @property
    def is_stream(self) -> bool:
        """A stream has its loop to itself, and one way to run."""
        return isinstance(self.stages[0].mdh, Streamed)

    @property
    def has_halos(self) -> bool:
        return any(isinstance(cut, HaloCut) for cut in self.stages[0].cuts)

    @cached_property
    def tiles(self) -> Index:
        return tile_count(self.stages[0].cuts)

    @cached_property
    def intermediates(self) -> list[Buffer]:
        return passed_on([stage.mdh for stage in self.stages])

    @cached_property
    def inputs(self) -> list[Buffer]:
        read = (buffer for stage in self.stages for buffer in stage.mdh.inputs)
        return [buffer for buffer in dict.fromkeys(read) if buffer not in self.intermediates]


def tile_extents(stage: TiledStage) -> dict[Axis, int]:
    whole = {axis: max(axis.extent.hint, axis.extent.value is None) for axis in stage.mdh.axes}
    return whole | {cut.axis: min(cut.length, whole[cut.axis]) for cut in stage.cuts}


def passed_on(stages: Sequence[Mdh]) -> list[Buffer]:
    read = {buffer for mdh in stages for buffer in mdh.inputs}
    return [buffer for mdh in stages for buffer in mdh.outputs if buffer in read]


@dataclass(frozen=True, eq=False)
class TileBuffer(Buffer):
    """An intermediate with one row of `size` elements for each tile; this is row `row`."""

    row: Index


@dataclass(frozen=True, eq=False)
class ThreadBuffer(TileBuffer):
    """An intermediate of which each CUDA thread has `size` elements of its own."""


def tile_layout(group: TileGroup) -> list[TiledStage]:
    """The stages, with each intermediate re-laid as `[tile][the tile's elements]`.

    The row is worked out from each access, not assumed: StitchMemory checks that it is the
    tile's own.
    """
    writers = {}
    for stage in group.stages:
        for store in stage.mdh.stores:
            if store.buffer in group.intermediates:
                writers[store.buffer] = {cut: store.offset.coefficient(cut.axis) for cut in stage.cuts}
    return [replace(stage, mdh=_relaid(stage, writers, group.outputs)) for stage in group.stages]


def _relaid(stage: TiledStage, strides: dict[Buffer, dict[Cut, Index]], outputs: Collection[Buffer]) -> Mdh:
    """`strides` has the cuts of each intermediate's writer, and their strides in it."""
    fixed = {cut.axis for cut in stage.cuts if not isinstance(cut, HaloCut)}

    def relay(term: Term) -> Term:
        if isinstance(term, Load) and term.buffer in strides:
            whole = [axis for axis in stage.mdh.axes if axis not in fixed]
            narrow, back = narrowed(whole, term.guard)
            (offset,) = substitute([term.offset], narrow)
            buffer, offset = _in_tile(term.buffer, offset, strides[term.buffer])
            row, offset = substitute([buffer.row, offset], back)
            if narrow:  # reads inside the offset have lost the guards that then seemed to be true
                row, offset = guarded(row, term.guard), guarded(offset, term.guard)
            return load(TileBuffer(buffer.name, buffer.dtype, buffer.size, row), offset, term.guard)
        return term

    stores = []
    for store in stage.mdh.rewritten(relay).stores:
        if store.buffer in strides:
            stores.append(
                Store(
                    *_in_tile(store.buffer, store.offset, strides[store.buffer]),
                    store.value,
                    store.guard,
                )
            )
        if store.buffer not in strides or store.buffer in outputs:
            stores.append(store)
    return replace(stage.mdh, stores=tuple(stores))


def _in_tile(buffer: Buffer, offset: Index, strides: dict[Cut, Index]) -> tuple[TileBuffer, Index]:
    """See the buffer as `[rest, cut axis, rest, …]`, and keep only a tile's length of each cut axis."""
    coordinates: list[Index] = []
    shape: list[Index] = []
    tile = dict.fromkeys(strides, ZERO)
    above = buffer.size
    for cut, stride in sorted(strides.items(), key=lambda each: -each[1].hint):
        period = stride * cut.axis.extent
        along = offset // stride % cut.axis.extent
        tile[cut] = cut.tile.index if isinstance(cut, HaloCut) else along // cut.length
        start = cut.start(tile[cut]) if isinstance(cut, HaloCut) else tile[cut] * cut.length
        coordinates += [offset // period, along - start]
        shape += [above // period, as_index(cut.length)]
        offset, above = offset % stride, stride
    row = flatten(list(tile.values()), [cut.count for cut in strides])
    shape.append(above)
    return TileBuffer(buffer.name, buffer.dtype, product(shape), row), flatten([*coordinates, offset], shape)
