"""A contraction of integers with a scale for each block of its depth, which leaves that block's sum."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from apollo_tvm.mdh.contraction import Contraction, is_weight
from relay_passes.classify import factors
from relay_passes.expr.index import product
from relay_passes.expr.ranges import fits
from relay_passes.expr.scalar import Apply, Scalar, cast, constant, is_float
from relay_passes.expr.term import Term

BLOCKS = (16, 32, 64, 128, 256)  # up to here float32 holds a block's sum exactly


@dataclass(frozen=True, eq=False)
class Scaled(Scalar):
    """`(levels - zero) * scale`, where the first two are integers."""

    levels: Scalar
    zero: Scalar
    scale: Scalar
    dtype = "float32"

    @property
    def children(self) -> Sequence[Term]:
        return self.levels, self.zero, self.scale

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Scaled(*children)

    def with_levels(self, levels: Scalar) -> Scaled:
        return Scaled(levels, self.zero, self.scale)


def as_scaled(value: Scalar) -> Scaled | None:
    for steps, scale in itertools.permutations(factors(value) or (), 2) if value.dtype == "float32" else ():
        if (
            isinstance(steps, Apply)
            and steps.op == "cast"
            and not is_float((whole := steps.operands[0]).dtype)
        ):
            centred = isinstance(whole, Apply) and whole.op == "sub" and whole.dtype == "int32"
            levels, zero = whole.children if centred else (whole, constant(0, "int32"))
            assert isinstance(levels, Scalar) and isinstance(zero, Scalar)
            if all(fits(each, "int8") or fits(each, "uint8") for each in (levels, zero)):
                return Scaled(cast(levels, "int32"), zero, scale)
    return None


def scaled_block(roles: Contraction) -> int:
    """How many neighbouring points of the depth share their scales. 0 if it is no such contraction."""
    left, right = as_scaled(roles.left), as_scaled(roles.right)
    if not (left and right and left.zero is constant(0, "int32") and is_weight(roles.right)):
        return 0
    if any(axis.extent.value is None for axis in (*roles.batch, *roles.columns, *roles.mdh.reduced)):
        return 0
    fixed = left.scale.varies_with | right.scale.varies_with | right.zero.varies_with
    inner = list(itertools.takewhile(lambda axis: axis not in fixed, reversed(roles.mdh.reduced)))
    block = product(axis.extent for axis in inner).hint
    return block if block in BLOCKS and inner[0].extent.hint % 4 == 0 else 0
