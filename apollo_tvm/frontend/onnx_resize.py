"""ONNX's Resize, with constant scales or sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import resize
from apollo_tvm.frontend.onnx_node import Node
from apollo_tvm.frontend.sizes import shape_of
from apollo_tvm.limits import check_table
from relay_passes.bindings import is_constant
from relay_passes.expr.index import Index, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type

_ROUNDINGS: dict[bytes, Callable[[np.ndarray], np.ndarray]] = {
    b"round_prefer_floor": lambda at: np.ceil(at - 0.5),
    b"round_prefer_ceil": lambda at: np.floor(at + 0.5),
    b"floor": np.floor,
    b"ceil": np.ceil,
}


def convert_resize(node: Node) -> Expr | None:
    x, attrs = node.inputs[0], dict(node.attrs)
    if node.opset < 11:
        attrs |= {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}
    mapping, mode = attrs.get("coordinate_transformation_mode", b"half_pixel"), attrs.get("mode", b"nearest")
    changes = _changes(node) if node.shapes_known and mapping != b"tf_crop_and_resize" else None
    if changes is None or (mode != b"nearest" and not is_float(dtype_of(x))):
        return _leave_to_tvm(node)
    dtype, rounding = dtype_of(x), _ROUNDINGS[attrs.get("nearest_mode", b"round_prefer_floor")]
    x = node.builder.normalize(R.astype(x, value_type(dtype)))
    for axis, (new, scale) in changes.items():
        old = shape_of(x)[axis]
        if old is new and scale == 1:
            continue
        if old.value is None or new.value is None:
            sample = np.arange(2 * int(scale))
            repeats = (
                mode == b"nearest" and mapping in (b"asymmetric", b"half_pixel") and new is old * int(scale)
            )
            picked = rounding(_positions(mapping, 2, len(sample), scale)) if repeats else None
            if picked is None or not np.array_equal(picked, sample // scale):
                return _leave_to_tvm(node)
            x = node.builder.emit(R.repeat(x, int(scale), axis))
        elif mode == b"nearest":
            x = resize.pick(node.builder, x, axis, rounding(_positions(mapping, old.value, new.value, scale)))
        else:
            x = resize.interpolate(
                node.builder,
                x,
                axis,
                _positions(mapping, old.value, new.value, scale).astype(float),
                resize.LINEAR if mode == b"linear" else resize.cubic(attrs.get("cubic_coeff_a", -0.75)),
                stretch=max(1 / scale, 1) if attrs.get("antialias") else 1,
                exclude_outside=bool(attrs.get("exclude_outside")),
            )
    return R.astype(x, dtype)


def _leave_to_tvm(node: Node) -> Expr | None:
    given = [value for value in node.inputs[1:] if value is not None]
    if not all(is_constant(value) or value in node.sizes for value in given[-1:]):
        raise NotImplementedError("its scales or sizes must not depend on an input's elements")
    if node.optional(3) in node.sizes or node.attrs.get("antialias"):
        raise NotImplementedError("it needs fixed sizes")
    return None


def _changes(node: Node) -> dict[int, tuple[Index, float]] | None:
    """Each axis' new length, and its scale."""
    shape, scales = shape_of(node.inputs[0]), node.optional(1 if node.opset < 11 else 2)
    axes = [axis % len(shape) for axis in node.attrs.get("axes", range(len(shape)))]
    if is_constant(scales) and math.prod(scales.value.shape):
        factors = dict(zip(axes, scales.value.numpy().tolist(), strict=True))
        if any(shape[axis].value is None and scale % 1 for axis, scale in factors.items()):
            return None
        return {axis: (_scaled(shape[axis], scale), scale) for axis, scale in factors.items()}
    sizes = node.lengths(3)
    if sizes is None:
        return None
    changes = {axis: (new, new.hint / shape[axis].hint) for axis, new in zip(axes, sizes, strict=True)}
    policy = node.attrs.get("keep_aspect_ratio_policy", b"stretch")
    if policy == b"stretch":
        return changes
    if node.is_symbolic:
        return None
    scale = (min if policy == b"not_larger" else max)(scale for _, scale in changes.values())
    return {axis: (as_index(int(shape[axis].hint * scale + 0.5)), scale) for axis in axes}


def _scaled(length: Index, scale: float) -> Index:
    if length.value is None:
        return length * int(scale)
    return as_index(int(np.float32(length.value) * np.float32(scale)))


def _positions(mapping: bytes, old: int, new: int, factor: float) -> Any:
    """Where each result lies in the input. In float32, which decides the ties in ONNX Runtime."""
    check_table("the resized axis", new)
    at, scale = np.arange(new, dtype=np.float32), np.float32(factor)
    centred = (at + 0.5) / scale - 0.5
    return {
        b"half_pixel": centred,
        b"half_pixel_symmetric": centred + old / 2 * (1 - new / (scale * old)),
        b"pytorch_half_pixel": centred * (new > 1),
        b"align_corners": at * (old - 1) / max(new - 1, 1),
        b"asymmetric": at / scale,
        b"tf_half_pixel_for_nn": (at + 0.5) / scale,
    }[mapping]
