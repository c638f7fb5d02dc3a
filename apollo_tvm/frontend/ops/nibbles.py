"""Integers that share a byte, the first in its lowest bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from tvm import relax, te
from tvm.relax import Expr

from relay_passes.bindings import as_constant


def unpacked(builder: relax.BlockBuilder, packed: Expr, bits: int, axis: int) -> Expr:
    """As int32, with `8 // bits` times as many along the axis."""
    count = 8 // bits
    if count == 1:
        return relax.op.astype(packed, "int32")

    def unpack(data: te.Tensor) -> te.Tensor:
        def element(*i: Any) -> Any:
            byte = data(*i[:axis], i[axis] // count, *i[axis + 1 :]).astype("int32")
            places = (i[axis] % count * bits).astype("int32") & 7  # so that it is seen to lie in the byte
            return (byte >> places) & (2**bits - 1)

        return te.compute(
            [n * count if at == axis else n for at, n in enumerate(data.shape)], element, "unpack"
        )

    return builder.call_te(unpack, packed)


def in_nibbles(levels: np.ndarray, axis: int) -> Expr:
    """A constant that holds these numbers below 16 in pairs along the axis, whose length is even."""
    low, high = (levels.take(np.arange(n, levels.shape[axis], 2), axis).astype("uint8") for n in (0, 1))
    return as_constant(low | high << 4)
