"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.digest import digest
from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.onnx.quantization import FourBits, Spread, dequantized, saturated, scale_for
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.nibbles import unpacked
from apollo_tvm.frontend.ops.updates import position
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.bindings import array_of, as_constant, is_constant
from relay_passes.expr.index import ONE, ZERO, as_index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float

INT8_ACCURACY = 4  # the `accuracy_level` that allows activations of 8 bits
SMALLEST = 2.0**-126


def _bits_and_block(node: Node) -> tuple[int, int]:
    bits, block = node.attrs.get("bits", 4), node.attrs.get("block_size", 128)
    if bits not in (2, 4, 8):
        raise ValueError(f"its weights have {bits} bits, and not 2, 4 or 8")
    if block < 16 or block & (block - 1):
        raise ValueError(f"its block size is {block}, which is no power of 2 from 16 up")
    return bits, block


def _holding(node: Node, x: Any, shape: list[int], name: str) -> Expr:
    """Files have these flat, or in any of several shapes. A tied table and its product get one constant."""
    if isinstance(x, str) or product(shape_of(x)).value != math.prod(shape):
        count = "another type" if isinstance(x, str) else f"{product(shape_of(x))} elements"
        raise ValueError(f"its {name} has {count}, but needs the shape {shape}")
    if not is_constant(x):
        return node.builder.normalize(R.reshape(x, shape))
    array = np.ascontiguousarray(array_of(x)).reshape(shape)
    key = "holding", digest([array.view("uint8").data]), array.dtype, array.shape
    return node.importer.once(key, lambda: as_constant(array))


def _in_halves(packed: Expr) -> Expr:
    first, second = np.split(array_of(packed), 2, -1)
    even, odd = first & 15 | second << 4, first >> 4 | second & 240
    return as_constant(np.stack([even, odd], -1).reshape(*first.shape[:-1], 1, -1))


def _decoded(
    node: Node,
    packed: Expr,
    scales: Expr,
    zeros: Expr | None,
    rows: list[int],
    blocks: int,
    in_halves: bool = False,
) -> Expr:
    """In float32, as `[*rows, blocks * block]`. Zero points are packed too, unless they are floats.

    `in_halves` has a byte hold one level from each half of its block, so that neighbours share a word.
    """
    (bits, block), builder = _bits_and_block(node), node.builder
    if dtype_of(packed) != "uint8":
        raise ValueError(f"its weights are {dtype_of(packed)}, and not uint8")
    shape, last = [ONE * n for n in (*rows, blocks * block)], len(rows)
    scale = scale_for(node, _holding(node, scales, [*rows, blocks], "scale"), shape, Spread(last, block))
    packed = _holding(node, packed, [*rows, blocks, block * bits // 8], "weight")
    if in_halves and bits == 4 and is_constant(packed):
        halves = node.importer.once(("halves", packed), lambda: _in_halves(packed))
        levels = R.reshape(unpacked(builder, halves, bits, last + 1), [*rows, blocks, block])
    else:
        levels = builder.emit(unpacked(builder, packed, bits, last + 1))
    if zeros is not None and is_float(dtype_of(zeros)):
        origin = R.astype(_holding(node, zeros, [*rows, blocks, 1], "zero point"), "float32")
        steps = R.subtract(R.astype(levels, "float32"), origin)
    else:
        origin = (
            relax.const(2 ** (bits - 1), "int32")
            if zeros is None
            else _zero_points(node, zeros, rows, blocks)
        )
        steps = R.astype(R.subtract(levels, origin), "float32")
    return builder.emit(R.reshape(R.multiply(steps, scale), shape_expr(shape)))


def _zero_points(node: Node, zeros: Expr, rows: list[int], blocks: int) -> Expr:
    bits, _ = _bits_and_block(node)
    if dtype_of(zeros) != "uint8":
        raise ValueError(f"its zero point is {dtype_of(zeros)}, and neither uint8 nor of floats")
    zeros = _holding(node, zeros, [*rows, -(-blocks * bits // 8)], "zero point")
    if is_constant(zeros):  # a byte each, so that every block's lies alike
        shifted = array_of(zeros)[..., None] >> np.arange(0, 8, bits, dtype="uint8")
        return R.astype(as_constant((shifted & 2**bits - 1).reshape(*rows, -1, 1)[..., :blocks, :]), "int32")
    each = node.builder.emit(unpacked(node.builder, zeros, bits, len(rows)))
    return R.expand_dims(views.take_range(each, len(rows), ZERO, as_index(blocks)), -1)


def _matmul(node: Node) -> Expr:
    if node.optional(4) is not None:
        raise NotImplementedError("g_idx is not supported")
    depth, columns, builder = node.attrs["K"], node.attrs["N"], node.builder
    bits, block = _bits_and_block(node)
    blocks, in_bytes = -(-depth // block), node.attrs.get("accuracy_level") == INT8_ACCURACY and bits > 2
    weight = _decoded(node, node.inputs[1], node.inputs[2], node.optional(3), [columns], blocks, in_bytes)
    *rows, _ = shape_of(node.inputs[0])
    a = builder.emit(R.astype(node.shaped(0, [*rows, depth]), "float32"))
    if (padded := shape_of(weight)[1]).value != depth:
        a = builder.emit(views.framed(builder, a, [0] * a.ty.ndim, [*rows, padded]))
    result = R.matmul(_rounded_to_bytes(node, a, block) if in_bytes else a, R.permute_dims(weight))
    if node.optional(5) is not None:
        result = R.add(result, R.astype(node.shaped(5, [columns]), "float32"))
    return R.astype(result, dtype_of(node.inputs[0]))


def _rounded_to_bytes(node: Node, a: Expr, block: int) -> Expr:
    """With a scale for each block, as in ONNX Runtime."""
    (*rows, depth), emit = shape_of(a), node.builder.emit
    blocks = views.reshape(node.builder, a, [*rows, depth // block, block])
    scale = emit(R.divide(R.max(R.abs(blocks), [-1], keepdims=True), relax.const(127, "float32")))
    levels = saturated(R.divide(blocks, R.maximum(scale, relax.const(SMALLEST, "float32"))), None, "int8")
    return views.reshape(node.builder, R.multiply(R.astype(emit(levels), "float32"), scale), [*rows, depth])


def _gather(node: Node) -> Expr:
    """As in ONNX Runtime, an index outside its axis gives zeros."""
    data, indices, scales, zeros = map(node.optional, range(4))
    if isinstance(data, FourBits):
        spread = Spread(node.attrs.get("quantize_axis", 1), _bits_and_block(node)[1])
        table = node.builder.normalize(dequantized(node, data, scales, zeros, spread))
    else:
        table = _table_of_bytes(node, data, scales, zeros)
    axis = range(table.ty.ndim)[node.attrs.get("gather_axis", 0)]
    count, indices = position(node.builder, shape_of(table)[axis]), R.astype(indices, "int64")
    exists = node.builder.emit(
        R.logical_and(R.less(indices, count), R.greater_equal(indices, R.negative(count)))
    )
    rows = node.importer.convert(
        "Gather", table, R.where(exists, indices, relax.const(0, "int64")), axis=axis
    )
    exists = R.expand_dims(exists, list(range(exists.ty.ndim, rows.ty.ndim - axis)))
    return R.astype(R.where(exists, rows, relax.const(0, "float32")), dtype_of(scales))


def _table_of_bytes(node: Node, data: Expr, scales: Expr, zeros: Expr | None) -> Expr:
    (bits, block), (*rows, length) = _bits_and_block(node), (each.hint for each in shape_of(data))
    if range(data.ty.ndim)[node.attrs.get("quantize_axis", 1)] != len(rows):
        raise NotImplementedError("bytes must be quantized along their last axis")
    width = length * 8 // bits
    blocks = -(-width // block)
    if width == blocks * block:
        return _decoded(node, data, scales, zeros, rows, blocks, in_halves=True)
    whole = views.framed(node.builder, data, [0] * data.ty.ndim, [*rows, blocks * block * bits // 8])
    table = _decoded(node, node.builder.emit(whole), scales, zeros, rows, blocks)
    return node.builder.emit(views.take_range(table, len(rows), ZERO, as_index(width)))


BLOCKWISE: dict[str, Converter] = {"MatMulNBits": _matmul, "GatherBlockQuantized": _gather}
