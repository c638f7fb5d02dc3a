"""Products whose rows are an open batch. It is mostly small, but a large one must share the weight."""

from __future__ import annotations

from apollo_tvm.mdh.contraction import Contraction, find_contraction, is_weight
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.plan.sizes import BATCH_HINT
from relay_passes.expr.index import Axis, product
from relay_passes.expr.scalar import Load, is_float
from relay_passes.expr.term import find

BATCH_TILE = 24  # samples that share one reading of a weight
WORTH_SHARING = 1 << 15  # elements, up to which reading it again costs less than an idle core does


def takes_any_batch(roles: Contraction) -> bool:
    """Integers that are widened to floats are left out: their schedule for one row differs throughout."""
    rows = product(axis.extent for axis in roles.rows)
    if rows.value is not None or rows.hint > BATCH_HINT or not is_weight(roles.right):
        return False
    weight = product(axis.extent for axis in (*roles.columns, *roles.mdh.reduced))
    is_plain = all(is_float(read.buffer.dtype) for read in find([roles.right], Load))
    return (is_plain or roles.right.dtype == "int32") and weight.hint > WORTH_SHARING


def batch_rows(mdh: Mdh) -> tuple[Axis, ...]:
    roles = find_contraction(mdh)
    return roles.rows if roles and takes_any_batch(roles) else ()
