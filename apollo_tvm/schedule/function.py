"""Layer I's product: a PrimFunc whose body is one tile loop for each stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tvm import tirx

from apollo_tvm.codegen.writer import Storage, Writer
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.schedule.layout import ThreadBuffer, TileBuffer, TiledStage, TileGroup
from apollo_tvm.schedule.packing import Packing
from relay_passes.expr.index import Index, Size, as_index
from relay_passes.expr.scalar import Buffer, Passed
from relay_passes.expr.term import find, walk


@dataclass(frozen=True)
class Scheduled:
    """`function` takes the sizes, the inputs and the outputs, in that order."""

    function: tirx.PrimFunc
    sizes: Sequence[Size]
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    packings: Sequence[Packing]
    """How to make those inputs that are re-laid constants."""
    key: str = ""
    """Equal for equal code on one target, in any process."""


class StageSchedule(Protocol):
    @property
    def stage(self) -> TiledStage: ...

    @property
    def packings(self) -> Sequence[Packing]: ...

    def write(self, writer: Writer) -> None: ...


class ScatterSchedule(Protocol):
    """Each of `owners` takes some of the rows, in `strips` of columns, unless updates are `atomic`."""

    @property
    def scatter(self) -> Scatter: ...

    @property
    def owners(self) -> int: ...

    @property
    def strips(self) -> Index | int: ...

    @property
    def atomic(self) -> bool: ...

    @property
    def bytes_per_second(self) -> float: ...

    def write(self, writer: Writer) -> None: ...


NewWriter = Callable[[dict[Size, tirx.Var]], Writer]


def write_function(
    group: TileGroup, schedules: Sequence[StageSchedule], new_writer: NewWriter, threads: int
) -> Scheduled:
    stages = [each.stage.mdh for each in schedules]
    terms = walk(store for mdh in stages for store in mdh.stores)
    buffers = [each for each in terms if isinstance(each, Buffer)]
    buffers += dict.fromkeys(each.table for each in terms if isinstance(each, Passed))
    inputs = [b for b in buffers if not isinstance(b, TileBuffer) and b not in group.outputs]
    extents = [axis.extent for mdh in stages for axis in mdh.axes] + [buffer.size for buffer in buffers]
    sizes = find([*extents, *(store for mdh in stages for store in mdh.stores)], Size)
    variables = {size: tirx.Var(f"size{n}", "int64") for n, size in enumerate(sizes)}
    writer = new_writer(variables)
    parameters = [*inputs, *group.outputs]
    for buffer in parameters:
        writer.storage[buffer] = Storage(writer.declare(buffer, [writer.extent(buffer.size)]))
    rows = {}
    for buffer in (b for b in buffers if isinstance(b, TileBuffer)):
        key = type(buffer), buffer.name  # two versions of a stage may keep it in different places
        if key not in rows:
            own = [as_index(threads)] if isinstance(buffer, ThreadBuffer) else []
            shape = [writer.extent(extent) for extent in (group.tiles, *own, buffer.size)]
            rows[key] = writer.declare(buffer, shape)
            writer.add(tirx.AllocBuffer(rows[key]))
        writer.storage[buffer] = Storage(rows[key])
    for each in schedules:
        each.write(writer)
    function = tirx.PrimFunc(
        [*variables.values(), *(writer.storage[b].buffer for b in parameters)], writer.finish()
    )
    packings = [packing for each in schedules for packing in each.packings]
    return Scheduled(function.with_attr("tirx.noalias", True), sizes, inputs, group.outputs, packings)


def write_kernel(
    write: Callable[[Writer], None], new_writer: NewWriter, sizes: Sequence[Size], buffers: Sequence[Buffer]
) -> tirx.PrimFunc:
    """For a kernel that is no MDH."""
    variables = {size: tirx.Var(f"size{n}", "int64") for n, size in enumerate(sizes)}
    writer = new_writer(variables)
    for buffer in buffers:
        writer.storage[buffer] = Storage(writer.declare(buffer, [writer.extent(buffer.size)]))
    write(writer)
    parameters = [*variables.values(), *(writer.storage[buffer].buffer for buffer in buffers)]
    return tirx.PrimFunc(parameters, writer.finish()).with_attr("tirx.noalias", True)
