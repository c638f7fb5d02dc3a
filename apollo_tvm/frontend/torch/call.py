"""What a converter is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops.broadcasting import equalized
from apollo_tvm.frontend.sizes.lengths import shape_of, size_tensor
from relay_passes.expr.index import ONE, Index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import is_float, value_type

Converter = Callable[..., Any]
"""Takes the `Call`, then the arguments of the operator's schema in order, with defaults filled in.

It returns a tensor or a list of them. Each is then cast to the type that torch gives it.
"""


@dataclass(frozen=True)
class Call:
    builder: relax.BlockBuilder
    shapes: Sequence[list[Index]]
    """Of the results, according to torch."""
    dtype: str
    """Of the first result, according to torch."""
    common_dtype: Callable[[], str]
    """What torch promotes the first two operands to."""
    is_on_cpu: bool = True

    @property
    def shape(self) -> list[Index]:
        return self.shapes[0]

    def emit(self, value: Expr) -> Expr:
        return self.builder.emit(value) if isinstance(value, relax.Call) else value

    def cast(self, value: Any, dtype: str) -> Expr:
        """A tensor, a number or a symbolic length as a tensor of `dtype`."""
        if isinstance(value, bool | int | float):
            with np.errstate(over="ignore"):
                return relax.const(np.array(value).astype(dtype), dtype)
        if isinstance(value, Index):
            value = size_tensor(self.builder, np.array(value, object))
        value = self.emit(value)
        return value if dtype_of(value) == dtype else self.emit(R.astype(value, dtype))

    def fitted(self, x: Expr) -> Expr:
        """To be broadcast to the result. From its guards, torch may know that two polynomials are equal."""
        x = self.builder.normalize(x)
        pairs = zip(shape_of(x), self.shape[max(len(self.shape) - x.ty.ndim, 0) :], strict=False)
        shape = [own if own is ONE else length for own, length in pairs]
        return equalized(self.builder, x, shape, "broadcasting") if len(shape) == x.ty.ndim else x

    def operand(self, value: Any) -> Expr:
        """In the type that the operator computes in: the result's, or float32 for a half type."""
        if isinstance(value, relax.Expr) and not is_float(dtype_of(value := self.emit(value))):
            value = self.cast(value, self.dtype)
        return self.cast(value, value_type(self.dtype))


def axis_of(x: Expr, dim: int) -> int:
    return int(dim % max(x.ty.ndim, 1))


def per_axis(values: Sequence[int], rank: int) -> list[int]:
    """torch lets one number stand for every spatial axis."""
    return list(values) * rank if len(values) == 1 else list(values)
