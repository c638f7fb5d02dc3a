"""Walk and rewrite the bindings of Relax functions, nested scopes included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_passes.deferred import Deferred, deferred_of
from relay_passes.scopes import one_at_a_time

_CACHE_LINE, _WORTH_SHARING = 64, 1 << 18  # bytes
Rewrite = Callable[["Editor", relax.Var, relax.Expr], relax.Expr | None]


def op_name(expr: relax.Expr) -> str | None:
    """`nn.softmax` for a call of `relax.nn.softmax`."""
    if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).removeprefix("relax.")
    return None


def packed_name(expr: relax.Expr) -> str | None:
    """Of the function that `call_packed` or `call_pure_packed` calls."""
    if not isinstance(expr, relax.Call):
        return None
    callee = expr.args[0] if op_name(expr) == "call_pure_packed" else expr.op
    return str(callee.global_symbol) if isinstance(callee, relax.ExternFunc) else None


def aligned_zeros(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that starts on a cache line. NumPy asks for huge pages, which are far quicker to fill."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def as_constant(array: np.ndarray, is_own: bool = False) -> relax.Expr:
    """A constant with a copy of the array, unless that `is_own`: from `aligned_zeros`, and given up."""
    if isinstance(array, Deferred):
        return array.constant()
    array = np.asarray(array)
    if array.nbytes < _WORTH_SHARING or array.dtype.isbuiltin != 1:  # DLPack lacks ml_dtypes
        return relax.const(tvm.runtime.tensor(np.asarray(array, order="C")))
    if not is_own:
        array, source = aligned_zeros(array.shape, array.dtype), array
        array[...] = source
    return relax.const(tvm_ffi.from_dlpack(array))


def array_of(constant: relax.Expr) -> np.ndarray:
    """The elements of a constant, for reading only. A large one is not copied.

    Those of one that `is_deferred` can be computed with, but not looked at.
    """
    if (deferred := deferred_of(constant)) is not None:
        return deferred  # type: ignore[return-value]
    tensor = constant.value
    if (
        math.prod(tensor.shape) < _WORTH_SHARING // 4
        or not hasattr(np, str(tensor.dtype))
        or tensor.device != tvm.cpu()
    ):
        return tensor.numpy()
    array = np.from_dlpack(tensor)
    array.flags.writeable = False
    return array


def operands_of(call: relax.Call) -> list[relax.Expr]:
    """Its arguments, with tuples opened."""
    return [f for a in call.args for f in (a.fields if isinstance(a, relax.Tuple) else [a])]


def dps_packed_name(expr: relax.Expr) -> str:
    """Of the function that `call_dps_packed` calls; empty for anything else."""
    callee = expr.args[0] if op_name(expr) == "call_dps_packed" else None
    return str(callee.global_symbol) if isinstance(callee, relax.ExternFunc) else ""


def called_function(module: tvm.IRModule, expr: relax.Expr) -> tvm.tirx.PrimFunc | None:
    return module[expr.args[0]] if op_name(expr) == "call_tir" else None


def is_constant(expr: Any) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def is_deferred(expr: Any) -> bool:
    return is_constant(expr) and deferred_of(expr) is not None


def is_known(expr: Any) -> bool:
    """Whether it is a constant whose values a rewrite may decide by."""
    return is_constant(expr) and deferred_of(expr) is None


def known_shape(tensor: relax.Expr) -> list[Any] | None:
    """The lengths of a tensor, if its type has them. TVM writes -1 for that of a shape of unknown rank."""
    ty = tensor.ty
    if not isinstance(ty, relax.TensorType) or not isinstance(shape := ty.shape, relax.ShapeExpr):
        return None
    lengths = _lengths_of(shape)
    is_unknown = len(lengths) == 1 and isinstance(lengths[0], tvm.tirx.IntImm) and lengths[0].value == -1
    return None if is_unknown else list(lengths)


@lru_cache(maxsize=1 << 14)
def _lengths_of(shape: relax.ShapeExpr) -> tuple[Any, ...]:
    """Every pass asks for these, and TVM's arrays are slow to walk."""
    return tuple(shape.values)


def all_bindings(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """Those of an `If`'s branches come before its own."""
    for binding in (binding for block in body.blocks for binding in block.bindings):
        if isinstance(branch := binding.value, relax.If):
            yield from all_bindings(branch.true_branch)
            yield from all_bindings(branch.false_branch)
        yield binding


def entry_functions(module: tvm.IRModule) -> list[tuple[tvm.ir.GlobalVar, relax.Function]]:
    """The Relax functions that are not already fused or handed to another compiler."""
    return [
        (name, function)
        for name, function in module.functions_items()
        if isinstance(function, relax.Function) and not {"Primitive", "Codegen"} & set(function.attrs.keys())
    ]


def module_bindings(module: tvm.IRModule) -> list[relax.Binding]:
    return [each for _, function in entry_functions(module) for each in all_bindings(function.body)]


def with_variables_apart(module: tvm.IRModule) -> tvm.IRModule:
    """Give a function that stands under a second name variables of its own, as passes expect."""
    module, seen = module.clone(), set[relax.Var]()
    for name, function in entry_functions(module):
        own = {binding.var for binding in all_bindings(function.body)}
        if not seen.isdisjoint(own):
            module[name] = relax.utils.copy_with_new_vars(function)
        seen |= own
    return module


def with_body(builder: relax.BlockBuilder, function: relax.Function, body: relax.SeqExpr) -> relax.Function:
    changed = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    return builder.normalize(changed)


def rewrite_blocks(
    builder: relax.BlockBuilder, rewrite: Callable[[relax.BindingBlock], Sequence[relax.BindingBlock]]
) -> tvm.IRModule:
    """Replace every binding block. The replacements must bind the same variables."""

    def scope(body: relax.SeqExpr) -> relax.SeqExpr:
        old = list(body.blocks)
        blocks = [new for block in old for new in rewrite(branches_first(block))]
        return body if blocks == old else relax.SeqExpr(blocks, body.body)

    def branches_first(block: relax.BindingBlock) -> relax.BindingBlock:
        bindings, has_branches = list(block.bindings), False
        for at, binding in enumerate(bindings):
            if isinstance(branch := binding.value, relax.If):
                value = relax.If(branch.cond, scope(branch.true_branch), scope(branch.false_branch))
                bindings[at], has_branches = relax.VarBinding(binding.var, value), True
        return type(block)(bindings) if has_branches else block

    changed = {
        name: with_body(builder, function, body)
        for name, function in entry_functions(builder.get())
        if not (body := scope(function.body)).same_as(function.body)
    }
    module = builder.get().clone()  # the builder would hash each function that it is given
    for name, function in changed.items():
        module[name] = function
    return module


class Editor:
    """Adds bindings in front of the one that is being rewritten."""

    def __init__(self, module: tvm.IRModule) -> None:
        self.module = module
        self.builder = relax.BlockBuilder(module)
        self.bindings: list[relax.Binding] = []
        self.values: dict[relax.Var, relax.Expr] = {}

    def resolve(self, expr: relax.Expr) -> relax.Expr:
        """The constant or tuple that a variable stands for; otherwise `expr` itself."""
        value = self.values.get(expr)
        return value if is_constant(value) or isinstance(value, relax.Tuple) else expr

    def bind(self, variable: relax.Var, value: relax.Expr) -> None:
        self.values[variable] = value
        self.bindings.append(relax.VarBinding(variable, value))

    def emit(self, value: relax.Expr, name: str) -> relax.Var:
        value = self.flatten(value, name)
        variable = relax.Var(name, value.ty)
        self.bind(variable, value)
        return variable

    def flatten(self, tree: relax.Expr, name: str) -> relax.Expr:
        """Bind the calls nested in `tree`, each once, under names that start with `name`."""
        done: dict[relax.Expr, relax.Expr] = {}

        def leaf(expr: relax.Expr) -> relax.Expr:
            if isinstance(expr, relax.Tuple):
                return relax.Tuple([leaf(field) for field in expr.fields])
            if op_name(expr) is None or tvm.ir.is_prim_expr(expr):
                return expr
            if expr not in done:
                value = with_leaves(expr)
                done[expr] = relax.Var(f"{name}/{op_name(expr)}", value.ty)
                self.bind(done[expr], value)
            return done[expr]

        def with_leaves(call: relax.Call) -> relax.Expr:
            arguments = [leaf(argument) for argument in call.args]
            return self.builder.normalize(relax.Call(call.op, arguments, call.attrs, call.ty_args))

        return with_leaves(tree) if op_name(tree) else self.builder.normalize(leaf(tree))


@one_at_a_time()
def rewrite_bindings(module: tvm.IRModule, rewrite: Rewrite) -> tvm.IRModule:
    """Give `rewrite` every binding in order; it returns a new value, or None to keep the old."""
    editor = Editor(module)

    def block(old: relax.BindingBlock) -> list[relax.BindingBlock]:
        editor.bindings, is_same = [], True
        for binding in old.bindings:
            variable, value = binding.var, binding.value
            if not isinstance(binding, relax.VarBinding):
                editor.bindings.append(binding)
            elif (new := rewrite(editor, variable, value)) is None:
                editor.values[variable] = value
                editor.bindings.append(binding)
            else:
                editor.bind(variable, editor.flatten(new, variable.name))
                is_same = False
        return [old if is_same and len(editor.bindings) == len(old.bindings) else type(old)(editor.bindings)]

    return rewrite_blocks(editor.builder, block)
