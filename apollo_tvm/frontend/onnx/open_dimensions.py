"""Open dimensions that a `Concat` needs to be equal are one size, whatever their names.

The model's signature keeps both names, and each call checks that their lengths agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
from tvm import relax, tirx

from apollo_tvm.frontend.onnx.functions import domain_of
from apollo_tvm.runtime.signature import Dimension, Signature
from relay_passes.bindings import known_shape

Meeting = tuple[Dimension, Dimension]


def meetings(node: onnx.NodeProto, operands: Sequence[Any], signature: Signature) -> Iterator[Meeting]:
    """Pairs of different dimensions, one of them open, that lie along one axis of `node`."""
    names = {d for each in signature.inputs for d in each.shape or () if isinstance(d, str)}
    if not names or node.op_type != "Concat" or domain_of(node):
        return
    shapes = [(known_shape(each) or [])[::-1] for each in operands if isinstance(each, relax.Expr)]
    rank = max(map(len, shapes), default=0)
    joined = [rank - 1 - each.i % rank for each in node.attribute if rank]
    for axis in range(rank):
        found = dict.fromkeys(_dimension(shape[axis]) for shape in shapes if axis < len(shape))
        lengths = [d for d in found if d in names or isinstance(d, int)]
        if axis not in joined:
            yield from ((lengths[0], d) for d in lengths[1:] if names & {lengths[0], d})


def unified(signature: Signature, pairs: Sequence[Meeting]) -> Signature:
    """A number stands for the names that it meets, and otherwise the name that the inputs give first."""
    shapes = [list(each.shape or ()) for each in signature.inputs]
    order = [d for shape in shapes for d in shape]
    standing: dict[Dimension, Dimension] = {}

    def final(dimension: Dimension) -> Dimension:
        return final(standing[dimension]) if dimension in standing else dimension

    for pair in pairs:
        kept, dropped = sorted(map(final, pair), key=lambda d: order.index(d) if isinstance(d, str) else -1)
        if isinstance(dropped, str) and dropped != kept:
            standing[dropped] = kept
    inputs = (replace(e, shape=tuple(map(final, s))) for e, s in zip(signature.inputs, shapes, strict=True))
    return replace(signature, inputs=tuple(inputs))


def _dimension(extent: Any) -> Dimension | None:
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    return str(extent.name) if isinstance(extent, tirx.Var) else None
