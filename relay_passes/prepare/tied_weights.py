"""Find an embedding table that a matmul holds a second time, transposed."""

from __future__ import annotations

import math

import numpy as np
import tvm
from tvm import relax

from relay_passes.bindings import (
    Editor,
    array_of,
    is_constant,
    is_known,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.expr.parse import dtype_of

LARGE = 1 << 12  # elements
_READERS = ("matmul", "astype")  # the second begins to widen a narrow one


def table_of(call: relax.Expr) -> relax.Expr | None:
    """The constant matrix whose rows a call looks up, if it does."""
    if op_name(call) not in ("take", "call_tir"):
        return None
    table, *others = call.args if op_name(call) == "take" else [*call.args[1].fields] or [None]
    positions = [
        each for each in others if isinstance(each, relax.Var) and isinstance(each.ty, relax.TensorType)
    ]
    looks_up = len(others) == len(positions) == 1 and dtype_of(positions[0]) in ("int32", "int64")
    large = is_constant(table) and table.ty.ndim == 2 and math.prod(table.value.shape) >= LARGE
    return table if looks_up and large else None


def TieWeights() -> tvm.transform.Pass:
    """Before: `x = table[ids]; y = h @ table_transposed`
    After:  `x = table[ids]; y = h @ transpose(table)`
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = (each.value for each in module_bindings(module))
        tables = dict.fromkeys(table for table in map(table_of, values) if table is not None)

        def tie(_editor: Editor, _variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
            operands = list(call.args) if op_name(call) in _READERS else []
            for n, weight in enumerate(operands):
                for table in (
                    each
                    for each in tables
                    if is_known(each) and is_known(weight) and _is_transposed(each, weight)
                ):
                    operands[n] = relax.op.permute_dims(table)
                    return relax.Call(call.op, operands, call.attrs, call.ty_args)
            return None

        return rewrite_bindings(module, tie) if tables else module

    return tvm.transform.module_pass(run, 0, "TieWeights")


def _is_transposed(table: relax.Expr, weight: relax.Expr) -> bool:
    if tuple(table.value.shape)[::-1] != tuple(weight.value.shape) or dtype_of(table) != dtype_of(weight):
        return False
    first, second = (array_of(each) for each in (table, weight))
    bits = f"uint{8 * first.itemsize}"
    return np.array_equal(first.view(bits).T, second.view(bits))
