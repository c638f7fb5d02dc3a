"""NumPy's formulas on values that only a kernel can compute, because they depend on an open length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import size_tensor
from relay_passes.expr.index import Index
from relay_passes.expr.parse import dtype_of

_OPERATORS: dict[Any, Callable[..., relax.Expr]] = {
    np.add: R.add, np.subtract: R.subtract, np.multiply: R.multiply, np.divide: R.divide,
    np.floor: R.floor, np.ceil: R.ceil, np.absolute: R.abs, np.minimum: R.minimum, np.maximum: R.maximum,
    np.less: R.less, np.less_equal: R.less_equal, np.greater: R.greater, np.greater_equal: R.greater_equal,
    np.equal: R.equal, np.bitwise_and: R.logical_and, np.where: R.where,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class LateArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Its numbers are float32."""

    builder: relax.BlockBuilder
    tensor: relax.Expr

    def __array_ufunc__(self, function: Any, _method: str, *operands: Any) -> LateArray:
        tensors = (x.tensor if isinstance(x, LateArray) else relax.const(x, _type_of(x)) for x in operands)
        return LateArray(self.builder, self.builder.emit(_OPERATORS[function](*tensors)))

    def __array_function__(self, function: Any, _types: Any, operands: Sequence[Any], _: Any) -> LateArray:
        return self.__array_ufunc__(function, "", *operands)


def _type_of(value: Any) -> str:
    return "bool" if np.asarray(value).dtype == bool else "float32"


def number(builder: relax.BlockBuilder, length: Index) -> Any:
    if length.value is not None:
        return np.float32(length.value)
    return LateArray(
        builder, builder.emit(R.astype(size_tensor(builder, np.array(length, object)), "float32"))
    )


def counting(builder: relax.BlockBuilder, count: Index) -> Any:
    if count.value is not None:
        return np.arange(count.value, dtype=np.float32)
    return LateArray(builder, builder.emit(R.astype(views.arange(builder, 0, 1, count), "float32")))


def as_tensor(builder: relax.BlockBuilder, values: Any, dtype: str) -> relax.Expr:
    if not isinstance(values, LateArray):
        return relax.const(np.asarray(values).astype(dtype), dtype)
    return values.tensor if dtype_of(values.tensor) == dtype else builder.emit(R.astype(values.tensor, dtype))
