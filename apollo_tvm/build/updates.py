"""Hand the kernel of an update the tensor that it updates, in place of memory for a result."""

from __future__ import annotations

import tvm
from tvm import relax

from relay_passes.bindings import Editor, module_bindings, op_name, packed_name, rewrite_bindings
from relay_passes.effects import AFTER, UPDATED, updated_from


def LowerUpdates() -> tvm.transform.Pass:
    """Before: `part = alloc_tensor(); kernel(new, part); y = updated(x, part)`
    After:  `kernel(new, x); y = x`
    """

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = {binding.var: binding.value for binding in module_bindings(module)}

        def allocation(part: relax.Expr) -> relax.Expr:
            while op_name(value := values[part]) is None:
                is_pick = isinstance(value, relax.TupleGetItem)
                part = whole(value.tuple_value).fields[value.index] if is_pick else value
            return part

        def whole(variable: relax.Expr) -> relax.Tuple:
            return variable if isinstance(variable, relax.Tuple) else whole(values[variable])

        updates = (variable for variable, value in values.items() if packed_name(value) == UPDATED)
        homes = {allocation(values[each].args[-1]): updated_from(each, values) for each in updates}

        def lower(_: Editor, variable: relax.Var, value: relax.Expr) -> relax.Expr | None:
            if packed_name(value) in (AFTER, UPDATED):
                return updated_from(variable, values)
            return homes.get(variable)

        return (
            rewrite_bindings(module, lower) if AFTER in map(packed_name, values.values()) or homes else module
        )

    return tvm.transform.module_pass(run, 0, "LowerUpdates")
