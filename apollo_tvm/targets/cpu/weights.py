"""Take the weights out of a model's bytecode, which TVM can only save and load by copying it whole."""

from __future__ import annotations

import math

import tvm
import tvm_ffi
from tvm import relax

from apollo_tvm.runtime.program import DistinctWeights
from relay_passes.bindings import is_constant

_SMALL = 4096  # elements; such constants stay, so that a small model's call pays nothing


def lift_weights(module: tvm.IRModule) -> tuple[tvm.IRModule, tuple[tvm.runtime.Tensor, ...]]:
    """Before: `main(x): f(x, constant)`. After: `main(weights, x): w = weights[0]; f(x, w)`.

    It follows the lowering, so that no call checks the weights' shapes. Equal weights are kept once.
    """
    main = module["main"]
    known = DistinctWeights()
    variables: dict[tvm.runtime.Tensor, relax.Var] = {}

    def lift(constant: tvm.ir.GenericConst) -> relax.Expr:
        if not is_constant(constant) or math.prod(constant.value.shape) <= _SMALL:
            return constant
        return variables.setdefault(known.same_as(constant.value), relax.Var("weight", constant.ty))

    body = tvm_ffi.structural_map(main.body, (tvm.ir.GenericConst, lift), order="pre")
    if not variables:
        return module, ()
    weights = relax.Var("weights", relax.TupleType([variable.ty for variable in variables.values()]))
    picks = [relax.VarBinding(v, relax.TupleGetItem(weights, n)) for n, v in enumerate(variables.values())]
    body = relax.SeqExpr([relax.BindingBlock(picks), *body.blocks], body.body)
    module = module.clone()
    module["main"] = relax.Function([weights, *main.params], body, main.ret_ty, main.is_pure, main.attrs)
    return module, tuple(variables)
