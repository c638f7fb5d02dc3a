"""Sampling grids, regions of interest, and moving blocks of an image."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import require, shape_expr, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import ONE, ZERO, Index, as_index, product
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _sizes(node: Node, number: int) -> list[Index]:
    return node.lengths(number) or node.computed_lengths(
        lambda _, given: (given, []), "sizes", node.inputs[number]
    )


def _affine_grid(node: Node) -> Expr:
    (batch, _, *image), dtype, builder = _sizes(node, 1), dtype_of(node.inputs[0]), node.builder
    wide, rank = value_type(dtype), len(image)

    def affine_grid(theta: te.Tensor, shape: Any) -> te.Tensor:
        def coordinate(at: Any, length: Any) -> Any:
            at, length = at.astype(wide), length.astype(wide)
            return (
                2 * at / tirx.max(length - 1, 1) - 1
                if node.attrs.get("align_corners")
                else (2 * at + 1) / length - 1
            )

        def element(*i: Any) -> Any:
            terms = (theta[i[0], i[-1], rank - n] * coordinate(i[n], shape[n]) for n in range(1, rank + 1))
            return sum(terms, theta[i[0], i[-1], rank])

        return te.compute(shape, element, "grid")

    theta = builder.emit(R.astype(node.shaped(0, [batch, rank, rank + 1]), wide))
    return R.astype(builder.emit_te(affine_grid, theta, shape_expr([batch, *image, rank])), dtype)


def _columns_to_image(node: Node) -> Expr:
    """Each pixel sums the taps that reach it."""
    image, block, builder = _sizes(node, 1), _sizes(node, 2), node.builder
    rank, (batch, rows, _), dtype = len(image), shape_of(node.inputs[0]), dtype_of(node.inputs[0])
    steps, gaps = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.attrs.get("pads", [0] * 2 * rank)
    spans = [image[n] + pads[n] + pads[n + rank] - gaps[n] * (block[n] - 1) - 1 for n in range(rank)]
    for length in (*spans, *(each - 1 for each in block)):
        require(builder, 0, length, node.title, "blocks that fit the image")
    counts, channels = (
        [span // step + 1 for span, step in zip(spans, steps, strict=True)],
        rows // product(block),
    )
    columns = node.shaped(0, [batch, channels * product(block), product(counts)])

    def col2im(data: te.Tensor, shape: Any, sides: Any, places: Any) -> te.Tensor:
        taps = [te.reduce_axis((0, sides[n]), f"t{n}") for n in range(rank)]

        def element(*i: Any) -> Any:
            row, column, tests = i[1], 0, []
            for n, tap in enumerate(taps):
                at = i[2 + n] + pads[n] - tap * gaps[n]
                tests += [at >= 0, at % steps[n] == 0, at // steps[n] < places[n]]
                row, column = row * sides[n] + tap, column * places[n] + at // steps[n]
            zero = tirx.const(0, value_type(dtype))
            return te.sum(
                tirx.if_then_else(tirx.all(*tests), data[i[0], row, column].astype(value_type(dtype)), zero),
                taps,
            )

        return te.compute(shape, element, "image")

    lists = map(shape_expr, ([batch, channels, *image], block, counts))
    return R.astype(builder.emit_te(col2im, columns, *lists), dtype)


def _grid_sample(node: Node) -> Expr | None:
    dtypes = list(map(dtype_of, node.inputs))
    if dtypes != (wide := list(map(value_type, dtypes))):  # TVM's would give float32, from rounded positions
        sampled = node.importer.convert(
            "GridSample", *map(R.astype, node.inputs, wide), as_of=node.opset, **node.attrs
        )
        return R.astype(sampled, dtypes[0])
    (batch, _, *image), (_, *points, _) = map(shape_of, node.inputs)
    node.inputs[1] = node.shaped(1, [batch, *points, len(image)])
    for length in image:
        require(node.builder, 1, length, node.title)
    if node.attrs.get("align_corners") and node.attrs.get("padding_mode") == b"reflection":
        # TVM would divide by the distance from a lone row to itself. Two equal rows give the same.
        sides = [as_index(2) if length is ONE else length for length in image]
        whole = shape_expr([*shape_of(node.inputs[0])[:2], *sides])
        node.inputs[0] = node.builder.emit(R.broadcast_to(node.inputs[0], whole))
    return None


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
    # TVM rounds a corner's half upward, and ONNX Runtime away from 0.
    scales = relax.const([1, *[node.attrs.pop("spatial_scale", 1)] * 4], dtype_of(regions))
    half, scaled = node.number(0.5), node.builder.emit(R.multiply(regions, scales))
    node.inputs[1] = node.builder.emit(R.multiply(R.sign(scaled), R.floor(R.add(R.abs(scaled), half))))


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
    "Col2Im": _columns_to_image,
    "GridSample": _grid_sample,
    "RoiAlign": _roi_align,
    "MaxRoiPool": _max_roi_pool,
    "DepthToSpace": _blocks(to_depth=False),
    "SpaceToDepth": _blocks(to_depth=True),
}
