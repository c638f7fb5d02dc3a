"""Lay a contraction's constant operand out in panels, at compile time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from apollo_tvm.mdh.contraction import Contraction
from apollo_tvm.mdh.form import Mdh
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import Axis, Index, as_index, flatten, product
from relay_passes.expr.scalar import Buffer, Fold, Load, Scalar, Weight, load
from relay_passes.expr.term import find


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


def pack_weight(roles: Contraction, width: int, name: str) -> tuple[Mdh, Packing] | None:
    mdh = roles.mdh
    batch, depth, columns = (_extent(axes) for axes in (roles.batch, mdh.reduced, roles.columns))
    if None in (batch.value, depth.value, columns.value):
        return None
    shape = [batch, columns.ceildiv(width), depth, as_index(width)]
    buffer = Weight(name, roles.right.dtype, product(shape))
    column = _position(roles.columns)
    offset = flatten([_position(roles.batch), column // width, _position(mdh.reduced), column % width], shape)
    packed = mdh.substituted({mdh.folds[0]: Fold("add", roles.left * load(buffer, offset))})
    return packed, Packing(buffer, roles.right, roles.batch, mdh.reduced, roles.columns, width)


def _extent(axes: tuple[Axis, ...]) -> Index:
    return product(axis.extent for axis in axes)


def _position(axes: tuple[Axis, ...]) -> Index:
    return flatten([axis.index for axis in axes], [axis.extent for axis in axes])
