"""Operators that write by index. Each becomes a `scatter_nd` whose indices are known to be valid."""

from __future__ import annotations

from typing import Any

from tvm import relax, te
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend import views
from apollo_tvm.frontend.onnx_node import Converter, Node
from apollo_tvm.frontend.sizes import require, shape_expr, shape_of
from relay_passes.bindings import is_constant
from relay_passes.expr.index import as_index, product


def _reduction(node: Node) -> str:
    return str(node.attrs.get("reduction", b"none").decode()).replace("none", "update")


def _scatter_nd(node: Node) -> Expr:
    x, indices, _ = node.inputs
    (*positions, depth), shape = shape_of(indices), shape_of(x)
    if not depth.value:
        raise NotImplementedError("its indices must name a fixed number of axes, and at least one")
    updates = node.shaped(2, [*positions, *shape[depth.value :]])
    if _reduction(node) == "add":  # our own kernel wraps and checks
        return R.scatter_nd(x, indices, updates, "add")
    for axis in range(depth.value):
        if is_constant(indices):
            column = relax.const(indices.value.numpy()[..., axis], "int64")
        else:
            column = views.take_range(indices, len(positions), as_index(axis), as_index(axis + 1))
        node.require_positions(column, shape[axis], True, "its indices")

    def from_the_start(given: te.Tensor, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            length = sum(n * (i[-1] == axis).astype("int64") for axis, n in enumerate(lengths))
            return views.from_the_end(given(*i), length)

        return te.compute(given.shape, element, "indices")

    rows = node.builder.emit_te(from_the_start, indices, shape_expr(shape[: depth.value]))
    return R.scatter_nd(x, rows, updates, _reduction(node))


def _scatter_elements(node: Node) -> Expr:
    x, indices, _ = node.inputs
    shape, covered = shape_of(x), shape_of(indices)
    axis, count = range(len(shape))[node.attrs.get("axis", 0)], product(covered)
    for other, (taken, length) in enumerate(zip(covered, shape, strict=True)):
        if other != axis:
            require(node.builder, taken, length, node.title)
    node.require_positions(indices, shape[axis], True, "its indices")

    def offsets(given: te.Tensor, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            offset = 0
            for n, length in enumerate(lengths):
                offset = offset * length + (views.from_the_end(given(*i), length) if n == axis else i[n])
            return offset

        return te.compute(given.shape, element, "offsets")

    rows = views.reshape(node.builder, node.builder.emit_te(offsets, indices, shape_expr(shape)), [count, 1])
    updates = views.reshape(node.builder, node.shaped(2, covered), [count])
    flat = R.scatter_nd(views.reshape(node.builder, x, [product(shape)]), rows, updates, _reduction(node))
    return views.reshape(node.builder, flat, shape)


SCATTERS: dict[str, Converter] = {
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
}
