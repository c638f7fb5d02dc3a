"""Check what a branch takes for granted about open dimensions, when it is taken and only then."""

from __future__ import annotations

import json

import tvm
from tvm import relax

from apollo_tvm.frontend.sizes import shape_expr
from apollo_tvm.runtime.requirements import CHECK_BRANCH, Requirement, uncertain_conditions
from relay_passes.bindings import Editor, entry_functions, known_shape, rewrite_bindings
from relay_passes.expr.index import Size
from relay_passes.limits import MAX_ELEMENTS


def guard_branches(module: tvm.IRModule) -> tvm.IRModule:
    """Before: `if c: x[2:-2]`. After: `c = check(c, taken=True, [n - 4]); if c: x[2:-2]`."""
    functions = [function for _, function in entry_functions(module)]
    lengths = (n for function in functions for p in function.params for n in known_shape(p) or ())
    given = {Size(length) for length in lengths if isinstance(length, tvm.tirx.Var)}
    bindings = (each for function in functions for block in function.body.blocks for each in block.bindings)
    if not given or not any(isinstance(binding.value, relax.If) for binding in bindings):
        return module

    def guard(editor: Editor, _: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if not isinstance(value, relax.If):
            return None
        condition = value.cond
        for taken, branch in ((True, value.true_branch), (False, value.false_branch)):
            needs = [c for c in uncertain_conditions(module, branch, given) if c.high.value != MAX_ELEMENTS]
            if needs:
                condition = editor.emit(_check(condition, taken, needs), "checked")
        return relax.If(condition, value.true_branch, value.false_branch)

    return rewrite_bindings(module, guard)


def _check(condition: relax.Expr, taken: bool, needs: list[Requirement]) -> relax.Expr:
    """The result is the condition, so that no pass drops the check or moves it past the branch."""
    slacks = [(c.high - c.low, c) for c in needs] + [(c.low - c.high, c) for c in needs if c.exact]
    return relax.call_pure_packed(
        CHECK_BRANCH,
        condition,
        relax.prim_value(int(taken)),
        shape_expr([slack for slack, _ in slacks]),
        tvm.ir.StringImm(json.dumps([str(c) for _, c in slacks])),
        ty_args=condition.ty,
    )
