"""NonMaxSuppression. It is serial by nature, so it is written in TIR, and the plan lists it as a fallback."""

# TVMScript reads the annotations of its functions, so they must not be postponed.
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R
from tvm.script import tirx as T

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of, size_tensor
from relay_passes.expr.index import ZERO, Index, as_index


def _overlap(boxes: Any, image: Any, first: Any, second: Any, most: Any) -> Any:
    """Whether the intersection is more than the share `most` of the union. Empty boxes overlap nothing."""
    a, b = ([boxes[image, box, n] for n in range(4)] for box in (first, second))
    height, width = (tirx.min(a[n + 2], b[n + 2]) - tirx.max(a[n], b[n]) for n in range(2))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - height * width
    return tirx.all(height > 0, width > 0, height * width / union > most)


def _selecting() -> tirx.PrimFunc:
    @T.prim_func(private=True, s_tir=True)
    def suppress(
        corners: T.handle,
        ranks: T.handle,
        entered: T.handle,
        limit: T.handle,
        share: T.handle,
        picked: T.handle,
        counted: T.handle,
    ) -> None:
        """A row of `kept` holds the chosen boxes, and after them those that are still in the running."""
        images, classes, length = T.int64(), T.int64(), T.int64()
        boxes = T.match_buffer(corners, (images, length, T.int64(4)), "float32")
        scores = T.match_buffer(ranks, (images, classes, length), "float32")
        eligible = T.match_buffer(entered, (images, classes, length), "uint8")
        most, overlap = T.match_buffer(limit, (), "int64"), T.match_buffer(share, (), "float32")
        kept = T.match_buffer(picked, (images, classes, length), "int64")
        counts = T.match_buffer(counted, (images, classes), "int64")
        for i, j in T.grid(images, classes):
            with T.sblock("suppress"):
                image, kind = T.axis.remap("SS", [i, j])
                cells = T.sblock_alloc_buffer((4,), "int64", scope="local")
                cells[0] = T.int64(0)  # how many were chosen
                cells[1] = T.int64(0)  # where those in the running end
                for box in range(length):
                    if eligible[image, kind, box] != T.uint8(0):
                        kept[image, kind, cells[1]] = box
                        cells[1] = cells[1] + 1
                while cells[0] < T.min(cells[1], most[()]):
                    cells[2] = cells[0]  # the first of the best
                    for at in range(cells[0] + 1, cells[1]):
                        if (
                            scores[image, kind, kept[image, kind, at]]
                            > scores[image, kind, kept[image, kind, cells[2]]]
                        ):
                            cells[2] = at
                    cells[3] = kept[image, kind, cells[2]]
                    for step in range(cells[2] - cells[0]):  # the others stay in order, which decides ties
                        kept[image, kind, cells[2] - step] = kept[image, kind, cells[2] - step - 1]
                    kept[image, kind, cells[0]] = cells[3]
                    cells[0] = cells[0] + 1
                    cells[2] = cells[0]
                    for at in range(cells[0], cells[1]):
                        if not _overlap(boxes, image, cells[3], kept[image, kind, at], overlap[()]):
                            kept[image, kind, cells[2]] = kept[image, kind, at]
                            cells[2] = cells[2] + 1
                    cells[1] = cells[2]
                counts[image, kind] = cells[0]

    return suppress


def _corners(node: Node, boxes: Expr) -> Expr:
    """The low corner, and then the high one."""
    first, second = (views.take_range(boxes, 2, as_index(n), as_index(n + 2)) for n in (0, 2))
    if not node.attrs.get("center_point_box"):
        return R.concat([R.minimum(first, second), R.maximum(first, second)], 2)
    half = R.divide(second, node.number(2))
    return R.concat([R.subtract(first, half), R.add(first, half)], 2)


def _non_max_suppression(node: Node) -> Expr:
    (images, classes, length), builder, emit = shape_of(node.inputs[1]), node.builder, node.builder.emit
    boxes, scores = emit(_corners(node, node.shaped(0, [images, length, 4]))), node.inputs[1]

    def setting(number: int, dtype: str) -> Expr:
        given = node.optional(number)
        return relax.const(0, dtype) if given is None else emit(R.reshape(given, []))

    most, overlap = setting(2, "int64"), setting(3, "float32")
    eligible = (
        R.ones_like(scores, "uint8")
        if node.optional(4) is None
        else R.astype(R.greater(scores, setting(4, "float32")), "uint8")
    )
    types = [
        relax.TensorType(shape_expr(shape), "int64")
        for shape in ([images, classes, length], [images, classes])
    ]
    both = emit(
        relax.call_tir(
            builder.add_func(_selecting(), "suppress"), [boxes, scores, emit(eligible), most, overlap], types
        )
    )
    kept, counts = emit(both[0]), views.reshape(builder, emit(both[1]), [images * classes])
    (total,) = node.computed_lengths(
        lambda _, total, share: (total, [share[0] >= 0, share[0] <= 1]),
        "an iou_threshold from 0 to 1",
        R.sum(counts),
        overlap,
    )
    return _listed(builder, kept, emit(counts), total)


def _listed(builder: relax.BlockBuilder, kept: Expr, counts: Expr, total: Index) -> Expr:
    """The image, the class and the box of each choice. Its row of `kept` follows those that end before it."""
    ends = builder.emit(views.running_sum(builder, counts, 0))
    marks = R.scatter_nd(
        R.zeros(shape_expr([total + 1]), "int64"), R.expand_dims(ends, 1), R.ones_like(ends), "add"
    )
    row = builder.emit(views.take_range(builder.emit(R.cumsum(marks, 0)), 0, ZERO, total))
    start = views.gather(builder, builder.emit(R.subtract(ends, counts)), [row], 0, wraps=False)
    number = views.arange(builder, 0, 1, total)
    classes = size_tensor(builder, np.array(shape_of(kept)[1], object))
    image, kind = (builder.emit(part(row, classes)) for part in (R.floor_divide, R.floor_mod))
    box = views.gather(builder, kept, [image, kind, builder.emit(R.subtract(number, start))], 0, wraps=False)
    return R.stack([image, kind, box], 1)


SUPPRESSION: dict[str, Converter] = {"NonMaxSuppression": _non_max_suppression}
