"""Refuse a tensor that does not lie in memory as our kernels take it to. They check nothing themselves."""

from __future__ import annotations

import tvm
from tvm import relax, tirx

from apollo_tvm.codegen.instructions import error_unless
from apollo_tvm.targets.dl_tensor import Field, field_of, word_of
from apollo_tvm.targets.target import Target
from relay_passes.bindings import (
    Editor,
    dps_packed_name,
    entry_functions,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.effects import CALLED_BY_MODEL, updated_from


def CheckLayouts(target: Target) -> tvm.transform.Pass:
    """Before: `y = kernel(x)`. After: `check_layout(x); y = kernel(x)`.

    What a kernel or a `Model` hands on needs no check.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = {binding.var: binding.value for binding in module_bindings(module)}
        functions = (function for _, function in entry_functions(module) if CALLED_BY_MODEL in function.attrs)
        given = {parameter for function in functions for parameter in function.params}

        def is_foreign(tensor: relax.Expr) -> bool:
            if not isinstance(tensor, relax.Var) or not isinstance(tensor.ty, relax.TensorType):
                return False
            value = values.get(tensor := updated_from(tensor, values))
            while isinstance(value, relax.TupleGetItem | relax.Var):
                value = values.get(getattr(value, "tuple_value", value))
            return tensor not in given and op_name(value) not in ("call_tir", "call_dps_packed")

        def check(editor: Editor, _: relax.Var, value: relax.Expr) -> None:
            for tensor in filter(is_foreign, value.args[1].fields if dps_packed_name(value) else ()):
                checker = editor.builder.add_func(_checker(tensor.ty.ndim, target.alignment), "check_layout")
                editor.emit(editor.builder.normalize(relax.Call(checker, [tensor])), "checked")

        operands = (x for value in values.values() if dps_packed_name(value) for x in value.args[1].fields)
        return rewrite_bindings(module, check) if any(map(is_foreign, operands)) else module

    return tvm.transform.module_pass(run, 0, "CheckLayouts")


def _checker(rank: int, alignment: int) -> tirx.PrimFunc:
    tensor = tirx.Var("tensor", "handle")
    dense, elements = tirx.const(True, "bool"), tirx.const(1, "int64")
    for axis in reversed(range(rank)):
        length, stride = (word_of(field_of(tensor, field), axis) for field in (Field.SHAPE, Field.STRIDES))
        dense = tirx.all(dense, tirx.any(length == 1, stride == elements))
        elements *= length
    has_strides = tirx.Not(tirx.isnullptr(field_of(tensor, Field.STRIDES)))
    is_dense = error_unless(tirx.any(dense, elements == 0), "a tensor is strided; pass a contiguous copy")
    # The data pointer is the first word. TVM's passes for CUDA fail on a pointer that is cast to an integer.
    is_aligned = (word_of(tensor, 0) + field_of(tensor, Field.BYTE_OFFSET).astype("int64")) % alignment == 0
    body = tirx.stmt_seq(
        tirx.IfThenElse(has_strides, is_dense, None),
        error_unless(is_aligned, f"a tensor does not start at a multiple of {alignment} bytes; pass a copy"),
    )
    return tirx.PrimFunc([tensor], body).with_attr("tirx.is_host_func", True)
