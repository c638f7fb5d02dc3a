"""A loop as one kernel: a serial axis around the kernels of its body.

Each state has two halves, of which a step reads one and writes the other. Rows are written into their stacks.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import relax, s_tir, tirx

from apollo_tvm.build.launch_list import KernelLaunch, LaunchList
from apollo_tvm.codegen.buffers import declare
from apollo_tvm.lower.loops.signals import check_signals
from apollo_tvm.tir_passes.tile_loops import moved
from relay_passes.bindings import is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.nodes import Loop
from relay_passes.refusal import Refusal

STEPS_BETWEEN_SIGNALS = 256  # a look for one takes Python's lock


@dataclass(frozen=True)
class LoopKernel:
    function: tirx.PrimFunc
    sizes: Sequence[Any]
    reads: Sequence[relax.Expr]


def as_one_kernel(
    loop: Loop, body: relax.Function, results: Sequence[Any], kernels: Mapping[str, tirx.PrimFunc], cores: int
) -> LoopKernel | Refusal:
    """`results` are the types of the loop's."""
    if any(not isinstance(ty.shape, relax.ShapeExpr) for ty in results):
        return Refusal("loop", "the shape of a result is known only when it ends")
    step = LaunchList(body)
    if step.others or any(each.kernel not in kernels for each in step.launches):
        return Refusal("loop", "a step needs more than fused kernels")
    return _Writer(loop, body, step.results, cores).kernel(step.launches, kernels)


class _Writer:
    def __init__(self, loop: Loop, body: relax.Function, made: Sequence[relax.Expr], cores: int) -> None:
        """`made` has a step's new states, and then its rows."""
        self._loop, self._cores = loop, cores
        own_step, *own_sizes = body.params[0].ty.values
        self._count, self._counter = tirx.Var("count", "int64"), declare("taken", "int64", [1], "local")
        self._step = tirx.Var("step", "int64")
        self._sizes = {size: tirx.Var("size", "int64") for size in own_sizes} | {own_step: self._step}
        self._scratch: list[Any] = []
        self._places: dict[Any, tuple[Any, Any]] = {}
        """For each tensor of the body, a buffer and where it starts in that."""
        self._reads: list[tuple[relax.Expr, Any]] = []
        self._states, self._writes = [], []
        for n, (parameter, operand) in enumerate(
            zip(body.params[1:], [*loop.states, *loop.captured], strict=True)
        ):
            outer = self._read(parameter, operand)
            if n < len(loop.states):
                size = self._elements(parameter.ty)
                halves = self._allocated(parameter.ty, 2 * size)
                self._places[parameter] = halves, _half(self._step) * size
                self._places[made[n]] = halves, _half(self._step + 1) * size
                self._writes.append(declare("last", dtype_of(parameter), [size]))
                self._states.append((outer, halves, self._writes[-1], size))
        for row in made[len(loop.states) :]:
            self._writes.append(
                declare("stack", dtype_of(row), [self._count * (size := self._elements(row.ty))])
            )
            self._places[row] = self._writes[-1], self._step * size

    def kernel(self, launches: Sequence[KernelLaunch], kernels: Mapping[str, tirx.PrimFunc]) -> LoopKernel:
        steps = [self._launch(each, kernels[each.kernel]) for each in launches]
        taken = self._counter[0]
        going = taken < self._count
        if self._loop.is_conditional:
            going = tirx.all(going, self._states[0][1][_half(taken)].astype("bool"))
        look = tirx.IfThenElse(
            tirx.truncmod(self._step, STEPS_BETWEEN_SIGNALS) == STEPS_BETWEEN_SIGNALS - 1,
            check_signals(),
            None,
        )
        step = [
            tirx.Bind(self._step, taken),
            look,
            *steps,
            tirx.BufferStore(self._counter, self._step + 1, [0]),
        ]
        body = tirx.stmt_seq(
            *map(tirx.AllocBuffer, [self._counter, *self._scratch]),
            tirx.BufferStore(self._counter, tirx.const(0, "int64"), [0]),
            *(_copy(first, 0, halves, size) for first, halves, _, size in self._states),
            tirx.While(going, tirx.stmt_seq(*step)),
            *(_copy(halves, _half(taken) * size, last, size) for _, halves, last, size in self._states),
        )
        sizes = [self._count, *(each for each in self._sizes.values() if each is not self._step)]
        function = tirx.PrimFunc([*sizes, *(buffer for _, buffer in self._reads), *self._writes], body)
        outer = [self._loop.count, *self._loop.sizes]
        return LoopKernel(function.with_attr("tirx.noalias", True), outer, [each for each, _ in self._reads])

    def _in_kernel(self, size: Any) -> Any:
        return tvm_ffi.structural_map(size, (tirx.Var, lambda variable: self._sizes[variable]))

    def _elements(self, ty: relax.TensorType) -> Any:
        return math.prod(map(self._in_kernel, ty.shape.values), start=tirx.const(1, "int64"))

    def _allocated(self, ty: relax.TensorType, size: Any) -> Any:
        self._scratch.append(declare("scratch", str(ty.dtype), [tirx.max(size, 1)]))
        return self._scratch[-1]

    def _read(self, inner: relax.Expr, outer: relax.Expr) -> Any:
        buffer = declare("given", dtype_of(inner), [self._elements(inner.ty)])
        self._reads.append((outer, buffer))
        self._places[inner] = buffer, tirx.const(0, "int64")
        return buffer

    def _launch(self, launch: KernelLaunch, function: tirx.PrimFunc) -> tirx.Stmt:
        function = s_tir.renew_defs(function)
        for result in (each for each in launch.writes if each not in self._places):
            self._places[result] = (
                self._allocated(result.ty, self._elements(result.ty)),
                tirx.const(0, "int64"),
            )
        sizes, places = [], {}
        for parameter, operand in zip(
            function.params, [*launch.sizes, *launch.reads, *launch.writes], strict=True
        ):
            if not tirx.is_buffer_var(parameter):
                sizes.append(tirx.Bind(parameter, self._in_kernel(operand)))
                continue
            if operand not in self._places:
                assert is_constant(operand)
                self._read(operand, operand)
            places[parameter] = self._places[operand]
        return tirx.stmt_seq(*sizes, moved(_to_and_fro(function.body, self._step, self._cores), places))


def _to_and_fro(body: tirx.Stmt, step: Any, cores: int) -> tirx.Stmt:
    """In odd steps each core takes its tiles in reverse, and so starts with weights that it still holds."""

    def turned(loop: tirx.Stmt) -> tirx.Stmt:
        is_tiled = isinstance(loop, tirx.For) and loop.kind == tirx.ForKind.PARALLEL
        if not is_tiled or not isinstance(loop.extent, tirx.IntImm) or loop.extent.value % cores:
            return loop
        if (share := loop.extent.value // cores) < 2:
            return loop
        turn = tirx.Var("turn", loop.loop_var.ty)
        tile = turn + _half(step) * (share - 1 - 2 * tirx.truncmod(turn, share))
        return tirx.For(
            turn, loop.min, loop.extent, loop.kind, tirx.stmt_seq(tirx.Bind(loop.loop_var, tile), loop.body)
        )

    return tirx.stmt_seq(*map(turned, tirx.stmt_list(body)))


def _half(step: Any) -> Any:
    return tirx.truncmod(step, 2)


def _copy(source: Any, start: Any, target: Any, size: Any) -> tirx.Stmt:
    at = tirx.Var("i", "int64")
    store = tirx.BufferStore(target, source[start + at], [at])
    return tirx.For(at, tirx.const(0, "int64"), size, tirx.ForKind.SERIAL, store)
