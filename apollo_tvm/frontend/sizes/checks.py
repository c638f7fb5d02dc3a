"""Check what a graph takes for granted about its sizes inside the graph, as soon as they are known."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax, tirx

from apollo_tvm.frontend.sizes.conditions import CHECK_SIZES, Requirement, uncertain_conditions
from apollo_tvm.frontend.sizes.lengths import shape_expr
from relay_passes.bindings import (
    Editor,
    entry_functions,
    known_shape,
    module_bindings,
    packed_name,
    rewrite_bindings,
    with_body,
)
from relay_passes.effects import allow_impure_calls
from relay_passes.expr.index import Size
from relay_passes.expr.term import find
from relay_passes.limits import MAX_ELEMENTS


@dataclass(frozen=True)
class Place:
    function: str
    scope: relax.SeqExpr
    at_start: bool
    in_branch: bool


Insert = Callable[[set[Size], set[Size], Place], list[relax.Binding]]
"""Takes the sizes that are known at a place, and those of them that are new there."""


def where_sizes_are_known(module: tvm.IRModule, insert: Insert) -> tvm.IRModule:
    """Add bindings at the start of each function and branch, and after each `match_cast`."""
    builder = relax.BlockBuilder(module)

    def scope(function: str, body: relax.SeqExpr, known: set[Size], in_branch: bool) -> relax.SeqExpr:
        first = insert(known, set() if in_branch else known, Place(function, body, True, in_branch))
        blocks = [relax.BindingBlock(first)]
        for block in body.blocks:
            bindings = []
            for binding in block.bindings:
                if isinstance(branch := binding.value, relax.If):
                    sides = (
                        scope(function, side, known, True)
                        for side in (branch.true_branch, branch.false_branch)
                    )
                    binding = relax.VarBinding(binding.var, relax.If(branch.cond, *sides))
                bindings.append(binding)
                if isinstance(binding, relax.MatchCast) and (new := sizes_bound_by(binding.var) - known):
                    known = known | new
                    bindings += insert(known, new, Place(function, body, False, in_branch))
            blocks.append(type(block)(bindings))
        return relax.SeqExpr(blocks, body.body)

    for name, function in entry_functions(module):
        given = {size for parameter in function.params for size in sizes_bound_by(parameter)}
        builder.update_func(
            name, with_body(builder, function, scope(name.name_hint, function.body, given, False))
        )
    return builder.get()


def sizes_bound_by(variable: relax.Var) -> set[Size]:
    def lengths(ty: tvm.ir.Type) -> list[tvm.ir.Expr]:
        if isinstance(ty, relax.TupleType):
            return [length for field in ty.fields for length in lengths(field)]
        return list((ty.values if isinstance(ty, relax.ShapeType) else known_shape(relax.Var("", ty))) or ())

    named = [variable] if tvm.ir.is_prim_expr(variable) else lengths(variable.ty)
    return {Size(length) for length in named if isinstance(length, tirx.Var)}


def check_sizes(module: tvm.IRModule, checked_by_caller: str | None = None) -> tvm.IRModule:
    """Before: `x = reshape(a, given); x @ w`. After: `x = reshape(a, given); check(x.shape[1] == 4); x @ w`.

    A `Model` checks what follows from the inputs' shapes itself, and can then name them.
    """
    conditions: dict[relax.SeqExpr, list[Requirement]] = {}
    checks: list[relax.Binding] = []

    def check(known: set[Size], new: set[Size], place: Place) -> list[relax.Binding]:
        if not known or (place.at_start and not place.in_branch and place.function == checked_by_caller):
            return []
        if place.scope not in conditions:
            conditions[place.scope] = uncertain_conditions(source, place.scope)
        due = [
            each
            for each in conditions[place.scope]
            if known.issuperset(sizes := find([each.low, each.high], Size))
            and (each.high.value != MAX_ELEMENTS if place.at_start else not new.isdisjoint(sizes))
        ]
        if due:
            checks.append(_check(due, "in the branch that these inputs take, " * place.in_branch))
        return checks[-1:] if due else []

    source = allow_impure_calls(module)
    checked = where_sizes_are_known(source, check)
    return checked if checks else module


def _check(needs: Sequence[Requirement], prefix: str) -> relax.Binding:
    slacks = [(slack, prefix + str(each)) for each in needs for slack in each.slacks]
    messages = tvm.ir.StringImm(json.dumps([message for _, message in slacks]))
    operands = [shape_expr([slack for slack, _ in slacks]), messages]
    call = relax.Call(relax.ExternFunc(CHECK_SIZES), operands, ty_args=[relax.TupleType([])])
    return relax.VarBinding(relax.Var("checked", relax.TupleType([])), call)


def LowerSizeChecks() -> tvm.transform.Pass:
    """Make each check a function of the host's, so that an exported module needs no Python."""

    def lower(editor: Editor, _: relax.Var, value: relax.Expr) -> relax.Expr | None:
        if packed_name(value) != CHECK_SIZES:
            return None
        messages = json.loads(value.args[1].value)
        slacks = [tirx.Var(f"slack{n}", "int64") for n in range(len(messages))]
        kind = tvm.ir.StringImm("InputError")
        tests = [
            tirx.AssertStmt(s >= 0, kind, [tvm.ir.StringImm(m)])
            for s, m in zip(slacks, messages, strict=True)
        ]
        function = tirx.PrimFunc(slacks, tirx.stmt_seq(*tests)).with_attr("tirx.is_host_func", True)
        return relax.Call(editor.builder.add_func(function, "check_sizes"), list(value.args[0].values))

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        values = (each.value for each in module_bindings(module))
        return rewrite_bindings(module, lower) if CHECK_SIZES in map(packed_name, values) else module

    return tvm.transform.module_pass(run, 0, "LowerSizeChecks")


def GuardSizeDivisions() -> tvm.transform.Pass:
    """The host works out every length before any check, and must not trap on a divisor of 0."""

    def guarded(division: tirx.FloorDiv | tirx.FloorMod) -> tirx.FloorDiv | tirx.FloorMod:
        if isinstance(division.b, tirx.IntImm):
            return division
        return type(division)(division.a, tirx.Select(division.b == 0, division.b + 1, division.b))

    def guard(function: tirx.PrimFunc, *_: object) -> tirx.PrimFunc:
        if "tirx.is_host_func" not in function.attrs:
            return function
        changes = [(kind, guarded) for kind in (tirx.FloorDiv, tirx.FloorMod)]
        return function.with_body(tvm_ffi.structural_map(function.body, changes))

    return tirx.transform.prim_func_pass(guard, opt_level=0, name="GuardSizeDivisions")
