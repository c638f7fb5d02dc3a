"""The scales and zero points of ONNX's quantized operators: checking them, and applying them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Node
from apollo_tvm.frontend.ops.broadcasting import equalized
from apollo_tvm.frontend.ops.nibbles import in_nibbles, unpacked
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.bindings import array_of, as_constant, is_constant
from relay_passes.expr.index import ONE, Index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.ranges import type_range
from relay_passes.expr.scalar import is_float

FOUR_BIT_TYPES = ("int4", "uint4")


class FourBits(str):
    """A 4-bit constant. To the operators that cannot take one, it is the name of an unsupported type."""

    levels: np.ndarray
    """Moved, if they are signed, to start at 0."""

    @staticmethod
    def of(array: np.ndarray) -> FourBits:
        made = FourBits(array.dtype.name)
        made.levels = (array.astype("int8") + made.origin).astype("uint8")
        return made

    @property
    def origin(self) -> int:
        return 8 if self == "int4" else 0


@dataclass(frozen=True)
class Spread:
    """How scales lie along a tensor: one for each position on `axis`, or for each `block` of them."""

    axis: int = 1
    block: int = 0


PER_CHANNEL = Spread()


def scale_for(node: Node, scale: Any, shape: list[Index], spread: Spread, name: str = "scale") -> Expr:
    """As float32, ready to be broadcast to `blocked(shape, spread)`."""
    if scale is None or isinstance(scale, str) or not is_float(dtype_of(scale)):
        raise ValueError(f"its {name} must be a tensor of floats")
    if is_constant(scale) and not np.isfinite(array_of(scale).astype("float32")).all():
        raise ValueError(f"its {name} is not finite")
    return R.astype(_laid_along(node, scale, shape, spread, name), "float32")


def zero_for(
    node: Node, zero: Any, dtype: str, shape: list[Index], spread: Spread, name: str = "zero point"
) -> Expr:
    """As int32, likewise."""
    if (given := zero if isinstance(zero, str) else dtype_of(zero)) != dtype:
        raise ValueError(f"its {name} is {given}, but the tensor is {dtype}")
    zero = as_constant(zero.levels) if isinstance(zero, FourBits) else zero
    return R.astype(_laid_along(node, zero, shape, spread, name), "int32")


def _laid_along(node: Node, given: Expr, shape: list[Index], spread: Spread, name: str) -> Expr:
    if product(own := shape_of(given)) is ONE and not (spread.block and len(own) == len(shape)):
        return R.reshape(given, [])
    axis = _axis_of(shape, spread)
    wanted = [shape[axis]]
    if spread.block:
        wanted = [*shape[:axis], shape[axis].ceildiv(spread.block), *shape[axis + 1 :]]
    pairs = zip(own, wanted, strict=False)
    if len(own) != len(wanted) or any((a - b).value for a, b in pairs):
        blocks = f" in blocks of {spread.block}" * bool(spread.block)
        raise ValueError(
            f"its {name} has the shape {_text(own)}, "
            f"but axis {axis} of {_text(shape)}{blocks} needs {_text(wanted)}"
        )
    given = equalized(node.builder, given, wanted, node.title)
    if not spread.block:
        return R.reshape(given, shape_expr([*wanted, *[1] * (len(shape) - 1 - axis)]))
    if blocked(shape, spread) != shape:
        return R.expand_dims(given, axis + 1)

    def for_each(data: te.Tensor, lengths: Any) -> te.Tensor:
        return te.compute(
            lengths, lambda *i: data(*i[:axis], i[axis] // spread.block, *i[axis + 1 :]), "blocks"
        )

    return node.builder.emit_te(for_each, given, shape_expr(shape))


def blocked(shape: list[Index], spread: Spread) -> list[Index]:
    """With the axis cut into its blocks, if they are all whole."""
    if spread.block < 0:
        raise ValueError(f"its block size is {spread.block}")
    axis = _axis_of(shape, spread) if spread.block else 0
    if not spread.block or not shape[axis].value or (shape[axis] % spread.block).value:
        return shape
    return [*shape[:axis], shape[axis] // spread.block, ONE * spread.block, *shape[axis + 1 :]]


def _axis_of(shape: list[Index], spread: Spread) -> int:
    if len(shape) == 1 and not spread.block:
        return 0
    if not -len(shape) <= spread.axis < len(shape):
        raise ValueError(f"its scales lie along axis {spread.axis}, which a tensor of {_text(shape)} lacks")
    return spread.axis % len(shape)


def _text(shape: list[Index]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _reshaped(node: Node, x: Expr, shape: list[Index]) -> Expr:
    x = node.builder.normalize(x)
    return x if shape_of(x) == shape else R.reshape(x, shape_expr(shape))


def steps(node: Node, x: Any, zero: Any, spread: Spread, name: str = "zero point") -> Expr:
    """`x - zero` in int32, in the shape `blocked(…)`."""
    dtype = x if isinstance(x, str) else dtype_of(x)
    if is_float(dtype) or dtype == "bool":
        raise ValueError(f"it takes quantized integers, not {dtype}")
    wide = node.builder.normalize(
        _widened(node, x, spread) if isinstance(x, FourBits) else R.astype(x, "int32")
    )
    shape = shape_of(wide)
    wide = _reshaped(node, wide, blocked(shape, spread))
    if zero is not None:
        return R.subtract(wide, zero_for(node, zero, dtype, shape, spread, name))
    return R.subtract(wide, relax.const(x.origin, "int32")) if isinstance(x, FourBits) and x.origin else wide


def _widened(node: Node, x: FourBits, spread: Spread) -> Expr:
    """Pairs lie along what is most likely a matmul's depth, so that neighbouring columns keep a lane each."""
    rank = x.levels.ndim
    axis = (spread.axis if spread.block else int(spread.axis % max(rank, 1) == 0)) % max(rank, 1)
    if not rank or x.levels.shape[axis] % 2:
        return R.astype(as_constant(x.levels), "int32")
    return node.builder.emit(unpacked(node.builder, in_nibbles(x.levels, axis), 4, axis))


def dequantized(node: Node, x: Any, scale: Any, zero: Any, spread: Spread = PER_CHANNEL) -> Expr:
    shape = [ONE * n for n in x.levels.shape] if isinstance(x, FourBits) else shape_of(x)
    result = R.multiply(
        R.astype(steps(node, x, zero, spread), "float32"), scale_for(node, scale, shape, spread)
    )
    return node.builder.normalize(_reshaped(node, result, shape))


def quantized(node: Node, x: Expr, scale: Any, zero: Any, dtype: str, spread: Spread = PER_CHANNEL) -> Expr:
    """In float32, as in ONNX Runtime: float16 cannot hold the levels of 16 bits."""
    shape = shape_of(x := node.builder.normalize(x))
    wide = R.astype(_reshaped(node, x, blocked(shape, spread)), "float32")
    origin = None if zero is None else zero_for(node, zero, dtype, shape, spread)
    return _reshaped(
        node, saturated(R.divide(wide, scale_for(node, scale, shape, spread)), origin, dtype), shape
    )


def saturated(steps: Expr, origin: Expr | None, dtype: str) -> Expr:
    """NaN becomes the least level, as in ONNX Runtime. Rounding comes last, where the conversion does it."""
    if dtype not in ("int8", "uint8", "int16", "uint16"):
        raise NotImplementedError(f"{dtype} is not supported")
    origin = relax.const(0, "int32") if origin is None else R.astype(origin, "int32")
    low, high = (R.astype(R.subtract(relax.const(n, "int32"), origin), "float32") for n in type_range(dtype))
    within = R.minimum(R.where(R.less(low, steps), steps, low), high)
    return R.astype(R.add(R.astype(R.round(within), "int32"), origin), dtype)


def dynamically_quantized(node: Node, x: Expr) -> tuple[Expr, Expr, Expr]:
    """The levels, scale and zero point. An input of zeros has scale 1.

    The extremes are taken row by row first, which the producer's tile loop can do.
    """
    emit, number = node.builder.normalize, lambda value: relax.const(value, dtype_of(x))
    least, greatest = (each(each(x, [-1]) if x.ty.ndim > 1 else x) for each in (R.min, R.max))
    low = emit(R.minimum(least, number(0)))
    span = emit(R.subtract(R.maximum(greatest, number(0)), low))
    scale = emit(R.where(R.equal(span, number(0)), number(1), R.divide(span, number(255))))
    origin = emit(R.round(R.clip(R.negative(R.divide(low, scale)), 0, 255)))
    return emit(saturated(R.divide(x, scale), origin, "uint8")), scale, emit(R.astype(origin, "uint8"))
