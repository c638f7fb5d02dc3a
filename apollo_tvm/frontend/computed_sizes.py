"""Check what a graph takes for granted about sizes that it computes from data, as soon as they are known."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm import relax

from apollo_tvm.frontend.sizes import lengths_at_run_time
from apollo_tvm.runtime.requirements import Requirement, uncertain_conditions
from relay_passes.bindings import known_shape, rewrite_blocks
from relay_passes.expr.index import Size
from relay_passes.expr.term import find


def guard_computed_sizes(module: tvm.IRModule) -> tvm.IRModule:
    """Before: `x = reshape(a, given); x @ w`. After: `x = reshape(a, given); check(x.shape[1] == 4); x @ w`.

    A model's own checks come before it runs, so they know only the inputs' shapes.
    """
    builder = relax.BlockBuilder(module)
    given = {size for parameter in module["main"].params for size in _named_sizes(parameter)}
    casts = (each for each in _bindings(module["main"].body) if isinstance(each, relax.MatchCast))
    computed = {size for cast in casts for size in _named_sizes(cast.var)} - given

    def guard(block: relax.BindingBlock) -> list[relax.BindingBlock]:
        bindings = list(block.bindings)
        known_at: dict[Size, int] = {}
        for at, binding in enumerate(bindings):
            for size in _named_sizes(binding.var) if isinstance(binding, relax.MatchCast) else ():
                if size not in given:
                    known_at.setdefault(size, at)
        calls = relax.BindingBlock([each for each in bindings if isinstance(each, relax.VarBinding)])
        operators = relax.SeqExpr([calls], relax.Tuple([]))
        due: dict[int, list[Requirement]] = {}
        for each in uncertain_conditions(module, operators, given | computed):
            if sizes := computed.intersection(find([each.low, each.high], Size)):
                due.setdefault(max(known_at.get(size, -1) for size in sizes), []).append(each)
        for at in sorted(due, reverse=True):
            bindings[at + 1 : at + 1] = _check(builder, due[at], isinstance(block, relax.DataflowBlock))
        return [type(block)(bindings)]

    return rewrite_blocks(builder, guard) if computed else module


def _bindings(body: relax.SeqExpr) -> list[relax.Binding]:
    found = [binding for block in body.blocks for binding in block.bindings]
    ifs = [binding.value for binding in found if isinstance(binding.value, relax.If)]
    return found + [each for i in ifs for side in (i.true_branch, i.false_branch) for each in _bindings(side)]


def _named_sizes(variable: relax.Var) -> list[Size]:
    lengths = variable.ty.values if isinstance(variable.ty, relax.ShapeType) else known_shape(variable)
    return [Size(length) for length in lengths or () if isinstance(length, tvm.tirx.Var)]


def _check(builder: relax.BlockBuilder, needs: Sequence[Requirement], dataflow: bool) -> list[relax.Binding]:
    slacks = [each.high - each.low for each in needs] + [each.low - each.high for each in needs if each.exact]
    builder._begin_dataflow_block() if dataflow else builder._begin_binding_block()
    lengths_at_run_time(builder, lambda known: ([], [slack >= 0 for slack in known]), slacks, [])
    return list(builder._end_block().bindings)
