"""Expressions as the scalar TIR of one CUDA thread."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.codegen.instructions import Expr, convert, error_unless, floor_divide, index_error, number
from apollo_tvm.codegen.threads import ATOMIC_ADD, SHARED, barrier
from apollo_tvm.codegen.writer import Scope, Storage, Writer
from apollo_tvm.mdh.form import AtomicAdd, Store
from apollo_tvm.targets.cuda.codegen import instructions as ins
from apollo_tvm.targets.cuda.codegen.chunks import WIDEST_ACCESS, Chunk, Element, aligned_runs
from relay_passes.expr import scalar
from relay_passes.expr.index import Axis, Index, Least, Quotient, Size, as_index, unflatten
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import FALSE, TRUE, Apply, Buffer, Constant, Load, Scalar
from relay_passes.expr.term import Term, find, substitute

BLOCK, THREAD = "blockIdx.x", "threadIdx.x"
WARP = 32
CHUNK = "chunk"  # names the registers of one wide access
Argument = Any
"""A buffer and an offset, for that address; a term, for its value; or TIR."""


@dataclass(frozen=True, eq=False)
class Exchange(Scalar):
    """`value` in the lane whose number differs from ours by the bits of `mask`. The whole warp takes part."""

    value: Scalar
    mask: int

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> Sequence[Term]:
        return (self.value,)

    def rebuild(self, children: Sequence[Any]) -> Term:
        return Exchange(children[0], self.mask)


class CudaWriter(Writer):
    """Neighbouring loads and stores of one `assign` become accesses of up to 128 bits."""

    _thread: Expr

    def __init__(self, sizes: dict[Size, Expr]) -> None:
        super().__init__(sizes)
        self._bits: dict[tuple[Expr, str], Expr] = {}
        """Of a half that was widened, so that storing it again converts nothing."""

    @contextmanager
    def launch(self, blocks: Index, threads: int) -> Iterator[tuple[Index, Index]]:
        bound = tirx.ForKind.THREAD_BINDING
        with (
            self.loop(blocks, "tile", kind=bound, thread=BLOCK) as block,
            self.loop(threads, "thread", kind=bound, thread=THREAD) as thread,
        ):
            self._thread = self._get(thread.children[0])
            yield block, thread

    def digits(self, number: Index, counts: Sequence[int]) -> list[Index]:
        """`number` taken apart into axes, whose ranges are known as those of remainders are not."""
        extents = [as_index(count) for count in counts]
        return [self.let("digit", *pair) for pair in zip(unflatten(number, extents), extents, strict=True)]

    def barrier(self) -> None:
        self.add(barrier())

    def call(self, function: str, *arguments: Argument, definition: str | None = None) -> None:
        """Call a function of the prelude, or one with a `definition` of its own."""
        given = list(map(self._argument, arguments))
        if definition:
            self.add(tirx.Evaluate(cuda_func_call(function, *given, source_code=definition)))
        else:
            self.add(tirx.Evaluate(tirx.call_extern("void", f"apollo::{function}", *given)))

    def result_of(self, function: str, dtype: str, *arguments: Argument) -> Expr:
        """A call of a function of the prelude, to be passed to another."""
        return tirx.call_extern(dtype, f"apollo::{function}", *map(self._argument, arguments))

    def _argument(self, given: Argument) -> Expr:
        if isinstance(given, tuple):
            return tirx.address_of(self._element(*given))
        return self.value(given) if isinstance(given, Term) else given

    def as_axis(self, name: str, value: Scalar, extent: Index) -> Index:
        """An integer that the kernel has kept, and that is known to lie below `extent`."""
        axis = Axis(self._fresh(name), extent)
        self._scopes[-1].values[axis], self._depth[axis] = self.value(value), len(self._scopes) - 1
        return axis.index

    def aligned_shared(self, name: str, dtype: str, size: int, alignment: int) -> Buffer:
        buffer = Buffer(self._fresh(name), dtype, as_index(size))
        declared = declare(buffer.name, ins.storage_type(dtype), [number(size, "int32")], SHARED, alignment)
        self.storage[buffer] = Storage(declared)
        self._scratch.add(buffer)
        self.add(tirx.AllocBuffer(declared))
        return buffer

    def copy_later(
        self, place: tuple[Buffer, Index], read: Scalar, count: int, inside: Scalar, busy: Scalar
    ) -> None:
        """`count` elements to shared memory, or zeros unless `inside`. They arrive by `await_copies`."""
        size = count * scalar.bytes_of(place[0].dtype)
        target = tirx.address_of(self._element(*place))
        if isinstance(read, Load):
            source = tirx.address_of(self._element(read.buffer, read.offset))
            call = tirx.call_extern(
                "void", f"apollo::copy_later<{size}>", target, source, self.value(inside & read.guard)
            )
        else:  # it lies wholly outside
            call = tirx.call_extern("void", f"apollo::clear<{size}>", target)
        self.add(self._guarded(busy, tirx.Evaluate(call)))

    def is_global(self, buffer: Buffer) -> bool:
        return bool(self.storage[buffer].buffer.scope() == "global")

    def declare(self, buffer: Buffer, shape: Sequence[Expr], scope: str = "global") -> Any:
        return declare(buffer.name, ins.storage_type(buffer.dtype), shape, scope, WIDEST_ACCESS)

    def assign(self, stores: Sequence[Store]) -> None:
        stores = [store for store in stores if store.guard is not FALSE]
        elements = {
            read: Element(Chunk(run[0].buffer, run[0].offset, run[0].guard, len(run)), position)
            for run in aligned_runs(read for read in find(stores, Load) if self._in_memory(read.buffer))
            for position, read in enumerate(run)
        }
        stores = substitute(stores, elements)
        self._evaluate([part for store in stores for part in (store.value, store.guard)])
        runs = aligned_runs(s for s in stores if type(s) is Store and self._in_memory(s.buffer))
        wide = {store for run in runs for store in run}
        statements = [self._store_run(run) for run in runs]
        statements += [self._store(store) for store in stores if store not in wide]
        self._scopes[-1].statements += statements
        self._volatile.clear()

    def _in_memory(self, buffer: Buffer) -> bool:
        declared = self.storage[buffer].buffer
        return declared.scope() != "local" and len(declared.shape) < 3

    def _counter_type(self, extent: Index, thread: str | None) -> str:
        return "int64" if thread == BLOCK else _index_type(extent)

    def _indices(self, buffer: Buffer, offset: Index, count: int = 1) -> list[Expr]:
        """StitchMemory must see the tile's and the thread's own variables, not copies of them."""
        storage, at = self.storage[buffer], self._get(offset)
        prefix = []
        if (row := storage.row) is not None:
            prefix.append(self._get(next((atom for atom in row.children if atom.index is row), row)))
        if len(storage.buffer.shape) == 3:
            prefix.append(self._thread)
        return [*prefix, at if count == 1 else tirx.Ramp(at, number(1, dtype_of(at)), count)]

    def _element(self, buffer: Buffer, offset: Index, count: int = 1) -> Expr:
        return tirx.BufferLoad(self.storage[buffer].buffer, self._indices(buffer, offset, count))

    def _guarded(self, guard: Scalar, statement: tirx.Stmt, otherwise: tirx.Stmt | None = None) -> tirx.Stmt:
        return statement if guard is TRUE else tirx.IfThenElse(self._get(guard), statement, otherwise)

    def _store(self, store: Store) -> tirx.Stmt:
        value = self._stored(store)
        if isinstance(store, AtomicAdd):
            address = tirx.address_of(self._element(store.buffer, store.offset))
            statement = tirx.Evaluate(tirx.call_extern("void", ATOMIC_ADD, address, value))
        else:
            indices = self._indices(store.buffer, store.offset)
            statement = tirx.BufferStore(self.storage[store.buffer].buffer, value, indices)
        return self._guarded(store.guard, statement)

    def _stored(self, store: Store) -> Expr:
        value, dtype = self._get(store.value), store.buffer.dtype
        bits = self._bits.get((value, dtype))
        return ins.to_storage(value, dtype) if bits is None else bits

    def _widened(self, bits: Expr, dtype: str, scope: Scope) -> Expr:
        value = self._name(ins.from_storage(bits, dtype), scope)
        if dtype in scalar.HALF_TYPES:
            self._bits[value, dtype] = bits
        return value

    def _registers(self, buffer: Buffer, count: int, scope: Scope) -> Any:
        length = [number(count, "int32")]
        registers = declare(CHUNK, ins.storage_type(buffer.dtype), length, "local", WIDEST_ACCESS)
        scope.statements.append(tirx.AllocBuffer(registers))
        return registers

    def _store_run(self, run: Sequence[Store]) -> tirx.Stmt:
        buffer, count = run[0].buffer, len(run)
        registers = self._registers(buffer, count, self._scopes[-1])
        for position, store in enumerate(run):
            value = self._stored(store)
            self.add(tirx.BufferStore(registers, value, [position]))
        whole = tirx.BufferLoad(registers, [tirx.Ramp(0, 1, count)])
        indices = self._indices(buffer, run[0].offset, count)
        return self._guarded(run[0].guard, tirx.BufferStore(self.storage[buffer].buffer, whole, indices))

    def _load_chunk(self, chunk: Chunk, scope: Scope) -> Any:
        registers, whole = self._registers(chunk.buffer, chunk.count, scope), [tirx.Ramp(0, 1, chunk.count)]
        copy = tirx.BufferStore(registers, self._element(chunk.buffer, chunk.offset, chunk.count), whole)
        clear = tirx.BufferStore(registers, number(0, dtype_of(registers), chunk.count), whole)
        scope.statements.append(self._guarded(chunk.guard, copy, clear))
        return registers

    def _name(self, expr: Expr, scope: Scope, name: str = "v") -> Expr:
        if isinstance(expr, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return expr
        variable = tirx.Var(name, expr.ty)
        scope.statements.append(tirx.Bind(variable, expr))
        return variable

    def _emit(self, term: Term, scope: Scope) -> Expr:
        match term:
            case Constant():
                return ins.number(term.value, term.dtype)
            case Apply():
                operands = [self._get(operand) for operand in term.operands]
                return ins.instruction(term.op, term.dtype, operands, lambda expr: self._name(expr, scope))
            case Load():
                value = self._element(term.buffer, term.offset)
                if term.guard is not TRUE:
                    value = tirx.if_then_else(self._get(term.guard), value, number(0, dtype_of(value)))
                return self._widened(self._name(value, scope), term.buffer.dtype, scope)
            case Chunk():
                return self._load_chunk(term, scope)
            case Element():
                value = tirx.BufferLoad(self._get(term.chunk), [term.position])
                return self._widened(value, term.chunk.buffer.dtype, scope)
            case Exchange():
                return tirx.call_extern(term.dtype, "apollo::exchange", self._get(term.value), term.mask)
            case Index():
                return self._index(term)
            case Quotient():
                return floor_divide(term, *self._alike(term.numerator, term.denominator))
            case Least():
                return ins.instruction("min", "int64", self._alike(term.first, term.second), lambda x: x)
            case scalar.IndexValue():
                return convert(self._get(term.index), term.dtype)
            case scalar.NotNegative():
                index = self._get(term.index)
                return tirx.GE(index, number(0, dtype_of(index)))
            case scalar.Lookup():
                position, limit, guard = map(self._get, term.children)
                inside = self._name(tirx.LT(convert(position, "uint64"), convert(limit, "uint64")), scope)
                scope.statements.append(index_error(tirx.Or(inside, tirx.Not(guard))))
                return tirx.Select(inside, position, number(0, "int64"))
            case scalar.Checked():
                value, holds, guard = map(self._get, term.children)
                scope.statements.append(error_unless(tirx.Or(holds, tirx.Not(guard)), term.complaint))
                return value
        raise TypeError(f"{term} has no value here")

    def _alike(self, *indices: Index) -> list[Expr]:
        dtype = max(map(_index_type, indices))
        return [convert(self._get(index), dtype) for index in indices]

    def _index(self, index: Index) -> Expr:
        dtype = _index_type(index)
        terms = []
        for atoms, coefficient in reversed(index.terms):
            factors = [convert(self._get(atom), dtype) for atom in atoms]
            factors += [number(coefficient, dtype)] * (coefficient != 1 or not atoms)
            terms.append(functools.reduce(tirx.Mul, factors))
        return functools.reduce(tirx.Add, terms) if terms else number(0, dtype)


def _index_type(index: Index) -> str:
    """GPUs do 64-bit arithmetic in several steps, so use it only where a partial sum may need it."""
    largest = sum(
        abs(coefficient) * math.prod(max(*map(abs, atom.interval), 1) for atom in atoms)
        for atoms, coefficient in index.terms
    )
    return "int32" if largest < 1 << 30 else "int64"
