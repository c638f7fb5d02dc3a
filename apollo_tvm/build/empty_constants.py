"""TVM cannot read back the bytecode of a constant that has no elements, unless its first axis is empty."""

from __future__ import annotations

import tvm
import tvm_ffi
from tvm import relax

from relay_passes.bindings import is_constant


def AllocateEmptyConstants() -> tvm.transform.Pass:
    """Before: `f(constant of shape (3, 0))`. After: `empty = alloc_tensor((3, 0)); f(empty)`."""
    return relax.transform.function_pass(lambda function, *_: _rewrite(function), 0, "AllocateEmptyConstants")


def _rewrite(function: relax.Function) -> relax.Function:
    bindings: list[relax.VarBinding] = []

    def allocate(constant: tvm.ir.GenericConst) -> relax.Expr:
        if not is_constant(constant) or 0 not in constant.value.shape:
            return constant
        empty = relax.op.builtin.alloc_tensor(constant.ty.shape, str(constant.value.dtype), 0)
        bindings.append(
            relax.VarBinding(relax.Var("empty", constant.ty), relax.BlockBuilder().normalize(empty))
        )
        return bindings[-1].var

    body = tvm_ffi.structural_map(function.body, (tvm.ir.GenericConst, allocate), order="pre")
    if not bindings:
        return function
    body = relax.SeqExpr([relax.BindingBlock(bindings), *body.blocks], body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
