"""Lay a contraction's constant operand out in panels, at compile time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.schedule.tiles import Cut
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import ZERO, Axis, Index, as_index, flatten, least, product
from relay_passes.expr.scalar import Buffer, Fold, Load, Scalar, Weight, load
from relay_passes.expr.term import find, substitute


@dataclass(frozen=True)
class Packing:
    """`buffer[batch, panel, depth, column in panel] = value`, with the last panel zero-padded."""

    buffer: Weight
    value: Scalar
    batch: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    width: int

    @property
    def sources(self) -> list[Buffer]:
        return list(dict.fromkeys(read.buffer for read in find([self.value], Load)))

    def array(self, arrays: Mapping[Buffer, np.ndarray]) -> np.ndarray:
        groups = (self.batch, self.depth, self.columns)
        batch, depth, columns = (_extent(axes).hint for axes in groups)
        values = evaluate(self.value, sum(groups, ()), (), arrays).reshape(batch, depth, columns)
        packed = np.zeros((batch, -(-columns // self.width), depth, self.width), self.buffer.dtype)
        for panel, start in enumerate(range(0, columns, self.width)):
            packed[:, panel, :, : columns - start] = values[:, :, start : start + self.width]
        return packed.reshape(-1)


def pack_weight(
    roles: Contraction, width: int, name: str, cuts: Sequence[Cut] = ()
) -> tuple[Mdh, Packing] | None:
    """Where `cuts` would start a tile inside a panel, each tile gets panels of its own."""
    mdh = roles.mdh
    if None in (_extent(axes).value for axes in (roles.batch, mdh.reduced, roles.columns)):
        return None
    own = [cut for cut in cuts if cut.axis in roles.columns]
    lined_up = all(
        cut.axis is roles.columns[0] and (_extent(roles.columns[1:]) * cut.length % width) is ZERO
        for cut in own
    )
    value, batch, columns = roles.right, roles.batch, roles.columns
    places: dict[Axis, Index] = {}
    for cut in () if lined_up else own:
        tile, within = (
            Axis(f"{cut.axis.name}_tile", cut.count),
            Axis(f"{cut.axis.name}_within", as_index(cut.length)),
        )
        (value,) = substitute(
            [value], {cut.axis: least(tile.index * cut.length + within.index, cut.axis.extent - 1)}
        )
        batch, columns = (*batch, tile), tuple(within if axis is cut.axis else axis for axis in columns)
        places |= {tile: cut.axis.index // cut.length, within: cut.axis.index % cut.length}
    shape = [_extent(batch), _extent(columns).ceildiv(width), _extent(mdh.reduced), as_index(width)]
    buffer, column = Weight(name, roles.right.dtype, product(shape)), _position(columns)
    offset = flatten([_position(batch), column // width, _position(mdh.reduced), column % width], shape)
    (read,) = substitute([load(buffer, offset)], places)
    factors = (read, roles.left) if mdh.folds[0].operand.children[0] is roles.right else (roles.left, read)
    packed = mdh.substituted({mdh.folds[0]: Fold("add", factors[0] * factors[1])})
    return packed, Packing(buffer, value, batch, mdh.reduced, columns, width)


def _extent(axes: tuple[Axis, ...]) -> Index:
    return product(axis.extent for axis in axes)


def _position(axes: tuple[Axis, ...]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])
