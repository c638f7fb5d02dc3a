"""A tile of an MDH is again an MDH, over shorter axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.index import Axis, Index, Least, as_index, greatest, least, product


@dataclass(frozen=True)
class Cut:
    """An axis that is shared out among tiles, `length` iterations to each."""

    axis: Axis
    length: int

    def __post_init__(self) -> None:
        assert self.length > 0, "there would be no tiles"

    @property
    def count(self) -> Index:
        return self.axis.extent.ceildiv(self.length)

    @property
    def step(self) -> int:
        """From the start of one tile to that of the next."""
        return self.length


@dataclass(frozen=True)
class HaloCut(Cut):
    """Each tile takes the iterations that a later stage's tile will read, so neighbours may overlap."""

    tile: Axis
    """Stands for the tile's coordinate, until `restrict` gives it a value."""
    pitch: int
    shift: int

    @property
    def count(self) -> Index:
        return self.tile.extent

    @property
    def step(self) -> int:
        return self.pitch

    @property
    def is_partition(self) -> bool:
        """Whether it cuts as a plain `Cut` would."""
        return (self.pitch, self.shift, self.count) == (self.length, 0, super().count)

    def start(self, coordinate: Index) -> Index:
        """It may lie before the axis, where nothing is computed."""
        return coordinate * self.pitch + self.shift


def fixed_first(cuts: Iterable[Cut]) -> tuple[Cut, ...]:
    """Cores take consecutive tiles, so this shares the work evenly whatever the symbolic counts are."""
    return tuple(sorted(cuts, key=lambda cut: cut.count.value is None))


def tile_count(cuts: Sequence[Cut]) -> Index:
    return product(cut.count for cut in cuts)


def restrict(mdh: Mdh, cuts: Sequence[Cut], coordinates: Sequence[Index]) -> Mdh:
    """The part of `mdh` that the tile at `coordinates` computes. Axes keep their names."""
    parts, values = {}, {}
    for cut, coordinate in zip(cuts, coordinates, strict=True):
        if isinstance(cut, HaloCut):
            values[cut.tile] = coordinate
        if isinstance(cut, HaloCut) and not cut.is_partition:
            start = greatest(cut.start(coordinate), 0)
            end = least(cut.start(coordinate) + cut.length, cut.axis.extent)
            extent = Least(as_index(cut.length), greatest(end - start, 0)).index
        else:
            start, even = coordinate * cut.length, cut.axis.extent.exact_quotient(as_index(cut.length))
            extent = least(cut.length, cut.axis.extent - start) if even is None else as_index(cut.length)
        parts[cut.axis] = [Axis(cut.axis.name, extent)]
        # A partial result's place is known after the fold, where the folded axis has no value.
        alone = mdh.block == (cut.axis, 1)
        values[cut.axis] = start if alone else start + parts[cut.axis][0].index
    return replace(mdh.substituted(values).with_axes(parts), block=None)


def cut_outermost(axes: Sequence[Axis], inner: int, wanted: int, multiple: int = 1) -> list[Cut]:
    """Cut `axes` so that a tile holds about `wanted` iterations, `inner` of them per point.

    The last axis is cut only at multiples of `multiple`.
    """
    for at in reversed(range(len(axes))):
        extent = max(axes[at].extent.hint, 1)
        if inner * extent >= 2 * wanted or (axes[at].extent.value is None and at < len(axes) - 1):
            length = even_length(axes[at], max(wanted // inner, 1), multiple if at == len(axes) - 1 else 1)
            return [*(Cut(axis, 1) for axis in axes[:at]), Cut(axes[at], length)]
        inner *= extent
    symbolic = bool(axes) and axes[0].extent.value is None
    return (
        [Cut(axes[0], -(-wanted * max(axes[0].extent.hint, 1) // inner // multiple) * multiple)]
        if symbolic
        else []
    )


def even_length(axis: Axis, wanted: int, multiple: int = 1) -> int:
    """A multiple near `wanted`; one that divides the axis if there is such, so no tile is ragged."""
    wanted = -(-wanted // multiple) * multiple
    extent = axis.extent.value or 0
    nearby = range(wanted, wanted // 2, -multiple)
    return next((length for length in nearby if extent % length == 0), wanted)
