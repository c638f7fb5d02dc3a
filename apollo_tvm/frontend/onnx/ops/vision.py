"""Sampling grids, regions of interest, and moving blocks of an image."""

from __future__ import annotations

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.limits import check_table
from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ONE, ZERO, as_index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _affine_grid(node: Node) -> Expr:
    size = node.lengths(1)
    if size is None or product(size[2:]).value is None:
        raise NotImplementedError("a size that is no constant is not supported")
    image, dtype = [length.hint for length in size[2:]], dtype_of(node.inputs[0])
    check_table("the grid", product(size[2:]).hint)
    corners, wide = node.attrs.get("align_corners"), value_type(dtype)
    lines = (np.linspace(-1, 1, n) if corners else (2 * np.arange(n) + 1) / n - 1 for n in image)
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(image)], -1).reshape(
        -1, len(image) + 1
    )
    theta = R.astype(node.shaped(0, [size[0], len(image), len(image) + 1]), wide)
    grid = R.matmul(relax.const(points, wide), R.permute_dims(theta, [0, 2, 1]))
    return R.astype(views.reshape(node.builder, grid, [size[0], *image, len(image)]), dtype)


def _grid_sample(node: Node) -> None:
    (batch, _, *image), (_, *points, _) = map(shape_of, node.inputs)
    node.inputs[1] = node.shaped(1, [batch, *points, len(image)])
    for length in image:
        require(node.builder, 1, length, node.title)


def _roi_align(node: Node) -> Expr:
    """TVM's shifts the regions by half a pixel before it scales them."""
    (x, _, images), attrs, emit = node.inputs, node.attrs, node.builder.emit
    count, dtype = shape_of(images)[0], dtype_of(x)
    wide = value_type(dtype)
    node.require_positions(images, shape_of(x)[0], False, "its batch indices")
    default = b"half_pixel" if node.opset >= 16 else b"output_half_pixel"
    centred = attrs.get("coordinate_transformation_mode", default) == b"half_pixel"
    scaled = R.multiply(
        R.astype(node.shaped(1, [count, 4]), wide), relax.const(attrs.get("spatial_scale", 1), wide)
    )
    boxes = emit(R.subtract(scaled, relax.const(centred / 2, wide)))
    regions = R.concat([R.expand_dims(R.astype(images, wide), 1), boxes], 1)
    size, ratio = (
        (attrs.get("output_height", 1), attrs.get("output_width", 1)),
        attrs.get("sampling_ratio", 0),
    )
    result = R.vision.roi_align(R.astype(x, wide), regions, size, 1.0, ratio, centred, "NCHW", "avg")
    if centred and ratio <= 0:  # an empty region has no samples, and TVM leaves a sum of none unwritten
        starts, ends = (views.take_range(boxes, 1, as_index(n), as_index(n + 2)) for n in (0, 2))
        side = R.reshape(R.min(R.subtract(ends, starts), [1]), shape_expr([count, 1, 1, 1]))
        result = R.where(R.greater(side, relax.const(0, wide)), result, relax.const(0, wide))
    return R.astype(result, dtype)


def _max_roi_pool(node: Node) -> None:
    regions = node.inputs[1] = node.shaped(1, [shape_of(node.inputs[1])[0], 5])
    images = (
        relax.const(regions.value.numpy()[:, 0])
        if is_constant(regions)
        else views.take_range(regions, 1, ZERO, ONE)
    )
    node.require_positions(images, shape_of(node.inputs[0])[0], False, "its batch indices")


def _blocks(to_depth: bool) -> Converter:
    def convert(node: Node) -> Expr:
        (batch, channels, height, width), size = shape_of(node.inputs[0]), node.attrs["blocksize"]
        if to_depth:
            height, width = height // size, width // size
        else:
            channels //= size * size
        in_space = [batch, channels, height, size, width, size]
        order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == b"CRD" else [0, 3, 5, 1, 2, 4]
        shapes = (
            [batch, channels, height * size, width * size],
            [batch, channels * size * size, height, width],
        )
        x = node.shaped(0, shapes[not to_depth])
        x = views.reshape(node.builder, x, in_space if to_depth else [in_space[axis] for axis in order])
        moved = R.permute_dims(x, order if to_depth else np.argsort(order).tolist())
        return views.reshape(node.builder, moved, shapes[to_depth])

    return convert


VISION: dict[str, Converter] = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
    "MaxRoiPool": _max_roi_pool,
    "DepthToSpace": _blocks(to_depth=False),
    "SpaceToDepth": _blocks(to_depth=True),
}
