"""Keep a half-precision network's activations in float32, on hardware that computes in nothing narrower."""

from __future__ import annotations

import math

import tvm
from tvm import relax
from tvm.relax import op as R

from relay_passes.bindings import (
    Editor,
    entry_functions,
    is_constant,
    module_bindings,
    op_name,
    rewrite_bindings,
)
from relay_passes.decoding import WORTH_KEEPING_HALF
from relay_passes.effects import exposed_variables
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import HALF_TYPES

_ARITHMETIC = frozenset(
    "add subtract multiply divide power sqrt rsqrt exp erf tanh sigmoid negative mean sum matmul "
    "nn.relu nn.gelu nn.gelu_tanh nn.silu nn.softmax nn.layer_norm nn.rms_norm".split()
)
_VIEWS = frozenset("reshape permute_dims expand_dims squeeze strided_slice".split())
_SELECTIONS = ("negative", "nn.relu")  # arithmetic whose results are its operands' elements, or 0


def WideActivations() -> tvm.transform.Pass:
    """Before: `h = half(x @ w); y = half(h + b)`. After: `h = wide(x) @ wide(w); y = half(h + wide(b))`.

    Only beside large weights, where the products take the time: there rounding every step would cost
    accuracy and save nothing. A cast to a half type still rounds. So does a value that any other operator
    reads, and then all its readers see it rounded.
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        calls = (each.value for each in module_bindings(module))
        if not any(map(_has_large_weight, calls)) or exposed_variables(module):
            return module
        wide: dict[relax.Expr, relax.Expr] = {}
        rounded = _seen_rounded(module)

        def widened(operand: relax.Expr) -> relax.Expr:
            if operand in wide:
                return wide[operand]
            return R.astype(operand, "float32") if _is_half(operand) else operand

        def rewrite(editor: Editor, variable: relax.Var, call: relax.Expr) -> relax.Expr | None:
            name = op_name(call)
            if name == "astype" and call.args[0] in wide and dtype_of(variable) == "float32":
                return wide[call.args[0]]
            if not _is_half(variable) or not (
                name in _ARITHMETIC or (name in _VIEWS and call.args[0] in wide)
            ):
                return None
            operands = list(map(widened, call.args))
            value = R.matmul(*operands) if name == "matmul" else relax.Call(call.op, operands, call.attrs)
            exact = editor.emit(value, variable.name)
            if variable not in rounded:
                wide[variable] = exact
            return R.astype(exact, dtype_of(variable))

        return relax.transform.DeadCodeElimination()(rewrite_bindings(module, rewrite))

    return tvm.transform.module_pass(run, 0, "WideActivations")


def _seen_rounded(module: tvm.IRModule) -> set[relax.Var]:
    """The values that something reads in their own type, and those that such a value only passes on."""
    bindings = module_bindings(module)
    bodies = [function.body for _, function in entry_functions(module)]
    seen = {variable for body in bodies for variable in relax.analysis.free_vars(body.body)}
    branches = (each.value for each in bindings if isinstance(each.value, relax.If))
    ends = (side.body for each in branches for side in (each.true_branch, each.false_branch))
    seen.update(variable for end in ends for variable in relax.analysis.free_vars(end))
    narrowed: set[relax.Expr] = set()  # cast to a half type, with no arithmetic on the way
    for binding in reversed(bindings):
        name = op_name(binding.value)
        passes_on = binding.var in narrowed and (name not in _ARITHMETIC or name in _SELECTIONS)
        if passes_on or (name == "astype" and _is_half(binding.var)):
            narrowed.update(relax.analysis.free_vars(binding.value))
        if name == "astype":
            reads_wide = dtype_of(binding.var) == "float32" and not passes_on
        elif name in (*_VIEWS, *_SELECTIONS):
            reads_wide = binding.var not in seen
        else:
            reads_wide = name in _ARITHMETIC and _is_half(binding.var)
        if not reads_wide:
            seen.update(relax.analysis.free_vars(binding.value))
    return seen


def _is_half(value: relax.Expr) -> bool:
    return (
        isinstance(value.ty, relax.TensorType)
        and value.ty.dtype is not None
        and dtype_of(value) in HALF_TYPES
    )


def _has_large_weight(call: relax.Expr) -> bool:
    weight = call.args[1] if op_name(call) == "matmul" else call
    return is_constant(weight) and _is_half(weight) and math.prod(weight.value.shape) >= WORTH_KEEPING_HALF
