"""ONNX's Resize. Its scales, sizes and region may be constants, follow from the shapes, or be inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.limits import check_table
from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import resize
from apollo_tvm.frontend.ops.broadcasting import equalized
from apollo_tvm.frontend.ops.late_array import LateArray, as_tensor, counting, number
from apollo_tvm.frontend.sizes.lengths import require, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ZERO, Index, as_index, least
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import bytes_of, is_float, value_type
from relay_passes.limits import FOLDED_ELEMENTS

_TIE = np.float32(1e-6)  # a position this near to the middle between two samples is taken to lie there
_ROUNDINGS: dict[bytes, Callable[[Any], Any]] = {
    b"round_prefer_floor": lambda at: np.where(at - np.floor(at) > 0.5 + _TIE, np.ceil(at), np.floor(at)),
    b"round_prefer_ceil": lambda at: np.where(at - np.floor(at) < 0.5 - _TIE, np.floor(at), np.ceil(at)),
    b"floor": np.floor,
    b"ceil": np.ceil,
}
_CROP, _WHOLE = b"tf_crop_and_resize", (0, 1)


@dataclass(frozen=True)
class _Change:
    """Of one axis."""

    new: Index
    scale: Any
    """A float32, or a late array of one."""
    region: tuple[Any, Any] = _WHOLE


def _upsample(node: Node) -> Expr:
    """The forerunner of opset 10's Resize."""
    scales = relax.const(np.array(node.attrs["scales"], np.float32)) if node.opset < 9 else node.inputs[1]
    return _resize(replace(node, inputs=[node.inputs[0], scales], opset=10))


def _resize(node: Node) -> Expr:
    x, attrs, dtype = node.inputs[0], node.attrs, dtype_of(node.inputs[0])
    attrs.setdefault("coordinate_transformation_mode", b"half_pixel" if node.opset >= 11 else b"asymmetric")
    if attrs.setdefault("mode", b"nearest") not in (b"nearest", b"linear", b"cubic"):
        raise NotImplementedError(f"mode {attrs['mode'].decode()} is not supported")
    rounds = attrs["mode"] != b"nearest" and not is_float(dtype)
    wide = value_type(dtype) if not rounds else "float32" if bytes_of(dtype) < 4 else "float64"
    x, changes = node.builder.normalize(R.astype(x, wide)), _changes(node)
    lengths = {axis: change.new for axis, change in changes.items()}
    crops = attrs["coordinate_transformation_mode"] == _CROP
    for axis in changes if crops else resize.in_quickest_order(shape_of(x), lengths):
        x = _resized(node, x, axis, changes[axis])
    return R.astype(
        _whole(x, dtype, truncate=attrs["mode"] == b"linear" and not attrs.get("antialias")) if rounds else x,
        dtype,
    )


def _whole(x: Expr, dtype: str, truncate: bool) -> Expr:
    """As ONNX Runtime makes integers. A sum that should be whole may have come out a little short."""
    wide, limits = dtype_of(x), np.iinfo(dtype)
    x = R.clip(x, float(limits.min), float(limits.max))
    return (
        R.trunc(R.multiply(x, relax.const(1 + 2**-21 if wide == "float32" else 1 + 2**-40, wide)))
        if truncate
        else R.round(x)
    )


def _resized(node: Node, x: Expr, axis: int, change: _Change) -> Expr:
    attrs, builder, old = node.attrs, node.builder, shape_of(x)[axis]
    mapping, nearest = attrs["coordinate_transformation_mode"], attrs["mode"] == b"nearest"
    fixed_scale = None if isinstance(change.scale, LateArray) else float(change.scale)
    if old is change.new and fixed_scale == 1 and change.region is _WHOLE:
        return x
    rounding = (
        _ROUNDINGS[attrs.get("nearest_mode", b"round_prefer_floor")]
        if node.opset >= 11
        else partial(_old_rounding, change.scale)
    )
    if (
        nearest
        and old.value is None
        and fixed_scale
        and change.new is old * int(fixed_scale)
        and mapping in (b"asymmetric", b"half_pixel")
    ):
        sample = np.arange(2 * int(fixed_scale), dtype=np.float32)
        if np.array_equal(
            rounding(_positions(mapping, sample, 2, len(sample), change)), sample // fixed_scale
        ):
            return builder.emit(R.repeat(x, int(fixed_scale), axis))
    check_table("the resized axis", change.new.value or 0)
    require(builder, least(change.new, 1), old, node.title, "an input that is not empty")
    require(builder, (old + change.new) * (node.static_shape() is None), 2 * FOLDED_ELEMENTS, node.title)
    length = number(builder, old)
    positions = _positions(
        mapping, counting(builder, change.new), length, number(builder, change.new), change
    )
    kernel = resize.LINEAR if attrs["mode"] == b"linear" else resize.cubic(attrs.get("cubic_coeff_a", -0.75))
    exclude_outside = bool(attrs.get("exclude_outside"))
    if nearest:
        result = resize.pick(builder, x, axis, rounding(positions))
    elif attrs.get("antialias") and fixed_scale is None:
        stretch = np.maximum(1 / change.scale, 1)
        (reach,) = _computed(node, [np.ceil(kernel.reach * stretch)], "a result that is not empty")
        result = resize.smooth(builder, x, axis, positions, kernel, stretch, reach, exclude_outside)
    else:
        result = resize.interpolate(
            builder,
            x,
            axis,
            positions.astype(float) if isinstance(positions, np.ndarray) else positions,
            kernel,
            stretch=max(1 / (fixed_scale or 1), 1) if attrs.get("antialias") else 1,
            exclude_outside=exclude_outside,
        )
    if not nearest and fixed_scale is None:  # on an axis that stays, such as the batch, NaN must not spread
        own = counting(builder, change.new)
        stays = (np.abs(change.scale - 1) <= 0) & (np.abs(positions - own) <= 0)
        unmixed = resize.pick(builder, x, axis, own)
        result = builder.emit(R.where(resize.along(builder, stays, x, axis, "bool"), unmixed, result))
    if mapping != _CROP:
        return result
    inside = resize.along(builder, (positions >= 0) & (positions <= length - 1), x, axis, "bool")
    return builder.emit(
        R.where(inside, result, relax.const(attrs.get("extrapolation_value", 0), dtype_of(x)))
    )


def _old_rounding(scale: Any, at: Any) -> Any:
    return np.where(scale < 1, np.ceil(at), np.floor(at))


def _elements(node: Node, vector: Expr, count: int) -> list[Any]:
    """As float32: numbers, or late arrays of one."""
    if is_constant(vector):
        return list(vector.value.numpy().astype(np.float32).reshape(count))
    wide = R.astype(equalized(node.builder, vector, [as_index(count)], node.title), "float32")
    return [
        LateArray(node.builder, node.builder.emit(R.take(wide, relax.const(n, "int64"))))
        for n in range(count)
    ]


def _computed(node: Node, values: Sequence[Any], needs: str, fine: Any = True) -> list[Index]:
    """Late numbers, rounded down, as lengths."""
    parts = [
        R.reshape(as_tensor(node.builder, each, "float32"), [1]) for each in (*values, np.where(fine, 1, 0))
    ]

    def rule(_: Any, numbers: Sequence[Any]) -> Any:
        inside = [tirx.all(each >= 0, each <= FOLDED_ELEMENTS) for each in numbers]
        return [each.astype("int64") for each in numbers[:-1]], [numbers[-1] > 0, *inside]

    return node.computed_lengths(rule, needs, R.concat(parts))


def _by_late_scales(node: Node, axes: Sequence[int], scales: Sequence[Any]) -> dict[int, _Change]:
    """With aligned corners, ONNX and ONNX Runtime agree only on whole lengths."""
    lengths = [
        number(node.builder, shape_of(node.inputs[0])[a]) * s for a, s in zip(axes, scales, strict=True)
    ]
    tests, needs = [scale > 0 for scale in scales], "positive scales"
    if node.attrs["coordinate_transformation_mode"] == b"align_corners":
        tests, needs = [*tests, *(np.floor(n) >= n for n in lengths)], f"{needs} that give whole lengths"
    new = _computed(node, lengths, needs, functools.reduce(np.bitwise_and, tests))
    return {axis: _Change(length, scale) for axis, length, scale in zip(axes, new, scales, strict=True)}


def _changes(node: Node) -> dict[int, _Change]:
    shape, scales = shape_of(node.inputs[0]), node.optional(1 if node.opset < 11 else 2)
    axes = [range(len(shape))[axis] for axis in node.attrs.get("axes", range(len(shape)))]
    if is_constant(scales) and math.prod(scales.value.shape):
        factors = zip(axes, scales.value.numpy().astype(np.float32), strict=True)
        changes = {axis: _Change(_scaled(node, axis, scale), scale) for axis, scale in factors}
    elif (sizes := node.lengths(3)) is not None:
        changes = _to_sizes(node, dict(zip(axes, map(node.derived.named, sizes), strict=True)))
    elif node.optional(3) is not None and shape_of(node.inputs[3]) != [ZERO]:
        sizes = node.computed_lengths(lambda _, given: (given, []), "sizes", node.shaped(3, [len(axes)]))
        changes = _to_sizes(node, dict(zip(axes, sizes, strict=True)))
    elif scales is not None:
        changes = _by_late_scales(node, axes, _elements(node, scales, len(axes)))
    else:
        raise ValueError("it has neither scales nor sizes")
    if node.attrs["coordinate_transformation_mode"] != _CROP:
        return changes
    if node.optional(1) is None:
        raise ValueError("it has no region")
    ends = _elements(node, node.inputs[1], 2 * len(axes))
    regions = [(ends[n], ends[n + len(axes)]) for n in range(len(axes))]
    regions = [_WHOLE if is_constant(node.inputs[1]) and each == _WHOLE else each for each in regions]
    return {axis: replace(changes[axis], region=region) for axis, region in zip(axes, regions, strict=True)}


def _to_sizes(node: Node, sizes: dict[int, Index]) -> dict[int, _Change]:
    shape = shape_of(node.inputs[0])

    def scale(new: Index, old: Index) -> Any:
        whole = (new.exact_quotient(old) or old).value if old.value is None else None
        return (
            np.float32(whole or 1)
            if whole or new is old
            else number(node.builder, new) / number(node.builder, old)
        )

    changes = {axis: _Change(new, scale(new, shape[axis])) for axis, new in sizes.items()}
    policy = node.attrs.get("keep_aspect_ratio_policy", b"stretch")
    if policy == b"stretch":
        return changes
    pick = np.minimum if policy == b"not_larger" else np.maximum
    common = functools.reduce(pick, (each.scale for each in changes.values()))
    lengths = [number(node.builder, shape[axis]) * common + 0.5 for axis in sizes]
    is_late = any(isinstance(each, LateArray) for each in lengths)
    new = (
        _computed(node, lengths, "an input that is not empty")
        if is_late
        else [as_index(int(n)) for n in lengths]
    )
    return {axis: _Change(length, common) for axis, length in zip(sizes, new, strict=True)}


def _scaled(node: Node, axis: int, scale: np.float32) -> Index:
    """The product is rounded to float32 before it is rounded down, unless it is exact anyway."""
    length, (numerator, denominator) = shape_of(node.inputs[0])[axis], float(scale).as_integer_ratio()
    if numerator <= 0:
        raise ValueError(f"a scale must be positive, not {scale}")
    if length.value is not None:
        return as_index(int(np.float32(length.value) * scale))
    if denominator <= 256:
        return length * numerator // denominator

    def rule(own: list[Any]) -> Any:
        return [(own[axis].astype("float32") * tirx.const(float(scale), "float32")).astype("int64")], []

    return node.computed_lengths(rule, "a length that can be stored")[0]


def _positions(mapping: bytes, at: Any, old: Any, new: Any, change: _Change) -> Any:
    """Where the results `at` lie in the input. In float32, which decides the ties in ONNX Runtime."""
    scale, (start, end) = change.scale, change.region
    steps = np.maximum(new - 1, np.float32(1))
    if mapping == _CROP:
        spread = start * (old - 1) + at * (end - start) * (old - 1) / steps
        return np.where(new > 1, spread, at + (start + end) / 2 * (old - 1))
    formulas: dict[bytes, Callable[[], Any]] = {
        b"half_pixel": lambda: (at + 0.5) / scale - 0.5,
        b"half_pixel_symmetric": lambda: old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5,
        b"pytorch_half_pixel": lambda: np.where(new > 1, (at + 0.5) / scale - 0.5, at),
        b"align_corners": lambda: at * (old - 1) / steps,
        b"asymmetric": lambda: at / scale,
        b"tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
    }
    return formulas[mapping]()


RESIZE: dict[str, Converter] = {"Resize": _resize, "Upsample": _upsample}
