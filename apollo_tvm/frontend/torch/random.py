"""Uniform numbers from a counter: two keyed rounds of an integer hash of each element's position."""

from __future__ import annotations

from typing import Any

from tvm import te, tirx
from tvm.relax import Expr

from apollo_tvm.frontend.sizes.lengths import shape_expr
from apollo_tvm.frontend.torch.call import Call, Converter

KEYS = 2
MIXER = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))  # xor-shift, then multiply: Chris Wellons's lowbias32
RANDOM_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}  # more would round up to 1


def _uniform(c: Call, keys: Expr, *_: Any) -> Expr:
    bits = RANDOM_BITS[c.dtype]

    def word(value: int) -> Any:
        return tirx.const(value, "uint32")

    def mixed(x: Any) -> Any:
        for shift, factor in MIXER:
            x = (x ^ x >> word(shift)) * word(factor)
        return x

    def uniform(key: te.Tensor, shape: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            position = tirx.const(0, "int64")
            for at, extent in zip(i, shape, strict=True):
                position = position * extent + at
            low, high = (tirx.Cast("uint32", part) for part in (position, position // (1 << 32)))
            state = mixed(mixed(low ^ key[0].astype("uint32")) + key[1].astype("uint32") + high)
            return (state >> word(32 - bits)).astype("int32").astype("float32") * tirx.const(
                2.0**-bits, "float32"
            )

        return te.compute(shape, element, "uniform")

    return c.builder.call_te(uniform, keys, shape_expr(c.shape), primfunc_name_hint="uniform")


RANDOM: dict[str, Converter] = {"apollo.uniform": _uniform}
