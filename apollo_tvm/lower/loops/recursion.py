"""A loop in the virtual machine, which can only call. Each call halves the steps, so they nest little.

steps(first, n, states):
    if n == 1: return body(first, states)
    return steps(first + n // 2, n - n // 2, steps(first, n // 2, states))
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.lower.loops.signals import check_signals
from relay_passes.nodes import Loop

_INVOKE = "vm.builtin.invoke_closure"
_STACK = "vm.builtin.attention_kv_cache_"  # a tensor that doubles its room when rows are appended


def by_recursion(builder: relax.BlockBuilder, loop: Loop, result: relax.Var) -> list[relax.Binding]:
    steps, scope = _steps_function(builder, loop), _Scope(builder)
    stacks = []
    for row, ty in zip(loop.rows, result.ty.fields[len(loop.states) :], strict=True):
        blank = scope.bind(R.builtin.alloc_tensor(row, str(ty.dtype), 0))
        stacks.append(scope.packed(f"{_STACK}create", blank, row, relax.prim_value(0)))
    span = relax.ShapeExpr([0, loop.count, *loop.sizes])
    last = scope.call(steps, [span, *loop.states, *stacks, *loop.captured], len(loop.states) + len(stacks))
    last[len(loop.states) :] = [scope.packed(f"{_STACK}view", each) for each in last[len(loop.states) :]]
    typed = relax.call_pure_packed("vm.builtin.make_tuple", *last, ty_args=result.ty)
    return [*scope.bindings, relax.VarBinding(result, typed)]


class _Scope:
    """Values have no types in here. The body checks its own."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder, self.bindings = builder, []  # type: ignore[var-annotated]

    def bind(self, value: Expr) -> relax.Var:
        value = self._builder.normalize(value)
        self.bindings.append(relax.VarBinding(variable := relax.Var("value", value.ty), value))
        return variable

    def packed(self, name: str, *operands: Expr) -> relax.Var:
        return self.bind(relax.call_pure_packed(name, *operands, ty_args=relax.AnyType()))

    def call(self, function: tvm.ir.GlobalVar, operands: Sequence[Expr], count: int) -> list[Expr]:
        whole = self.bind(R.call_builtin_with_ctx(_INVOKE, [function, *operands], ty_args=_anything(count)))
        return [self.bind(relax.TupleGetItem(whole, n)) for n in range(count)]

    def closed(self, results: Sequence[Expr]) -> relax.SeqExpr:
        return self.around(relax.Tuple(list(results)))

    def around(self, value: Expr) -> relax.SeqExpr:
        result = relax.Var("result", relax.AnyType())
        return relax.SeqExpr([relax.BindingBlock([*self.bindings, relax.VarBinding(result, value)])], result)


def _anything(count: int) -> relax.TupleType:
    return relax.TupleType([relax.AnyType()] * count)


def _steps_function(builder: relax.BlockBuilder, loop: Loop) -> tvm.ir.GlobalVar:
    first, count, *sizes = (tirx.Var(f"size{n}", "int64") for n in range(2 + len(loop.sizes)))
    span = relax.Var("span", relax.ShapeType([first, count, *sizes]))
    states, stacks, captured = (
        [relax.Var("given", relax.AnyType()) for _ in each]
        for each in (loop.states, loop.rows, loop.captured)
    )
    carried, parameters = [*states, *stacks], [span, *states, *stacks, *captured]
    blank = relax.Function(
        parameters, span, relax.AnyType(), attrs=tvm.ir.make_node("ir.DictAttrs", of=loop.body.name_hint)
    )
    name = builder.add_func(blank, f"{loop.body.name_hint}_steps")

    once = _Scope(builder)
    check = tirx.PrimFunc([tirx.Var("step", "int64")], check_signals()).with_attr("tirx.is_host_func", True)
    once.bind(relax.Call(builder.add_func(check, "check_signals"), [first]))
    made = once.call(loop.body, [relax.ShapeExpr([first, *sizes]), *states, *captured], len(carried))
    grown = [once.packed(f"{_STACK}append", *pair) for pair in zip(stacks, made[len(states) :], strict=True)]

    twice, halves = _Scope(builder), carried
    for start, length in ((first, count // 2), (first + count // 2, count - count // 2)):
        halves = twice.call(
            name, [relax.ShapeExpr([start, length, *sizes]), *halves, *captured], len(carried)
        )

    def choice(condition: Any, then: relax.SeqExpr, otherwise: relax.SeqExpr | None = None) -> relax.SeqExpr:
        return _Scope(builder).around(relax.If(condition, then, otherwise or _Scope(builder).closed(carried)))

    body = choice(
        count > 0, choice(count > 1, twice.closed(halves), once.closed([*made[: len(states)], *grown]))
    )
    if loop.is_conditional:
        cast = relax.MatchCast(going := relax.Var("going", ty := relax.TensorType([], "bool")), states[0], ty)
        body = choice(going, body)
        body = relax.SeqExpr([relax.BindingBlock([cast]), *body.blocks], body.body)
    function = relax.Function(parameters, body, relax.AnyType(), is_pure=False)
    builder.update_func(name, builder.normalize(function))
    return name
