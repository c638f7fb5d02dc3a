"""Make the constants that kernels read in panels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import relax

from apollo_tvm.schedule.packing import Packing
from relay_passes.bindings import array_of, as_constant
from relay_passes.expr.index import Axis
from relay_passes.expr.scalar import Buffer, Weight
from relay_passes.expr.term import substitute


class PackedWeights:
    """Packs a weight once for each layout, whichever kernel, or variant of the model, asks for it."""

    def __init__(self) -> None:
        self._made: dict[Any, relax.Expr] = {}

    def constant(self, packing: Packing, sources: Mapping[Buffer, relax.Expr]) -> relax.Expr:
        groups = packing.batch, packing.depth, packing.columns
        names: dict[Any, Any] = {a: Axis(f"a{n}", a.extent).index for n, a in enumerate(sum(groups, ()))}
        names |= {b: Weight(f"w{n}", b.dtype, b.size) for n, b in enumerate(sources)}
        layout = tuple(tuple(axis.extent for axis in axes) for axes in groups), packing.width, packing.group
        key = *substitute([packing.value], names), layout, packing.buffer.dtype, *sources.values()
        if key not in self._made:
            arrays = {buffer: array_of(each) for buffer, each in sources.items()}
            self._made[key] = as_constant(packing.array(arrays), is_own=True)
        return self._made[key]
