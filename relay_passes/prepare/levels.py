"""See a tensor as `(bytes - zero) * scale`, however the graph spells that."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from relay_passes.bindings import Editor, array_of, as_constant, is_known, known_shape, op_name
from relay_passes.decoding import BYTES, VIEWS
from relay_passes.expr.parse import dtype_of

_EXACT = ("int16", "int32", "int64", "float32")  # for the difference of two bytes
LONGEST_SPELLING = 12  # operators


@dataclass(frozen=True)
class Levels:
    """`zero` is int32, and `scale` float32. Both broadcast to the tensor."""

    tensor: Expr
    zero: Expr | None = None
    scale: Expr | None = None
    zero_dtype: str | None = None
    """The kind of byte that a zero point was, if it is no constant."""

    def varies_along(self, axis: int) -> bool:
        """The axis counts from the end."""
        shapes = (known_shape(each) or [] for each in (self.zero, self.scale) if each is not None)
        return any(len(shape) >= -axis and not _is_one(shape[axis]) for shape in shapes)

    @property
    def is_per_tensor(self) -> bool:
        return not any(map(self.varies_along, range(-self.tensor.ty.ndim, 0)))


def widens_bytes(call: Expr) -> bool:
    source = call.args[0].ty if op_name(call) == "astype" else None
    return (
        isinstance(source, relax.TensorType) and source.dtype is not None and dtype_of(call.args[0]) in BYTES
    )


def times(editor: Editor, first: Expr | None, second: Expr | None) -> Expr | None:
    if first is None or second is None:
        return second if first is None else first
    if is_known(first) and is_known(second):
        return as_constant(array_of(first) * array_of(second))
    return editor.emit(R.multiply(first, second), "scale")


def levels_of(editor: Editor, tensor: Expr, steps: int = LONGEST_SPELLING) -> Levels | None:
    """It may emit views that nothing reads."""
    if not isinstance(tensor.ty, relax.TensorType) or known_shape(tensor) is None or not steps:
        return None
    if dtype_of(tensor) in BYTES:
        return Levels(tensor)
    if is_known(tensor):
        array = array_of(tensor) if dtype_of(tensor) == "int32" else np.array([])
        return Levels(tensor) if array.size and -255 <= array.min() <= array.max() <= 255 else None
    call = editor.values.get(tensor, tensor)
    name = op_name(call)
    if name not in ("astype", "subtract", "multiply", *VIEWS) or dtype_of(tensor) not in _EXACT:
        return None
    for source, other in (
        [call.args, call.args[::-1]] if name == "multiply" else [(call.args[0], call.args[-1])]
    ):
        if (name in VIEWS or _same_shape(source, tensor)) and (inner := levels_of(editor, source, steps - 1)):
            return (
                _through_view(editor, call, inner) if name in VIEWS else _through(editor, call, inner, other)
            )
    return None


def _through(editor: Editor, call: relax.Call, inner: Levels, other: Expr) -> Levels | None:
    if op_name(call) == "astype":
        return inner if inner.scale is None else None
    if known_shape(other) is None:
        return None
    if op_name(call) == "multiply":
        return (
            replace(inner, scale=times(editor, inner.scale, other)) if dtype_of(call) == "float32" else None
        )
    return _less(editor, inner, other) if inner.zero is None and inner.scale is None else None


def _less(editor: Editor, levels: Levels, zero: Expr) -> Levels | None:
    """Less a zero point, if its values are surely those of bytes."""
    if is_known(zero):
        array = array_of(zero)
        whole = np.all((array >= -128) & (array <= 255) & (array == np.round(array)))
        return replace(levels, zero=as_constant(array.astype("int32"))) if whole else None
    found = levels_of(editor, zero, 4)
    if (
        found is None
        or found.zero is not None
        or found.scale is not None
        or dtype_of(found.tensor) not in BYTES
    ):
        return None
    wide = editor.emit(R.astype(found.tensor, "int32"), "zero")
    return replace(levels, zero=wide, zero_dtype=dtype_of(found.tensor))


def _through_view(editor: Editor, call: relax.Call, inner: Levels) -> Levels | None:
    rank, permutes = inner.tensor.ty.ndim, op_name(call) == "permute_dims"
    if not (permutes or inner.is_per_tensor):
        return None

    def moved(each: Expr | None) -> Expr | None:
        if each is None or not each.ty.ndim:
            return each
        shape = [1] * (rank - each.ty.ndim) + list(each.ty.shape.values) if permutes else []
        if is_known(each):
            array = array_of(each).reshape(list(map(int, shape)))
            return as_constant(array.transpose(order) if permutes else array)
        whole = R.reshape(each, shape)
        return editor.emit(R.permute_dims(whole, order) if permutes else whole, "moved")

    order = list(map(int, call.attrs.axes or range(rank)[::-1])) if permutes else []
    if is_known(inner.tensor) and not permutes:
        tensor = as_constant(array_of(inner.tensor).reshape(list(map(int, call.ty.shape.values))))
    elif is_known(inner.tensor):
        tensor = as_constant(array_of(inner.tensor).transpose(order))
    else:
        tensor = editor.emit(relax.Call(call.op, [inner.tensor, *call.args[1:]], call.attrs), "view")
    return Levels(tensor, moved(inner.zero), moved(inner.scale), inner.zero_dtype)


def _same_shape(first: Expr, second: Expr) -> bool:
    return known_shape(first) is not None and first.ty == relax.TensorType(second.ty.shape, dtype_of(first))


def _is_one(length: tvm.ir.Expr) -> bool:
    return isinstance(length, tirx.IntImm) and length.value == 1
