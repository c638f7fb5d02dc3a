"""Let a user schedule chosen kernels with TVM's own tools, in place of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, te, tirx

from apollo_tvm.codegen.tensor_expression import TensorExpression
from apollo_tvm.mdh.computation import Computation
from apollo_tvm.targets.target import Target
from relay_passes.expr.parse import size_expression
from relay_passes.expr.scalar import Buffer
from relay_passes.refusal import Refusal


@dataclass(frozen=True)
class _Scheduler:
    name: str
    apply: Callable[[tirx.PrimFunc, tvm.target.Target], Any]
    """Gives a schedule, a function or a module; None declines."""


@dataclass(frozen=True)
class OwnKernel:
    scheduler: str
    function: tvm.ir.GlobalVar
    expression: TensorExpression


class OwnSchedules:
    """Adds each distinct function to `builder`'s module. TVM builds them, as it does the fallbacks."""

    def __init__(self, given: Mapping[str, Any] | None, target: Target, builder: relax.BlockBuilder) -> None:
        self._schedulers, self._target, self._builder = read_schedulers(given), target, builder
        self._offered: dict[str, None] = {}
        self._done: list[tuple[_Scheduler, tirx.PrimFunc, tvm.ir.GlobalVar | None]] = []

    def kernel(self, name: str, computation: Computation) -> OwnKernel | str | None:
        """None if nobody asked for it, and the reason if it stays ours all the same."""
        self._offered[name] = None
        if not (wanted := [each for pattern, each in self._schedulers.items() if fnmatchcase(name, pattern)]):
            return None
        if isinstance(expression := TensorExpression.of(computation), Refusal):
            return f"it is no TE: {expression.detail}"
        function = te.create_prim_func(expression.arguments)
        for scheduler in wanted:
            if scheduled := self._scheduled(scheduler, function, name):
                return OwnKernel(scheduler.name, scheduled, expression)
        return f"{' and '.join(each.name for each in wanted)} declined it"

    def check_all_used(self) -> None:
        for pattern in self._schedulers:
            if not any(fnmatchcase(name, pattern) for name in self._offered):
                known = ", ".join(self._offered) or "none"
                raise ValueError(f"schedules: no kernel is named {pattern!r}; those with stages are {known}")

    def bindings(
        self, kernel: OwnKernel, computation: Computation, operand: Callable[[Buffer], relax.Expr]
    ) -> Iterator[relax.Binding]:
        """The virtual machine reshapes without copying."""

        def bind(value: relax.Expr, variable: relax.Var | None = None) -> relax.VarBinding:
            value = self._builder.normalize(value)
            return relax.VarBinding(relax.Var("view", value.ty) if variable is None else variable, value)

        shapes = {
            buffer: [size_expression(extent) for extent in shape]
            for buffer, shape in kernel.expression.shapes.items()
        }
        yield from (views := [bind(relax.op.reshape(operand(b), shapes[b])) for b in computation.inputs])
        arguments = [*(view.var for view in views), *(size.variable for size in computation.sizes)]
        types = [relax.TensorType(shapes[buffer], buffer.dtype) for buffer in computation.outputs]
        yield (call := bind(relax.call_tir(kernel.function, arguments, types)))
        for n, result in enumerate(map(operand, computation.outputs)):
            if len(types) > 1:
                yield (picked := bind(relax.TupleGetItem(call.var, n)))
            yield bind(relax.op.reshape(picked.var if len(types) > 1 else call.var, result.ty.shape), result)

    def _scheduled(
        self, scheduler: _Scheduler, function: tirx.PrimFunc, name: str
    ) -> tvm.ir.GlobalVar | None:
        for earlier, given, found in self._done:
            if earlier is scheduler and tvm_ffi.structural_equal(given, function):
                return found
        found = None
        if (result := scheduler.apply(function, self._target.spec)) is not None:
            scheduled = _function_of(result, function, f"{scheduler.name}, for {name},")
            scheduled = scheduled.without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
            found = self._builder.add_func(scheduled, f"{name}_scheduled")
        self._done.append((scheduler, function, found))
        return found


def read_schedulers(given: Mapping[str, Any] | None) -> dict[str, _Scheduler]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise TypeError('schedules maps the names of kernels to schedules, as in {"contraction_*": rule}')
    return {pattern: _scheduler(pattern, each) for pattern, each in (given or {}).items()}


def _scheduler(pattern: str, given: Any) -> _Scheduler:
    """dlight and MetaSchedule are slow to import, so their objects are told by their methods."""

    def module(function: tirx.PrimFunc) -> tvm.IRModule:
        return tvm.IRModule({"main": function})

    def by_hand(function: tirx.PrimFunc, _: tvm.target.Target) -> Any:
        result = given(schedule := s_tir.Schedule(function))
        return schedule if result is None else result

    if isinstance(given, type):
        raise TypeError(f"schedules[{pattern!r}] is the class {given.__name__}; give an instance of it")
    if hasattr(given, "query_schedule"):
        return _Scheduler("MetaSchedule", lambda f, target: given.query_schedule(module(f), target, "main"))
    if hasattr(given, "apply") and hasattr(given, "is_target_available"):
        return _Scheduler(f"dlight's {type(given).__name__}", lambda f, target: given.apply(f, target, False))
    if isinstance(given, tvm.transform.Pass):
        return _Scheduler(str(given.info.name), lambda function, _: given(module(function)))
    if callable(given):
        return _Scheduler(getattr(given, "__name__", type(given).__name__), by_hand)
    raise TypeError(
        f"schedules[{pattern!r}] is a {type(given).__name__}; give a function of an s_tir.Schedule, "
        "a dlight rule, a MetaSchedule database or a TVM pass"
    )


def _function_of(result: Any, given: tirx.PrimFunc, who: str) -> tirx.PrimFunc:
    result = result[0] if isinstance(result, list) and result else result  # dlight's candidates
    result = result.mod if isinstance(result, s_tir.Schedule) else result
    if isinstance(result, tvm.IRModule) and len(result.functions) == 1:
        (result,) = result.functions.values()
    if not isinstance(result, tirx.PrimFunc):
        raise TypeError(f"{who} returned a {type(result).__name__}, not a schedule or one PrimFunc")
    before, after = (tirx.PrimFunc(each.params, tirx.Evaluate(0)) for each in (given, result))
    if not tvm_ffi.structural_equal(before, after):
        raise ValueError(f"{who} changed the function's parameters")
    return result
