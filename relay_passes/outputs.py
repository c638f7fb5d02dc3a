"""Give every result of a function memory of its own."""

from __future__ import annotations

import tvm
from tvm import relax, topi

from relay_passes.bindings import entry_functions, known_shape, op_name, with_body
from relay_passes.effects import CALLED_BY_MODEL, donations, exposed_variables, updated_from
from relay_passes.scopes import one_at_a_time


def SeparateOutputs() -> tvm.transform.Pass:
    """Copy each result that is an input, a constant, or another result.

    Before: `e = exp(x); return x, e, e`
    After:  `e = exp(x); return copy(x), e, copy(e)`

    A tensor that a call may update or keep is returned as it is, since its caller may rely on that.
    """

    @one_at_a_time()
    def separate(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder, exposed = relax.BlockBuilder(module), exposed_variables(module)
        for name, function in entry_functions(module):
            kept = set() if CALLED_BY_MODEL in function.attrs else exposed
            builder.update_func(name, _separate(builder, function, kept))
        return builder.get()

    return tvm.transform.module_pass(separate, 0, "SeparateOutputs")


def _separate(builder: relax.BlockBuilder, function: relax.Function, kept: set[relax.Var]) -> relax.Function:
    values = relax.analysis.get_var2val(function)
    returned: set[tuple[relax.Expr, int | None]] = set()
    copies: list[relax.Binding] = []

    def own(result: relax.Expr, donated: relax.Var | None = None, outermost: bool = False) -> relax.Expr:
        source = result
        while isinstance(values.get(source), relax.Var | relax.Tuple):
            source = values[source]
        if isinstance(source, relax.Tuple):
            given_up = donations(function) if outermost else {}
            return relax.Tuple([own(field, given_up.get(n)) for n, field in enumerate(source.fields)])
        if source in kept or (donated is not None and updated_from(source, values).same_as(donated)):
            return result
        value, field = values.get(source), None
        if (
            isinstance(value, relax.TupleGetItem)
            and op_name(values.get(value.tuple_value)) == "call_dps_packed"
        ):
            source, value, field = value.tuple_value, values[value.tuple_value], value.index
        fresh = op_name(value) in ("call_tir", "call_dps_packed") and (source, field) not in returned
        returned.add((source, field))
        if fresh or known_shape(result) is None:
            return result
        copy = builder.call_te(topi.identity, result, primfunc_name_hint="copy")
        copies.append(relax.VarBinding(relax.Var("copy", result.ty), copy))
        return copies[-1].var

    result = own(function.body.body, outermost=True)
    body = relax.SeqExpr([*function.body.blocks, relax.BindingBlock(copies)], result)
    return with_body(builder, function, body)
