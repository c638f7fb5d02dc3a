"""Find the axes along which several stages can be cut into the same independent tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.canonical import memory_order, step
from apollo_tvm.mdh.contraction import find_contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.plan.batches import BATCH_TILE, batch_rows
from apollo_tvm.schedule.layout import TiledStage
from apollo_tvm.schedule.tiles import Cut, even_length, fixed_first
from relay_passes.expr.axes import split_axis
from relay_passes.expr.guards import narrowed
from relay_passes.expr.index import Axis, Index
from relay_passes.expr.scalar import TRUE, Buffer, Scalar, Weight
from relay_passes.expr.term import find, substitute

SharedAxis = tuple[Axis, ...]
"""One axis of each stage."""
Edges = Callable[[Mdh, Index], Sequence[Index]]
"""The strides at which a stage's access to a buffer has its boundaries."""


@dataclass(frozen=True)
class _Link:
    """Two stages touch one buffer."""

    first: int
    first_offset: Index
    second: int
    second_offset: Index
    dependence: bool
    guard: Scalar = TRUE
    """Of the second stage's read."""


def common_tilings(stages: Sequence[Mdh]) -> Iterator[tuple[TiledStage, ...]]:
    """Every tiling worth costing in which no tile needs another tile's results."""
    stages = aligned(list(stages))
    shared = shared_axes(stages)
    blocks = {(n, mdh.block[0]): mdh.block[1] for n, mdh in enumerate(stages) if mdh.block}

    def tiled(lengths: Sequence[int]) -> tuple[TiledStage, ...]:
        cuts = list(zip(shared, lengths, strict=False))
        return tuple(
            TiledStage(mdh, fixed_first(Cut(axes[n], length) for axes, length in cuts))
            for n, mdh in enumerate(stages)
        )

    if not blocks and all(axis.extent.value is not None for mdh in stages for axis in mdh.axes):
        yield tiled([])
    for at, axes in enumerate(shared):
        fixed = {length for (n, axis), length in blocks.items() if axes[n] is axis}
        if not blocks:
            is_batch = any(axis in batch_rows(mdh) for axis, mdh in zip(axes, stages, strict=True))
            lengths = tile_lengths(axes[0], of_rows=_is_of_rows(stages, axes))
            yield from (tiled([1] * at + [n]) for n in [*lengths, *[BATCH_TILE] * is_batch])
        elif len(fixed) == 1 and all(axes[n] is axis for n, axis in blocks):
            yield tiled([1] * at + [*fixed])


def _is_of_rows(stages: Sequence[Mdh], axes: SharedAxis) -> bool:
    """Whether it counts a product's rows or an image's lines, and no stage's vectors lie along it."""
    pairs = list(zip(stages, axes, strict=True))
    is_row = any((roles := find_contraction(mdh)) and axis in roles.rows for mdh, axis in pairs)
    return is_row and not any(
        axis is memory_order(mdh)[-1] for mdh, axis in pairs if not find_contraction(mdh)
    )


def tile_lengths(axis: Axis, of_rows: bool) -> list[int]:
    extent = max(axis.extent.hint, 1)
    powers = [1 << n for n in range(extent.bit_length())]
    sixes = [length for length in (12, 24, 48, 96) if extent > 2 * length]  # for register tiles of 6 rows
    if axis.extent.value is None:
        return sorted(powers + sixes)
    even = [even_length(axis, length, min(length, 8)) for length in powers]
    balanced = [-(-extent // parts // 8) * 8 for parts in (2, 4, 8, 16)]
    balanced += [-(-extent // parts) for parts in (2, 4, 8, 16) if of_rows]
    return sorted({length for length in powers + even + balanced + sixes if 0 < length < extent})


def links_of(stages: Sequence[Mdh]) -> list[_Link]:
    """Each read with the write that it depends on, or else with an earlier read of that buffer."""
    written: dict[Buffer, tuple[int, Index]] = {}
    read: dict[Buffer, tuple[int, Index]] = {}
    links = []
    for n, mdh in enumerate(stages):
        for load in mdh.loads:
            if load.buffer in written:
                links.append(_Link(*written[load.buffer], n, load.offset, True, load.guard))
            elif (
                not isinstance(load.buffer, Weight) and read.setdefault(load.buffer, (n, load.offset))[0] != n
            ):
                links.append(_Link(*read[load.buffer], n, load.offset, False))
        written |= {store.buffer: (n, store.offset) for store in mdh.stores}
    return links


def spans_of(mdh: Mdh, offset: Index) -> dict[Axis, tuple[Index, Index]]:
    """For each axis that walks forward through a buffer, its stride and where it ends."""
    strides = {axis: offset.stride(axis) for axis in mdh.axes}
    return {
        axis: (s, s * axis.extent)
        for axis, s in strides.items()
        if s is not None and s.hint > 0 and not s.varies_with
    }


def _ends_of_axes(mdh: Mdh, offset: Index) -> list[Index]:
    return [edge for axis, span in spans_of(mdh, offset).items() if axis in mdh.kept for edge in span]


def aligned(stages: list[Mdh], edges_of: Edges = _ends_of_axes) -> list[Mdh]:
    """Split an axis wherever a linked stage has a boundary inside it: 96 rows as 12 heads of 8."""
    while found := next(_splits(stages, edges_of), None):
        n, axis, (outer, inner) = found
        mdh = stages[n].substituted({axis: outer.index * inner.extent + inner.index})
        stages[n] = mdh.with_axes({axis: [outer, inner]})
    return stages


def _splits(stages: Sequence[Mdh], edges_of: Edges) -> Iterator[tuple[int, Axis, tuple[Axis, Axis]]]:
    for link in links_of(stages):
        sides = [(link.first, link.first_offset), (link.second, link.second_offset)]
        for (n, own), (other, theirs) in itertools.permutations(sides):
            edges = edges_of(stages[other], theirs)
            for axis, (stride, _) in spans_of(stages[n], own).items():
                for edge in edges if axis in stages[n].kept else ():
                    inner = edge.exact_quotient(stride)
                    if inner is not None and (halves := split_axis(axis, inner)):
                        yield n, axis, halves


def shared_axes(stages: Sequence[Mdh]) -> list[SharedAxis]:
    links = links_of(stages)
    shared = []
    for axis in _cuttable(stages[0]):
        chosen = {0: axis}
        while match := next(_matches(stages, links, chosen), None):
            chosen[match[0]] = match[1]
        dependences = (link for link in links if link.dependence)
        if len(chosen) == len(stages) and all(_stays_in_tile(link, chosen) for link in dependences):
            shared.append(tuple(chosen[n] for n in range(len(stages))))
    shared = [
        axes for at, axes in enumerate(shared) if not any(_overlap(axes, other) for other in shared[:at])
    ]
    # Batch axes go outermost: cutting rows below them lets a tile reuse one right-hand matrix.
    batch = {
        (n, axis) for n, mdh in enumerate(stages) if (roles := find_contraction(mdh)) for axis in roles.batch
    }
    return sorted(
        shared,
        key=lambda axes: (batch.isdisjoint(enumerate(axes)), -step(stages[0].stores[0].offset, axes[0])),
    )


def _overlap(first: SharedAxis, second: SharedAxis) -> bool:
    return any(a is b for a, b in zip(first, second, strict=True))


def _cuttable(mdh: Mdh) -> tuple[Axis, ...]:
    return mdh.kept + ((mdh.block[0],) if mdh.block else ())


def _matches(
    stages: Sequence[Mdh], links: Sequence[_Link], chosen: dict[int, Axis]
) -> Iterator[tuple[int, Axis]]:
    for link in sorted(links, key=lambda link: not link.dependence):
        sides = [(link.first, link.first_offset), (link.second, link.second_offset)]
        for (known, offset), (n, own) in itertools.permutations(sides):
            if known in chosen and n not in chosen:
                span = spans_of(stages[known], offset).get(chosen[known])
                matching = (axis for axis, other in spans_of(stages[n], own).items() if other == span)
                yield from ((n, axis) for axis in matching if axis in _cuttable(stages[n]))


def _stays_in_tile(link: _Link, chosen: dict[int, Axis]) -> bool:
    """Whether writer and reader agree that one digit of the offset is the shared axis."""
    writer, reader = chosen[link.first], chosen[link.second]
    stride = link.first_offset.stride(writer)
    if stride is None or stride.hint <= 0 or writer.extent is not reader.extent:
        return False
    others = [axis for axis in find([link.guard], Axis) if axis is not reader]
    (read,) = substitute([link.second_offset], narrowed(others, link.guard)[0])
    sides = ((link.first_offset, writer), (read, reader))
    return all(offset // stride % axis.extent is axis.index for offset, axis in sides)
