"""Classify primitives by how their indices relate input to output, never by their names."""

from __future__ import annotations

import enum
from functools import lru_cache

import tvm
from tvm import relax

from relay_passes.bindings import Editor, called_function, rewrite_bindings
from relay_passes.expr.axes import digits, inverse, split_axes
from relay_passes.expr.index import ONE, Axis, Index
from relay_passes.expr.scalar import TRUE, Apply, Constant, IndexValue, Load, Scalar
from relay_passes.expr.term import find
from relay_passes.operations import Operation, Tensors, read_operation
from relay_passes.primitive import Primitive

KIND = "apollo.kind"


class Kind(str, enum.Enum):
    ELEMENTWISE = "element-wise"
    BROADCAST = "broadcast"
    REDUCTION = "reduction"
    TRANSPOSE = "transpose"
    MATMUL = "matmul"
    CONV = "conv"
    VIEW = "view"
    OPAQUE = "opaque"


FOLDING = frozenset([Kind.REDUCTION, Kind.MATMUL, Kind.CONV])


def Classify() -> tvm.transform.Pass:
    """Write each called PrimFunc's kind into its `apollo.kind` attribute.

    `C[i, j] = A[i, j] + B[j]` is a broadcast, and `C[j] += A[i, j]` a reduction.
    """

    def annotate(editor: Editor, variable: relax.Var, value: relax.Expr) -> None:
        function = called_function(editor.module, value)
        if function is not None:
            operation = read_operation(editor.module, relax.VarBinding(variable, value), Tensors())
            kind = kind_of(operation.primitive) if isinstance(operation, Operation) else Kind.OPAQUE
            editor.builder.update_func(value.args[0], function.with_attr(KIND, kind.value))

    return tvm.transform.module_pass(lambda module, _: rewrite_bindings(module, annotate), 0, "Classify")


def kind_of(primitive: Primitive) -> Kind:
    if primitive.folds:
        return _kind_of_fold(primitive)
    relations = {relation(load, primitive.position) for load in primitive.loads}
    if Kind.TRANSPOSE in relations:
        return Kind.TRANSPOSE
    if Kind.VIEW in relations or (relations == {Kind.ELEMENTWISE} and is_copy(primitive)):
        return Kind.VIEW
    return Kind.BROADCAST if Kind.BROADCAST in relations else Kind.ELEMENTWISE


def relation(load: Load, position: Axis) -> Kind:
    """How an output element relates to the input element that `load` reads for it."""
    return _relation(load.offset, position, load.buffer.size) if load.guard is TRUE else Kind.VIEW


@lru_cache(maxsize=1 << 12)
def _relation(offset: Index, position: Axis, size: Index) -> Kind:
    if size is position.extent and (offset is position.index or size is ONE):
        return Kind.ELEMENTWISE
    if inverse(offset, (position,), size):
        return Kind.TRANSPOSE
    parts, (offset,) = split_axes([position], [offset])
    return Kind.VIEW if digits(offset, parts[position], size) is None else Kind.BROADCAST


def is_copy(primitive: Primitive) -> bool:
    """Whether it only moves or makes up values, so that every reader can do the same for free."""
    value = primitive.value
    plain = isinstance(value, Load) and len(primitive.loads) == 1
    return plain or isinstance(value, Constant | IndexValue)


def factors(value: Scalar) -> tuple[Scalar, ...] | None:
    return value.operands if isinstance(value, Apply) and value.op == "mul" else None


def _kind_of_fold(primitive: Primitive) -> Kind:
    """A contraction sums a product whose factors each ignore some kept axis."""
    fold = primitive.folds[0]
    parts, (operand,) = split_axes([primitive.position], [fold.operand])
    operands = factors(operand) if fold.op == "add" else None
    kept = set(parts[primitive.position])
    if operands is None or any(kept <= factor.varies_with for factor in operands):
        return Kind.REDUCTION
    axes = [*kept, *primitive.reduced]
    axes = [axis for axis in axes if axis.extent is not ONE]
    dense = all(digits(load.offset, axes, load.buffer.size) is not None for load in find(operands, Load))
    return Kind.MATMUL if dense else Kind.CONV
