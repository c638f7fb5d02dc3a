"""The tile-loop contract: one outermost parallel loop whose body computes one tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.schedule.layout import TileBuffer, TiledStage
from apollo_tvm.schedule.tiles import HaloCut
from relay_passes.expr.index import ONE, Axis, Index, unflatten
from relay_passes.expr.term import find, substitute


class UnknownRow(Exception):
    """The index algebra cannot show that a tile keeps to one row of an intermediate."""


def enter_tile(writer: Writer, stage: TiledStage, tile: Index) -> list[Index]:
    """Bind the coordinates of tile number `tile`, and its rows of the intermediates."""
    counts = [cut.count for cut in stage.cuts]
    numbers = unflatten(tile, counts)
    starts = {
        cut.axis: number * cut.length + Axis("within", ONE * cut.length).index % cut.length
        for cut, number in zip(stage.cuts, numbers, strict=True)
    }
    starts |= {cut.tile: n for cut, n in zip(stage.cuts, numbers, strict=True) if isinstance(cut, HaloCut)}
    for buffer in find(stage.mdh.stores, TileBuffer):
        row = substitute([buffer.row], starts)[0]
        if not row.varies_with.isdisjoint(stage.mdh.axes):
            raise UnknownRow(f"a tile touches a part of {buffer.name} that may be another tile's")
        writer.storage[buffer] = replace(writer.storage[buffer], row=row)
    return [writer.let("at", number, count) for number, count in zip(numbers, counts, strict=True)]


@contextmanager
def nest(writer: Writer, axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
    with ExitStack() as stack:
        yield {axis: stack.enter_context(writer.loop(axis.extent)) for axis in axes}
