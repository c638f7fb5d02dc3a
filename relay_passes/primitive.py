"""A primitive: one loop nest of legalized TIR, read as a function of the output's flat offset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm_ffi
from tvm import s_tir, sym, tirx

from relay_passes.expr.index import ZERO, Axis, Index, product, unflatten
from relay_passes.expr.parse import VALUE_TYPES, Parser, Unreadable, dtype_of
from relay_passes.expr.scalar import Buffer, Fold, Load, Scalar, apply, consulted_by, work
from relay_passes.expr.term import find, substitute
from relay_passes.refusal import Refusal

_COMBINERS = {
    tirx.Add: "add", tirx.Mul: "mul", tirx.Max: "max", tirx.Min: "min",
    tirx.And: "and", tirx.Or: "or",
}  # fmt: skip


@dataclass(frozen=True)
class Primitive:
    """`output[position] = value`, where `value` may fold over the `reduced` axes."""

    position: Axis
    reduced: tuple[Axis, ...]
    value: Scalar

    @cached_property
    def loads(self) -> list[Load]:
        return find([self.value], Load)

    @cached_property
    def consulted(self) -> list[Buffer]:
        return consulted_by([self.value])

    @cached_property
    def folds(self) -> list[Fold]:
        return find([self.value], Fold)

    @cached_property
    def work(self) -> int:
        return work([self.value])

    def at(self, offset: Index) -> Scalar:
        return substitute([self.value], {self.position: offset})[0]


def loop_nests(function: tirx.PrimFunc) -> list[Any] | None:
    """The statements of a block-structured function's root block."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return None
    root = function.body.block
    if isinstance(root.body, tirx.BufferStore):  # a scalar computation has no root
        return [function.body]
    return list(root.body.seq) if isinstance(root.body, tirx.SeqStmt) else [root.body]


def innermost(nest: Any) -> tuple[list[tirx.For], Any]:
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    return loops, nest


def read_nest(
    nest: Any, buffers: Mapping[Any, Buffer], sizes: Mapping[Any, Index]
) -> tuple[Any, Primitive] | Refusal:
    """The TIR buffer that a loop nest fills, and how it does so."""
    try:
        return _read_nest(nest, buffers, sizes)
    except Unreadable as reason:
        return Refusal("opaque", str(reason))


def _read_nest(nest: Any, buffers: Mapping[Any, Buffer], sizes: Mapping[Any, Index]) -> tuple[Any, Primitive]:
    loops, realize = innermost(nest)
    if not isinstance(realize, s_tir.SBlockRealize) or not isinstance(realize.block.body, tirx.BufferStore):
        raise Unreadable("it is not one store in a loop nest")
    block, store = realize.block, realize.block.body
    if not isinstance(realize.predicate, tirx.IntImm) or not realize.predicate.value:
        raise Unreadable("it skips some iterations")
    if dtype_of(store.buffer) not in VALUE_TYPES or store.buffer not in buffers:
        raise Unreadable(f"it stores {dtype_of(store.buffer)}")
    size_parser = Parser(sizes, {})
    shape = [size_parser.index(extent) for extent in store.buffer.shape]
    position = Axis("p", product(shape))
    extents = _iteration_extents(loops, realize, size_parser)
    for index, written, extent in zip(store.indices, store.buffer.shape, shape, strict=True):
        # TE simplifies a loop's extent but not the buffer's, and a minimum has several forms.
        looped = extents.get(index, extent) if isinstance(index, tirx.Var) else extent
        if looped is not extent and looped is size_parser.index(sym.Analyzer().simplify(written)):
            extents[index] = extent
    variables = dict(sizes) | _output_coordinates(store.indices, shape, position, extents)
    reduced: list[Axis] = []
    for iterator in block.iter_vars:
        if iterator.iter_type == tirx.IterVar.CommReduce and iterator.var not in variables:
            reduced.append(Axis(f"r{len(reduced)}", extents[iterator.var]))
            variables[iterator.var] = reduced[-1].index
        elif iterator.var not in variables and extents[iterator.var].value == 1:
            variables[iterator.var] = ZERO
        elif iterator.var not in variables:
            raise Unreadable("it stores to one element repeatedly")
    others = {tir: buffer for tir, buffer in buffers.items() if not tir.same_as(store.buffer)}
    parser = Parser(variables, others)
    value = _fold(block, parser) if reduced else parser.scalar(store.value)
    return store.buffer, Primitive(position, tuple(reduced), value)


def _iteration_extents(loops: Sequence[tirx.For], realize: Any, parser: Parser) -> dict[Any, Index]:
    loop_extents = {loop.loop_var: parser.index(loop.extent) for loop in loops}
    if any(parser.index(loop.min) is not ZERO for loop in loops):
        raise Unreadable("a loop does not start at zero")
    extents = {}
    for iterator, bound in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        extents[iterator.var] = parser.index(iterator.dom.extent)
        plain = isinstance(bound, tirx.Var) and loop_extents.pop(bound, None) is extents[iterator.var]
        if not plain and (extents[iterator.var].value != 1 or parser.index(bound) is not ZERO):
            raise Unreadable("its loops are already scheduled")
    if any(extent.value != 1 for extent in loop_extents.values()):
        raise Unreadable("a loop repeats its block")
    return extents


def _output_coordinates(
    indices: Sequence[Any], shape: Sequence[Index], position: Axis, extents: Mapping[Any, Index]
) -> dict[Any, Index]:
    found: dict[Any, Index] = {}
    for index, extent, value in zip(indices, shape, unflatten(position.index, shape), strict=True):
        if isinstance(index, tirx.Var) and extents.get(index) is extent and index not in found:
            found[index] = value if extent.value != 1 else ZERO
        elif not (isinstance(index, tirx.IntImm) and extent.value == 1):
            raise Unreadable("it scatters its results")
    return found


def _fold(block: Any, parser: Parser) -> Scalar:
    store = block.body
    op = _COMBINERS.get(type(store.value))
    if op is None or not isinstance(block.init, tirx.BufferStore):
        raise Unreadable("it reduces with an operator of its own")
    running = tirx.BufferLoad(store.buffer, store.indices)
    sides = [store.value.a, store.value.b]
    operands = [side for side in sides if not tvm_ffi.structural_equal(side, running)]
    if len(operands) != 1:
        raise Unreadable("it reduces with an operator of its own")
    fold = Fold(op, parser.scalar(operands[0]))
    start = parser.scalar(block.init.value)
    # TVM starts a maximum from the lowest finite number, which is wrong for a row of -inf.
    if start is fold.identity or (op in ("max", "min") and is_extreme(block.init.value, op)):
        return fold
    return apply(op, start, fold)


def is_extreme(expr: Any, op: str) -> bool:
    """Whether `expr` is the finite stand-in that TVM uses for the identity of `op`."""
    if not isinstance(expr, tirx.FloatImm):
        return False
    extreme = tirx.min_value if op == "max" else tirx.max_value
    return bool(expr.value == extreme(dtype_of(expr)).value)
