"""Let a gather read a tied weight from the panels that a matmul has it in, so that it is stored once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from apollo_tvm.schedule.function import Scheduled
from apollo_tvm.schedule.layout import TileGroup
from apollo_tvm.schedule.packing import Packing
from relay_passes.expr.axes import digits
from relay_passes.expr.index import Axis, Index, unflatten
from relay_passes.expr.scalar import Buffer, Load, Lookup, Weight, load
from relay_passes.expr.term import Term, find, substitute


@dataclass(frozen=True)
class Panels:
    packing: Packing
    buffer: Weight
    offset: Index
    order: list[Axis]
    """The packing's axes as they lie in the source, slowest first."""


def panels_by_source(kernels: Iterable[Scheduled]) -> dict[Buffer, Panels]:
    """Of the weights that some packing holds whole and unchanged."""
    found = {}
    for packing in (each for kernel in kernels for each in kernel.packings):
        read, offset, axes = packing.without_tiles()
        if isinstance(read, Load) and read.buffer.dtype == packing.buffer.dtype:
            order = digits(read.offset, axes, read.buffer.size)
            if order is not None:
                buffer = Weight(f"{read.buffer.name}_panels", read.buffer.dtype, packing.buffer.size)
                found[read.buffer] = Panels(packing, buffer, offset, order[::-1])
    return found


def gathering_from(tiling: TileGroup, panels: Mapping[Buffer, Panels]) -> TileGroup:
    def redirect(term: Term) -> Term:
        if not isinstance(term, Load) or term.buffer not in panels or not find([term.offset], Lookup):
            return term
        found = panels[term.buffer]
        point = dict(
            zip(found.order, unflatten(term.offset, [axis.extent for axis in found.order]), strict=True)
        )
        return load(found.buffer, substitute([found.offset], point)[0], term.guard)

    stages = (
        replace(stage, mdh=stage.mdh.rewritten(redirect))
        if not panels.keys().isdisjoint(stage.mdh.inputs)
        else stage
        for stage in tiling.stages
    )
    return replace(tiling, stages=tuple(stages))
