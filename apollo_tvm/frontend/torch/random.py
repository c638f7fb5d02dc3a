"""Uniform numbers from the keys that the back end draws from torch's generator."""

from __future__ import annotations

from typing import Any

from tvm.relax import Expr

from apollo_tvm.frontend.ops.random import uniform
from apollo_tvm.frontend.ops.random_bits import RANDOM_BITS
from apollo_tvm.frontend.torch.call import Call, Converter


def _uniform(c: Call, keys: Expr, *_: Any) -> Expr:
    return uniform(c.builder, keys, c.shape, RANDOM_BITS[c.dtype])


RANDOM: dict[str, Converter] = {"apollo.uniform": _uniform}
