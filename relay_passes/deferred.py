"""Weights whose values only a module's `transform_params` function will see.

Such a weight stands in the graph as a constant, so every rewrite of constants applies to it. What a rewrite
does to its array is recorded, and later written into that function. The constant's tensor has no memory and
strides of 0, so TVM refuses to read it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import tvm_ffi
from tvm import relax
from tvm.relax import op as R

Write = Callable[..., relax.Expr]
"""Of a `BlockBuilder` and the operands."""
_OPERATORS = {
    np.add: R.add,
    np.subtract: R.subtract,
    np.multiply: R.multiply,
    np.divide: R.divide,
    np.matmul: R.matmul,
    np.maximum: R.maximum,
    np.minimum: R.minimum,
    np.bitwise_or: R.bitwise_or,
    np.left_shift: R.left_shift,
    np.negative: R.negative,
    np.absolute: R.abs,
    np.rint: R.round,
}


class _Cell(np.ndarray):
    """The one element behind a deferred constant, which lives as long as that does."""

    deferred: Deferred


_cells: weakref.WeakValueDictionary[int, _Cell] = weakref.WeakValueDictionary()


def deferred_of(constant: relax.Expr) -> Deferred | None:
    cell = _cells.get(constant.value.data_ptr()) if _cells else None
    return None if cell is None else cell.deferred


def can_defer(ty: Any) -> bool:
    """Whether a tensor of this type is of fixed shape, and more than a single number."""
    if not isinstance(ty, relax.TensorType) or not isinstance(ty.shape, relax.ShapeExpr) or ty.dtype is None:
        return False
    lengths = [getattr(each, "value", 0) for each in ty.shape.values]
    is_fixed = all(isinstance(each, int) and each > 0 for each in lengths)
    return is_fixed and max(lengths, default=1) > 1 and hasattr(np, str(ty.dtype.dtype))


class Deferred(np.lib.mixins.NDArrayOperatorsMixin):
    """It offers the part of NumPy that the rewrites use. Without `write` it is the user's own weight."""

    __hash__ = object.__hash__

    def __init__(
        self, ty: Any, write: Write | None = None, operands: Sequence[Any] = (), is_learned: bool = False
    ) -> None:
        self.write, self.operands = write, operands
        self.is_learned: bool = is_learned or any(getattr(each, "is_learned", False) for each in operands)
        """Otherwise the module works it out from constants alone, as it might a rotary table."""
        self.shape, self.dtype = tuple(map(int, ty.shape.values)), np.dtype(str(ty.dtype.dtype))
        self.ndim = len(self.shape)

    def __bool__(self) -> NoReturn:
        raise TypeError("the values of a weight that is a parameter are not known while compiling")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.__bool__()

    def constant(self) -> relax.Expr:
        cell = _Cell(1, self.dtype)  # it owns its memory, so a view keeps it alive
        cell.deferred, _cells[cell.ctypes.data] = self, cell
        return relax.const(tvm_ffi.from_dlpack(np.ndarray(self.shape, self.dtype, cell, 0, [0] * self.ndim)))

    def astype(self, dtype: Any) -> Deferred:
        return self if self.dtype == dtype else _applied(R.astype, [self], np.dtype(dtype).name)

    def reshape(self, *shape: Any) -> Deferred:
        return _applied(R.reshape, [self], [int(n) for n in np.hstack(shape)])

    def ravel(self) -> Deferred:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Deferred:
        return _applied(R.permute_dims, [self], [int(n) for n in np.hstack(axes)])

    def take(self, positions: Any, axis: int) -> Deferred:
        return _applied(R.take, [self, np.asarray(positions, np.int64)], axis)

    def max(self, axis: Any, keepdims: bool) -> Deferred:
        return _applied(R.max, [self], axis, keepdims)

    def min(self, axis: Any, keepdims: bool) -> Deferred:
        return _applied(R.min, [self], axis, keepdims)

    def clip(self, low: float, high: float) -> Deferred:
        return np.minimum(np.maximum(self, low), high)  # type: ignore[return-value]

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **_: Any) -> Deferred:
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
        typed = [x.astype(dtype) if isinstance(x, Deferred) else np.asarray(x, dtype) for x in operands]
        if function is np.equal:
            return _applied(R.equal, typed)
        return _applied(_OPERATORS[function], typed)


def _applied(operator: Callable[..., relax.Expr], operands: Sequence[Any], *attributes: Any) -> Deferred:
    examples = (relax.Var("x", relax.TensorType(each.shape, each.dtype.name)) for each in operands)
    ty = relax.BlockBuilder().normalize(operator(*examples, *attributes)).ty
    return Deferred(ty, lambda _, *given: operator(*given, *attributes), operands)
