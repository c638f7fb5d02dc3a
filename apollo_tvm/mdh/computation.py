"""What one launch computes, apart from how."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.index import Size
from relay_passes.expr.scalar import Buffer
from relay_passes.expr.term import find


@dataclass(frozen=True)
class Computation:
    stages: tuple[Mdh, ...]
    outputs: tuple[Buffer, ...]

    @cached_property
    def inputs(self) -> list[Buffer]:
        written = {buffer for mdh in self.stages for buffer in mdh.outputs}
        return [b for b in dict.fromkeys(b for mdh in self.stages for b in mdh.inputs) if b not in written]

    @cached_property
    def sizes(self) -> list[Size]:
        extents = [axis.extent for mdh in self.stages for axis in mdh.axes]
        extents += [access.buffer.size for mdh in self.stages for access in mdh.accesses]
        return find([*extents, *(store for mdh in self.stages for store in mdh.stores)], Size)
