"""A contraction: a sum of products whose factors each ignore some kept axis."""

from __future__ import annotations

from dataclasses import dataclass, replace

from apollo_tvm.mdh.form import Mdh
from relay_passes.classify import factors
from relay_passes.expr.index import ONE, ZERO, Axis, product
from relay_passes.expr.scalar import Load, Scalar, Weight, is_float
from relay_passes.expr.term import find

FEW_ROWS, LONG_DOT = 8, 32


@dataclass(frozen=True)
class Contraction:
    """`out[batch, rows, columns] = sum(left[batch, rows, :] * right[batch, :, columns])`.

    The columns hold the output's contiguous axis.
    """

    mdh: Mdh
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    left: Scalar
    right: Scalar

    def of(self, mdh: Mdh) -> Contraction:
        """The same roles, in the same stage with other views. A tile's own buffer ignores some axes."""
        right_first = self.mdh.folds[0].operand.children[0] is self.right
        left, right = mdh.folds[0].operand.operands[:: -1 if right_first else 1]  # type: ignore[attr-defined]
        return replace(self, mdh=mdh, left=left, right=right)

    def by_lines(self) -> Contraction:
        """With only the last of the rows' axes as such. The others join the batch."""
        return replace(self, batch=self.batch + self.rows[:-1], rows=self.rows[-1:])


def find_contraction(mdh: Mdh) -> Contraction | None:
    if len(mdh.folds) != 1 or not mdh.kept or mdh.swept_stores or mdh.block:
        return None
    fold = mdh.folds[0]
    summed = fold.op == "add" and (is_float(fold.dtype) or fold.dtype == "int32")
    operands = factors(fold.operand) if summed else None
    if operands is None:
        return None
    left, right = sorted(operands, key=lambda factor: mdh.kept[-1] in factor.varies_with)
    if mdh.kept[-1] in left.varies_with or mdh.kept[-1] not in right.varies_with:
        return None
    columns = tuple(axis for axis in mdh.kept if axis not in left.varies_with)
    rows = tuple(axis for axis in mdh.kept if axis not in right.varies_with and axis not in columns)
    if not is_weight(right) and (not rows or _are_few_dot_products(mdh, rows, right)):
        return None  # too little is reused to pay for panels, so it is a plain reduction
    if not is_weight(right):
        columns = _in_one_run(columns, right)
    batch = tuple(axis for axis in mdh.kept if axis not in rows + columns)
    return Contraction(mdh, batch, rows, columns, left, right)


def _in_one_run(columns: tuple[Axis, ...], right: Scalar) -> tuple[Axis, ...]:
    """Lines of an open length that lie apart cannot share a vector, for each lane would have to divide."""
    offsets = [read.offset for read in find([right], Load)]
    for at in reversed(range(1, len(columns))):
        outer, inner = columns[at - 1 : at + 1]
        abuts = all(each.coefficient(outer) is each.coefficient(inner) * inner.extent for each in offsets)
        if not abuts and any(axis.extent.value is None for axis in columns[at:]):
            return columns[at:]
    return columns


def _are_few_dot_products(mdh: Mdh, rows: tuple[Axis, ...], right: Scalar) -> bool:
    """As when the heads of one new token meet the keys: the large operand would have to be transposed."""
    count, depth = product(axis.extent for axis in rows).value, mdh.reduced[-1]
    if count is None or count > FEW_ROWS or not is_float(right.dtype) or not isinstance(right, Load):
        return False
    lying = (read.offset.stride(depth) for read in find(mdh.folds, Load))
    return depth.extent.hint >= LONG_DOT and all(stride in (ONE, ZERO) for stride in lying)


def is_weight(factor: Scalar) -> bool:
    """Whether a factor is known at compile time, so that it can be packed then."""
    buffers = [term for term in factor.varies_with if not isinstance(term, Axis)]
    return bool(buffers) and all(isinstance(buffer, Weight) for buffer in buffers)


@dataclass(frozen=True)
class Matrices:
    """A contraction with one axis for each role."""

    mdh: Mdh
    batch: tuple[Axis, ...]
    row: Axis
    column: Axis
    depth: Axis
    left: Scalar
    right: Scalar


def as_matrices(mdh: Mdh, roles: Contraction, merge_depth: bool = True) -> Matrices:
    """`mdh` may be a tile of the MDH in which `roles` was found."""
    by_name = {axis.name: axis for axis in mdh.kept}
    mdh, column = mdh.merged([by_name[axis.name] for axis in roles.columns], "n")
    mdh, row = mdh.merged([by_name[axis.name] for axis in roles.rows], "m")
    mdh, depth = mdh.merged(mdh.reduced, "k") if merge_depth else (mdh, mdh.reduced[-1])
    batch = tuple(by_name[axis.name] for axis in roles.batch)
    merged = roles.of(mdh)
    return Matrices(mdh, batch, row, column, depth, merged.left, merged.right)
