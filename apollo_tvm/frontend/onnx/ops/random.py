"""Random numbers, new in each call. With a `seed`, every model that is opened draws the same series."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.onnx.node import Converter, Node, named_type
from apollo_tvm.frontend.ops.random import counted_keys, fresh_keys, uniform
from apollo_tvm.frontend.ops.random_bits import KEYS, RANDOM_BITS
from apollo_tvm.frontend.sizes.lengths import Length, shape_of
from relay_passes.expr.parse import dtype_of


def _unit(node: Node, shape: Sequence[Length], draw: int = 0, dtype: str = "float32") -> Expr:
    if "seed" in node.attrs:
        seed = int(np.float32(node.attrs["seed"]).view(np.uint32))
        entropy = [seed, draw, *[node.importer.variant] * bool(node.importer.variant)]
        first = np.random.SeedSequence(entropy).generate_state(KEYS).tolist()
        keys = counted_keys(node.builder, first, f"{node.importer.place} {draw}")
    else:
        keys = fresh_keys(node.builder)
    return node.builder.emit(
        uniform(node.builder, keys, shape, RANDOM_BITS.get(dtype, RANDOM_BITS["float32"]))
    )


def _number(value: float) -> Expr:
    return relax.const(value, "float32")


def _exponential(unit: Expr) -> Expr:
    return R.negative(R.log(R.subtract(_number(1), unit)))


def _uniform(node: Node, shape: Sequence[Length], dtype: str) -> Expr:
    low, high = node.attrs.get("low", 0.0), node.attrs.get("high", 1.0)
    return R.add(R.multiply(_unit(node, shape, dtype=dtype), _number(high - low)), _number(low))


def _normal(node: Node, shape: Sequence[Length], _: str) -> Expr:
    """Box and Muller's."""
    radius = R.sqrt(R.multiply(_exponential(_unit(node, shape)), _number(2)))
    standard = R.multiply(radius, R.cos(R.multiply(_unit(node, shape, 1), _number(2 * math.pi))))
    return R.add(
        R.multiply(standard, _number(node.attrs.get("scale", 1.0))), _number(node.attrs.get("mean", 0.0))
    )


def _drawn(distribution: Callable[[Node, Sequence[Length], str], Expr]) -> Converter:
    def convert(node: Node) -> Expr:
        like = node.optional(0)
        shape = node.attrs.get("shape", ()) if like is None else shape_of(like)
        usual = "float32" if like is None else dtype_of(like)
        dtype = named_type(node.attrs["dtype"]) if "dtype" in node.attrs else usual
        return R.astype(distribution(node, shape, dtype), dtype)

    return convert


def _bernoulli(node: Node, shape: Sequence[Length], _: str) -> Expr:
    return R.less(_unit(node, shape), R.astype(node.inputs[0], "float32"))


def _multinomial(node: Node) -> Expr:
    """Each class waits an exponential time at its own rate, and the first to arrive is drawn."""
    batch, classes = shape_of(node.inputs[0])
    unit = R.maximum(_unit(node, [batch, node.attrs.get("sample_size", 1), classes]), _number(2.0**-24))
    logits = R.expand_dims(R.astype(node.inputs[0], "float32"), 1)
    drawn = R.argmax(R.subtract(logits, R.log(_exponential(unit))), 2)
    return R.astype(drawn, named_type(node.attrs["dtype"]) if "dtype" in node.attrs else "int32")


RANDOM: dict[str, Converter] = {
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _drawn(_uniform)),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _drawn(_normal)),
    "Bernoulli": _drawn(_bernoulli),
    "Multinomial": _multinomial,
}
