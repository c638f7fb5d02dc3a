"""Lay a contraction's constant operand out in panels, at compile time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from apollo_tvm.mdh.contraction import Contraction, is_weight
from apollo_tvm.mdh.form import Mdh, Store
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.schedule.tiles import Cut
from relay_passes.bindings import aligned_zeros
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import ZERO, Axis, Index, as_index, flatten, least, product, unflatten
from relay_passes.expr.scalar import (
    TRUE,
    Buffer,
    Fold,
    Load,
    Scalar,
    Weight,
    apply,
    bytes_of,
    cast,
    constant,
    load,
    not_negative,
    select,
)
from relay_passes.expr.term import find, substitute

_SHARE_BYTES = 1 << 21  # what makes another thread worth starting


@dataclass(frozen=True)
class Packing:
    """`buffer[batch, panel, group of the depth, column in panel, depth in group] = value`, zero-padded."""

    buffer: Weight
    value: Scalar
    batch: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    width: int
    group: int
    cuts: tuple[Cut, ...] = ()
    """Of the columns, if each tile starts a panel of its own. The tiles are then the last of `batch`."""

    def without_tiles(self) -> tuple[Scalar, Index, list[Axis]]:
        """The value and its offset over the weight's own axes, and those."""
        whole: dict[Axis, Index] = {}
        for cut in self.cuts:
            whole |= dict(zip(_places(cut), (ZERO, cut.axis.index), strict=True))
        places = {axis: place for cut in self.cuts for axis, place in _places(cut).items()}
        axes = [axis for axis in (*self.batch, *self.depth, *self.columns) if axis not in whole]
        axes += [cut.axis for cut in self.cuts]
        return substitute([self.value], whole)[0], substitute([self.offset], places)[0], axes

    @property
    def sources(self) -> list[Buffer]:
        return list(dict.fromkeys(read.buffer for read in find([self.value], Load)))

    @property
    def offset(self) -> Index:
        depth, column = _position(self.depth), _position(self.columns)
        parts = [column // self.width, depth // self.group, column % self.width, depth % self.group]
        return flatten(
            [_position(self.batch), *parts],
            _shape(self.batch, self.depth, self.columns, self.width, self.group),
        )

    def as_stage(self) -> Mdh:
        """What `array` computes, for weights that a function prepares."""
        extents = _shape(self.batch, self.depth, self.columns, self.width, self.group)
        position = Axis("position", self.buffer.size)
        batch, panel, group, column, step = unflatten(position.index, extents)
        places: dict[Axis, Index] = {}
        inside = TRUE
        for own, at in (
            (self.batch, batch),
            (self.depth, group * self.group + step),
            (self.columns, panel * self.width + column),
        ):
            places |= zip(own, unflatten(least(at, _extent(own) - 1), [a.extent for a in own]), strict=True)
            inside = apply("and", inside, not_negative(_extent(own) - 1 - at))
        (value,) = substitute([self.value], places)
        value = select(inside, value, constant(0, value.dtype))
        return Mdh((position,), (), (Store(self.buffer, position.index, value, TRUE),))

    def array(self, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
        groups = (self.batch, self.depth, self.columns)
        batch, depth, columns = (_extent(axes).hint for axes in groups)
        values = evaluate(self.value, sum(groups, ()), (), arrays).reshape(batch, depth, columns)
        packed = aligned_zeros([n.hint for n in _shape(*groups, self.width, self.group)], self.buffer.dtype)

        def fill(panels: np.ndarray) -> None:
            for panel, n in itertools.product(panels, range(self.group)):
                part = values[:, n :: self.group, panel * self.width : (panel + 1) * self.width]
                packed[:, panel, : part.shape[1], : part.shape[2], n] = part

        shares = np.array_split(
            np.arange(packed.shape[1]), min(packed.nbytes // _SHARE_BYTES + 1, core_count())
        )
        with ThreadPoolExecutor(len(shares)) as threads:
            list((threads.map if shares[1:] else map)(fill, shares))
        return packed.reshape(-1)


def narrow_loads(roles: Contraction, dtype: str) -> list[Load]:
    """What a weight is decoded from, if that takes less room than its values would as `dtype`."""
    loads, reduced = find([roles.right], Load), roles.mdh.reduced
    if not is_weight(roles.right) or any(
        each.guard is not TRUE or find([each.offset], Load) for each in loads
    ):
        return []
    stored = sum(bytes_of(each.buffer.dtype) * _extent(_along(each, reduced)).hint for each in loads)
    return loads if stored < bytes_of(dtype) * _extent(reduced).hint else []


def pack_weight(
    roles: Contraction, width: int, name: str, cuts: Sequence[Cut], dtype: str, group: int, is_shared: bool
) -> tuple[Mdh, list[Packing]] | None:
    """Narrow weights stay so: each tensor that they are decoded from gets panels of its own.

    Where `cuts` would start a tile inside a panel, each tile does too. So it does where its panels would lie
    apart, unless the layout `is_shared` with other tilings.
    """
    mdh = roles.mdh
    if None in (_extent(axes).value for axes in (roles.batch, mdh.reduced, roles.columns)):
        return None
    own = [cut for cut in cuts if cut.axis in roles.columns]
    lined_up = all(
        cut.axis is roles.columns[0] and (_extent(roles.columns[1:]) * cut.length % width) is ZERO
        for cut in own
    )
    last = roles.columns[-1]
    runs = [last.extent.hint, *(cut.length for cut in own if cut.axis is last)]
    lined_up |= is_shared and all(run % width == 0 for run in runs)
    batch, columns = roles.batch, roles.columns
    places: dict[Axis, Index] = {}
    in_tile: dict[Axis, Index] = {}
    apart = () if lined_up else tuple(own)
    for cut in apart:
        tile, within = _places(cut)
        in_tile[cut.axis] = least(tile.index * cut.length + within.index, cut.axis.extent - 1)
        batch, columns = (*batch, tile), tuple(within if axis is cut.axis else axis for axis in columns)
        places |= _places(cut)
    loads, packings, reads = narrow_loads(roles, dtype), [], {}
    for n, part in enumerate(loads or [roles.right]):
        depth = _along(part, mdh.reduced) if loads else mdh.reduced
        layout = batch, depth, columns, width, group if depth[-1:] == mdh.reduced[-1:] else 1
        stored = part.buffer.dtype if isinstance(part, Load) and loads else dtype
        buffer = Weight(name + f"_{n}" * bool(n), stored, product(_shape(*layout)))
        packings.append(Packing(buffer, substitute([part], in_tile)[0], *layout, apart))
        reads[part] = cast(substitute([load(buffer, packings[-1].offset)], places)[0], part.dtype)
    (read,) = substitute([roles.right], reads)
    factors = (read, roles.left) if mdh.folds[0].operand.children[0] is roles.right else (roles.left, read)
    return mdh.substituted({mdh.folds[0]: Fold("add", factors[0] * factors[1])}), packings


def _places(cut: Cut) -> dict[Axis, Index]:
    """An axis for the tile and one within it, and their values."""
    name, index = cut.axis.name, cut.axis.index
    return {
        Axis(f"{name}_tile", cut.count): index // cut.length,
        Axis(f"{name}_within", as_index(cut.length)): index % cut.length,
    }


def _shape(
    batch: tuple[Axis, ...], depth: tuple[Axis, ...], columns: tuple[Axis, ...], width: int, group: int
) -> list[Index]:
    panels, groups = _extent(columns).ceildiv(width), _extent(depth).ceildiv(group)
    return [_extent(batch), panels, groups, as_index(width), as_index(group)]


def _along(value: Scalar, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis in value.varies_with)


def _extent(axes: tuple[Axis, ...]) -> Index:
    return product(axis.extent for axis in axes)


def _position(axes: tuple[Axis, ...]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])
