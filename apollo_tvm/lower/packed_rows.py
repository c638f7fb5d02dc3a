"""Kernels for a batch without its padding: the one that lists the real rows, and a frame for the others.

A framed kernel reads its counts from a table. So it is launched like any other, from a launch list, the
virtual machine or PyTorch, on tensors with room for every token.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.targets.cpu.codegen.vector_writer import LASTING
from apollo_tvm.targets.target import KERNEL, STRUCTURE
from apollo_tvm.tir_passes.tile_loops import moved
from relay_passes.expr.index import ZERO, Index, Size
from relay_passes.expr.parse import size_expression
from relay_passes.expr.scalar import Buffer
from relay_passes.expr.term import find
from relay_passes.needed.packed import Counted, Packed, RowPacking

_FIRST = tirx.const(0, "int64")


def sizes_of(packing: RowPacking) -> list[Size]:
    return find([packing.samples, packing.length], Size)


def listing_kernel(packing: RowPacking) -> tirx.PrimFunc:
    """for sample:  starts[sample] = rows;  for token, if kept:  note its row;  rows += 1"""
    variables = {size: tirx.Var("size", "int64") for size in sizes_of(packing)}
    samples, length = (size_expression(n, variables.__getitem__) for n in (packing.samples, packing.length))
    kept, starts, owners, places, slots = buffers = [
        declare(each.name, each.dtype, [size_expression(each.size, variables.__getitem__)])
        for each in (packing.kept, *packing.tables)
    ]
    sample, token, row = (tirx.Var(name, "int64") for name in ("sample", "token", "row"))
    at = sample * length + token
    noted = [(slots, row, at), (owners, sample, row), (places, token, row), (starts, row + 1, sample + 1)]
    keep = tirx.stmt_seq(
        tirx.Bind(row, starts[sample + 1]), *(tirx.BufferStore(b, value, [n]) for b, value, n in noted)
    )
    step = tirx.IfThenElse(kept[at].astype("bool"), keep, tirx.BufferStore(slots, _FIRST - 1, [at]))
    one = tirx.stmt_seq(
        tirx.BufferStore(starts, starts[sample], [sample + 1]),
        tirx.For(token, _FIRST, length, tirx.ForKind.SERIAL, step),
    )
    body = tirx.stmt_seq(
        tirx.BufferStore(starts, _FIRST, [_FIRST]),
        tirx.For(sample, _FIRST, samples, tirx.ForKind.SERIAL, one),
    )
    return tirx.PrimFunc([*variables.values(), *buffers], body).with_attr(
        {KERNEL: True, "tirx.noalias": True}
    )


@dataclass(frozen=True)
class Frame:
    """Around a kernel. It takes the sizes that no mask decides, the table of starts, and the tensors."""

    packing: RowPacking
    sizes: tuple[Size, ...]
    tensors: tuple[tuple[Index, Index | None], ...]
    """For each, its room and, if a sample has a part of its own, the size of that."""
    for_each_sample: bool

    @staticmethod
    def of(packed: Packed | None, sizes: Sequence[Size], buffers: Sequence[Buffer]) -> Frame | None:
        if packed is None or (packed.whole is None and not any(isinstance(each, Counted) for each in sizes)):
            return None
        tensors = tuple((packed.room(each), each.size if packed.is_local(each) else None) for each in buffers)
        return Frame(packed.packing, tuple(sizes), tensors, packed.whole is not None)

    @property
    def outer_sizes(self) -> list[Size]:
        given = (each for each in self.sizes if not isinstance(each, Counted))
        return list(dict.fromkeys([*given, *sizes_of(self.packing)]))

    def around(self, function: tirx.PrimFunc) -> tirx.PrimFunc:
        packing, function = self.packing, s_tir.renew_defs(function)
        variables = {
            size: tirx.Var("size", "int64") for size in (*self.outer_sizes, packing.sample, packing.count)
        }
        variables |= dict(zip(self.sizes, function.params, strict=False))

        def value(size: Index) -> Any:
            return size_expression(size, variables.__getitem__)

        def start_of(part: Index | None) -> Any:
            """Rows lie together. Any other part has the room of a sample without padding."""
            width = part.exact_quotient(packing.count.index) if part else ZERO
            if width is not None and packing.count not in find([width], Size):
                return starts[variables[packing.sample]] * value(width) if part else _FIRST
            return variables[packing.sample] * value(packing.at_most(part or ZERO))

        starts, firsts, places = declare("starts", "int64", [value(packing.samples + 1)]), [], {}
        for own, (room, part) in zip(function.params[len(self.sizes) :], self.tensors, strict=True):
            firsts.append(tirx.Bind(tirx.Var("first", "int64"), start_of(part)))
            places[own] = declare(own.name, str(own.dtype), [value(room)]), firsts[-1].var
        body = moved(function.body, places)
        if self.for_each_sample:
            body = self._for_each_sample(body, firsts, starts, variables)
        else:
            rows = tirx.Bind(variables[packing.rows], starts[value(packing.samples)])
            body = tirx.stmt_seq(rows, *firsts, body)
        parameters = [
            *(variables[each] for each in self.outer_sizes),
            starts,
            *(b for b, _ in places.values()),
        ]
        framed = tirx.PrimFunc(parameters, body, attrs=function.attrs)
        return framed.without_attr(STRUCTURE)

    def _for_each_sample(
        self, body: tirx.Stmt, firsts: Sequence[tirx.Stmt], starts: Any, variables: Any
    ) -> tirx.Stmt:
        """Before: `parallel tile < tiles(count)`
        After:  `parallel sample, tile < tiles(length):  count = ...;  if tile < tiles(count)`
        """
        (loop,) = tirx.stmt_list(tvm_ffi.structural_map(body, (tirx.AllocBuffer, _for_one_tile)))
        sample, count = variables[self.packing.sample], variables[self.packing.count]
        samples, length = (
            size_expression(n, variables.__getitem__) for n in (self.packing.samples, self.packing.length)
        )
        most = tvm_ffi.structural_map(loop.extent, (tirx.Var, lambda n: length if n.same_as(count) else n))
        turn = tirx.Var("turn", "int64")
        one = tirx.stmt_seq(
            tirx.Bind(sample, tirx.truncdiv(turn, most)),
            tirx.Bind(loop.loop_var, turn - sample * most),
            tirx.Bind(count, starts[sample + 1] - starts[sample]),
            tirx.IfThenElse(loop.loop_var < loop.extent, tirx.stmt_seq(*firsts, loop.body), None),
        )
        return tirx.For(turn, _FIRST, samples * most, tirx.ForKind.PARALLEL, one)


def _for_one_tile(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    """What a core keeps from one tile to the next may be another sample's."""
    if LASTING not in allocation.annotations:
        return allocation
    first = tirx.BufferStore(allocation.buffer, allocation.annotations[LASTING], [0])
    return tirx.stmt_seq(tirx.AllocBuffer(allocation.buffer), first)
