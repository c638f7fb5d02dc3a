"""A user's own Relax module as a source."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.signature import Dimension, Input, Output, Signature
from relay_passes.bindings import known_shape
from relay_passes.effects import exposed_variables
from relay_passes.expr.parse import Unreadable, dtype_of, parse_size


def relax_signature(module: tvm.IRModule) -> Signature:
    if "main" not in module or not isinstance(module["main"], relax.Function):
        raise ModelError("the module has no Relax function named main")
    inputs, exposed = [], exposed_variables(module)
    for parameter in module["main"].params:
        shape = known_shape(parameter)
        if shape is None:
            raise ModelError(
                f"parameter {parameter.name!r} of main is not a tensor of known shape; "
                "use apollo_tvm.pipeline"
            )
        dimensions = tuple(map(_dimension, shape))
        inputs.append(Input(parameter.name, dtype_of(parameter), dimensions, parameter in exposed))
    result = module["main"].ret_ty
    count = len(result.fields) if isinstance(result, relax.TupleType) else 1
    return Signature(tuple(inputs), tuple(f"output{n}" for n in range(count)))


def _dimension(extent: tvm.ir.Expr) -> Dimension:
    if isinstance(extent, tirx.IntImm):
        return int(extent.value)
    return str(extent.name if isinstance(extent, tirx.Var) else extent)


def specialize(module: tvm.IRModule, signature: Signature) -> tvm.IRModule:
    """Bind the size variables that the signature fixes."""
    sizes = {
        extent: length
        for parameter, wanted in zip(module["main"].params, signature.inputs, strict=True)
        for extent, length in zip(known_shape(parameter) or (), wanted.shape or (), strict=True)
        if isinstance(extent, tirx.Var) and isinstance(length, int)
    }
    return relax.transform.BindSymbolicVars(sizes, "main")(module) if sizes else module


def with_results(signature: Signature, module: tvm.IRModule) -> Signature:
    """With the type of each output, as far as the graph knows it."""

    def described(name: str, ty: Any) -> Output:
        if not isinstance(ty, relax.TensorType) or ty.dtype is None:
            return Output(name, None, None)
        lengths = known_shape(relax.Var(name, ty))
        if lengths is None:
            return Output(name, str(ty.dtype.dtype), (None,) * ty.ndim if ty.ndim >= 0 else None)
        return Output(name, str(ty.dtype.dtype), tuple(map(_known_size, lengths)))

    whole = module["main"].body.body.ty
    types = list(whole.fields) if isinstance(whole, relax.TupleType) else [whole]
    return replace(signature, results=tuple(map(described, signature.outputs, types)))


def _known_size(length: Any) -> int | str | None:
    with suppress(Unreadable):
        return size.value if (size := parse_size(length)).value is not None else str(size)
    return None
