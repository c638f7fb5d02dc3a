"""`interpolate`, with PyTorch's coordinates. On an open axis, a small kernel computes them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import resize
from apollo_tvm.frontend.ops.late_array import LateArray, counting, number
from apollo_tvm.frontend.sizes.lengths import require, shape_of
from apollo_tvm.frontend.torch.call import Call, Converter
from apollo_tvm.frontend.torch.nearest import repeats_each
from relay_passes.expr.index import Index, as_index
from relay_passes.limits import FOLDED_ELEMENTS


@dataclass(frozen=True)
class _Axis:
    """Its numbers are NumPy's, or late arrays."""

    number: int
    lengths: tuple[Index, Index]
    old: Any
    new: Any
    at: Any
    """Each result's position."""
    factor: float | None

    def step(self, corners: bool = False) -> Any:
        """From one result to the next, in samples."""
        if corners:
            return np.where(self.new > 1, (self.old - 1) / np.maximum(self.new - 1, 1), 0)
        return 1 / self.factor if self.factor else self.old / self.new


def _axes(c: Call, x: Expr, factors: Sequence[float] | None, exact: type[Any]) -> Iterator[_Axis]:
    shape = shape_of(x)
    for axis in resize.in_quickest_order(shape, dict(list(enumerate(c.shape))[2:])):
        old, new = shape[axis], c.shape[axis]
        numbers = number(c.builder, old), number(c.builder, new), counting(c.builder, new)
        if old.value is not None and new.value is not None:
            numbers = tuple(each.astype(exact) for each in numbers)
        elif c.dtype == "float64" and exact is np.float64:
            raise NotImplementedError("in float64 it needs the image's size")
        else:
            require(c.builder, old + new, 2 * FOLDED_ELEMENTS, "interpolate")
        yield _Axis(axis, (old, new), *numbers, factors[axis - 2] if factors else None)


def _nearest(offset: float, c: Call, x: Expr, size: Any, factors: Sequence[float] | None) -> Expr:
    spatial = range(2, x.ty.ndim)
    times = [(c.shape[axis].exact_quotient(shape_of(x)[axis]) or as_index(0)).value for axis in spatial]
    is_whole = all(times) and (factors is None or list(factors) == times)
    if is_whole and all(
        repeats_each(n or 1, old.value, offset) for n, old in zip(times, shape_of(x)[2:], strict=True)
    ):
        return functools.reduce(lambda y, pair: R.repeat(y, *pair), zip(times, spatial, strict=True), x)
    for axis in _axes(c, x, factors, np.float32):
        step = axis.step()
        if not offset and len(spatial) == 2 and factors:  # at these sizes, torch ignores the factor
            step = np.where(axis.new == axis.old, 1, np.where(axis.new == 2 * axis.old, 0.5, step))
        step = step if isinstance(step, LateArray) else np.float32(step)
        x = resize.pick(c.builder, x, axis.number, np.floor((axis.at + offset) * step))
    return x


def _smooth(kernel: resize.Filter, c: Call, x: Expr, size: Any, corners: bool, factors: Any) -> Expr:
    x = c.operand(x)
    for axis in _axes(c, x, factors, np.float64):
        positions = axis.at * axis.step(True) if corners else (axis.at + 0.5) * axis.step() - 0.5
        if kernel is resize.LINEAR:  # which ignores a factor that leaves the length as it is
            if axis.lengths[0] is axis.lengths[1]:
                continue
            positions = np.where(axis.old == axis.new, axis.at, positions)
        x = resize.interpolate(c.builder, x, axis.number, positions, kernel)
    return x


def _antialiased(kernel: resize.Filter, c: Call, x: Expr, size: Any, corners: bool, factors: Any) -> Expr:
    if c.dtype == "uint8":
        raise NotImplementedError("bytes are not supported; convert them to floats")
    x = c.operand(x)
    for axis in _axes(c, x, factors, np.float64):
        (old, new), step = axis.lengths, axis.step(corners)
        if old is new:
            continue
        step = np.where(axis.old == axis.new, 1, step)
        positions, stretch = (axis.at + 0.5) * step - 0.5, np.maximum(step, 1)
        if not isinstance(stretch, LateArray):
            x = resize.interpolate(
                c.builder, x, axis.number, positions, kernel, stretch=float(stretch), exclude_outside=True
            )
            continue
        require(c.builder, 1, new, "interpolate")
        most = (1 + corners) * old // new + 1
        x = resize.smooth(c.builder, x, axis.number, positions, kernel, stretch, kernel.reach * most, True)
    return x


RESIZING: dict[str, Converter] = {
    **{f"upsample_nearest{n}d.vec": functools.partial(_nearest, 0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d.vec": functools.partial(_nearest, 0.5) for n in (1, 2, 3)},
    **{
        f"upsample_{name}.vec": functools.partial(_smooth, resize.LINEAR)
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "upsample_bicubic2d.vec": functools.partial(_smooth, resize.cubic(-0.75)),
    "_upsample_bilinear2d_aa.vec": functools.partial(_antialiased, resize.LINEAR),
    "_upsample_bicubic2d_aa.vec": functools.partial(_antialiased, resize.cubic(-0.5)),
}
