"""Matmuls and convolutions."""

from __future__ import annotations

from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node
from apollo_tvm.frontend.onnx.ops.pooling import windows_of
from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.ops.broadcasting import aligned, stretched
from apollo_tvm.frontend.ops.einsum import einsum
from apollo_tvm.frontend.sizes.lengths import shape_expr, shape_of
from relay_passes.expr.index import ZERO, Index, Size, greatest
from relay_passes.expr.term import find


def _matmul(node: Node) -> None:
    node.inputs[:2] = aligned(node.builder, node.derived, node.inputs[:2], 2)
    if node.shapes_known:
        left, right = map(shape_of, node.inputs[:2])
        node.facts.same_size(left[-1:], right[-2:][:1])


def _gemm(node: Node) -> None:
    if node.optional(2) is not None:
        rows = shape_of(node.inputs[0])[bool(node.attrs.get("transA"))]
        columns = shape_of(node.inputs[1])[not node.attrs.get("transB")]
        node.inputs[2] = stretched(node.builder, node.inputs[2], [rows, columns])
    if node.attrs.get("beta") == 0:  # as in BLAS, not even a NaN counts
        del node.inputs[2:]


def _einsum(node: Node) -> Expr:
    return einsum(node.builder, node.derived, node.attrs["equation"].decode(), node.inputs, node.title)


def _filters(node: Node) -> list[Index]:
    shape = shape_of(node.inputs[1])
    node.inputs[1] = node.shaped(1, [*shape[:2], *node.attrs.get("kernel_shape", shape[2:])])
    shape = shape_of(node.inputs[1])
    if find(shape[2:], Size) and (
        node.attrs.get("auto_pad", b"").startswith(b"SAME") or "output_shape" in node.attrs
    ):
        raise NotImplementedError("padding that follows from an open filter length is not supported")
    return shape


def _with_fixed_channels(node: Node, channels: Index) -> Expr:
    batch, _, *image = shape_of(node.inputs[0])
    node.inputs[0] = node.shaped(0, [batch, channels, *image])
    return node.inputs[0]


def _convolution(node: Node) -> None:
    filters = _filters(node)
    x = _with_fixed_channels(node, filters[1] * node.attrs.get("group", 1))
    if node.optional(2) is not None:
        node.inputs[2] = node.shaped(2, filters[:1])
    if node.attrs.get("auto_pad") == b"VALID":
        node.attrs.pop("pads", None)
    if node.attrs.get("auto_pad", b"").startswith(b"SAME") and node.static_shape(2) is None:
        windows = windows_of(node, [length.hint for length in filters[2:]])
        spans = [(w.count - 1) * w.stride + (w.taps - 1) * w.dilation + 1 for w in windows]
        starts = [ZERO, ZERO, *(w.before for w in windows)]
        node.inputs[0] = node.builder.emit(views.framed(node.builder, x, starts, [*shape_of(x)[:2], *spans]))
        node.attrs["auto_pad"] = b"VALID"
    elif node.static_shape(2) is None and not find(filters[2:], Size):
        for window in windows_of(node, [length.hint for length in filters[2:]]):
            node.facts.fits(window.count - 1)


def _transposed_convolution(node: Node) -> Expr | None:
    """With a given shape: the whole result, cut to it or filled up with zeros."""
    filters, attrs = _filters(node), dict(node.attrs)
    x = _with_fixed_channels(node, filters[0])
    if "output_shape" not in attrs:
        return None
    wanted, upper = attrs.pop("output_shape")[2 - x.ty.ndim :], attrs.pop("auto_pad", b"") == b"SAME_UPPER"
    attrs.pop("pads", None)
    whole = node.builder.emit(node.importer.convert("ConvTranspose", x, node.inputs[1], **attrs))
    batch, channels, *image = shape_of(whole)
    spare = (greatest(length - new, 0) for length, new in zip(image, wanted, strict=True))
    starts = [ZERO, ZERO, *(-((each + (not upper)) // 2) for each in spare)]
    result = views.framed(node.builder, whole, starts, [batch, channels, *wanted])
    if node.optional(2) is None:
        return result
    return R.add(result, R.reshape(node.shaped(2, [channels]), shape_expr([channels, *[1] * len(image)])))


PRODUCTS: dict[str, Converter] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
}
