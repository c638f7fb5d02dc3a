"""Write a loop nest as TIR. Schedules choose the loops; expressions are placed and emitted here."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from apollo_tvm.codegen import instructions as ins
from apollo_tvm.codegen.buffers import ON_STACK, declare, size_expression
from apollo_tvm.codegen.instructions import Expr, number, spread
from apollo_tvm.codegen.lanes import AcrossLanes, Lane, Permute, Table, lane_of, width_of
from apollo_tvm.codegen.memory import Access
from apollo_tvm.mdh.form import Store
from relay_passes.expr import scalar
from relay_passes.expr.index import ONE, ZERO, Axis, Index, Least, Quotient, Size, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import FALSE, TRUE, Apply, Buffer, Constant, Load, Scalar
from relay_passes.expr.term import Term, substitute, walk

CACHE_LINE = 64
_FOR_READING_INTO_L2 = (0, 2, 1)  # llvm.prefetch's arguments


@dataclass(frozen=True)
class Storage:
    """The TIR buffer behind one of ours."""

    buffer: Any
    row: Index | None = None


@dataclass(frozen=True, eq=False)
class Prefetch(Store):
    """Travels through a schedule like a store, but only asks for the address to be cached."""


@dataclass
class _Scope:
    barrier: bool
    """Whether nothing inside may be hoisted out."""
    statements: list[tirx.Stmt] = field(default_factory=list)
    values: dict[Term, Expr] = field(default_factory=dict)


def sequence(statements: Sequence[tirx.Stmt]) -> tirx.Stmt:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(list(statements)) if statements else tirx.Evaluate(0)


class Writer:
    """Each value is computed once, in the outermost loop that fixes everything it varies with."""

    def __init__(self, sizes: dict[Size, Expr]) -> None:
        self.storage: dict[Buffer, Storage] = {}
        self._scopes = [_Scope(True, values=dict(sizes))]  # type: ignore[arg-type]
        self._depth: dict[Term, int] = {}
        self._scratch: set[Term] = set()
        self._volatile: dict[Term, Expr] = {}
        self._numbers = itertools.count()

    def finish(self) -> tirx.Stmt:
        return sequence(self._scopes[0].statements)

    def add(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].statements.append(statement)

    @contextmanager
    def loop(self, extent: Index | int, name: str = "i", **options: Any) -> Iterator[Index]:
        """A serial loop, or one with a `kind`, `thread` or `annotations`."""
        extent = as_index(extent)
        if extent is ONE and not options:
            yield ZERO
            return
        count = self.value(extent) if extent.varies_with else self.extent(extent)
        axis = Axis(self._fresh(name), extent)
        variable = tirx.Var(axis.name, "int64")
        self._scopes.append(_Scope(bool(options), values={axis: variable}))
        self._depth[axis] = len(self._scopes) - 1
        yield axis.index
        body = sequence(self._scopes.pop().statements)
        kind, thread = options.get("kind", tirx.ForKind.SERIAL), options.get("thread")
        binding = thread and tirx.IterVar(None, tirx.Var(thread, "int64"), tirx.IterVar.ThreadIndex, thread)
        self.add(
            tirx.For(variable, number(0, "int64"), count, kind, body, binding, options.get("annotations"))
        )

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        test = self.value(condition)
        self._scopes.append(_Scope(True))
        yield
        body = sequence(self._scopes.pop().statements)
        if condition is not FALSE:
            self.add(body if condition is TRUE else tirx.IfThenElse(test, body, None))

    def let(self, name: str, value: Index, extent: Index) -> Index:
        """`value` as an axis of its own, known to lie below `extent`."""
        if extent is ONE:
            return ZERO
        axis = Axis(self._fresh(name), extent)
        self._scopes[-1].values[axis] = self._name(self.value(value), self._scopes[-1], axis.name)
        self._depth[axis] = len(self._scopes) - 1
        return axis.index

    def scratch(self, name: str, dtype: str, size: Index | int) -> Buffer:
        """A private buffer that lives until the innermost open loop ends."""
        size = as_index(size)
        size = size.extreme(True) or size
        buffer = Buffer(self._fresh(name), dtype, size)
        declared = declare(
            buffer.name, dtype, [self.value(size) if size.varies_with else self.extent(size)], "local", 64
        )
        self.storage[buffer] = Storage(declared)
        self._scratch.add(buffer)
        self.add(tirx.AllocBuffer(declared))
        return buffer

    def assign(self, stores: Sequence[Store]) -> None:
        """Evaluate all the values, then store them."""
        self._prefetch([store for store in stores if isinstance(store, Prefetch)])
        stores = [store for store in stores if store.guard is not FALSE and not isinstance(store, Prefetch)]
        self._evaluate([part for store in stores for part in (store.value, store.guard)])
        scope = self._scopes[-1]
        for store in stores:
            access = self._access(store.buffer, store.offset, store.guard)
            value = ins.to_storage(self._get(store.value), store.buffer.dtype)
            scope.statements += access.store(value, lambda expr: self._name(expr, scope))
        self._volatile.clear()

    def _prefetch(self, requests: Sequence[Prefetch]) -> None:
        """One instruction for each cache line, into the second level. Any address is safe."""
        lines: dict[tuple[Buffer, Index], None] = {}
        for request in requests:
            offset = substitute([request.offset], {lane_of(request.offset) or Lane("", ONE): ZERO})[0]
            constant, line = (
                dict(offset.terms).get((), 0),
                CACHE_LINE // scalar.bytes_of(request.buffer.dtype),
            )
            lines[request.buffer, offset - constant % line] = None
        for buffer, offset in lines:
            address = tirx.address_of(self._access(buffer, offset, TRUE).load(lambda expr: expr))
            hints = (tirx.IntImm("int32", hint) for hint in _FOR_READING_INTO_L2)
            self.add(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *hints)))

    def extent(self, size: Index) -> Expr:
        """A size as one expression of the parameters, which passes can compare and move."""
        return size_expression(size, self._scopes[0].values.__getitem__)

    def value(self, term: Term) -> Expr:
        self._evaluate([term])
        return self._get(term)

    def _fresh(self, name: str) -> str:
        """The underscore keeps it apart from the names of an MDH's axes."""
        return f"{name}_{next(self._numbers)}"

    def _known(self, term: Term) -> Expr | None:
        if term in self._volatile:
            return self._volatile[term]
        return next((scope.values[term] for scope in reversed(self._scopes) if term in scope.values), None)

    def _get(self, term: Term) -> Expr:
        known = self._known(term)
        return self.value(term) if known is None else known

    def _evaluate(self, roots: Sequence[Term]) -> None:
        """Deepest nodes first, which interleaves independent chains for the CPU to overlap."""
        terms = walk(roots, lambda term: not isinstance(term, Index) and self._known(term) is None)
        height = dict.fromkeys(terms, 0)
        for term in reversed(terms):
            for child in term.children:
                if child in height:
                    height[child] = max(height[child], height[term] + 1)
        for term in sorted(terms, key=lambda term: -height[term]):
            on_demand = isinstance(term, Buffer) or (isinstance(term, Index) and term not in roots)
            if not on_demand and self._known(term) is None:
                scope = self._home(term)
                value = self._name(self._emit(term, scope), scope, "i" if isinstance(term, Index) else "v")
                (scope.values if self._scratch.isdisjoint(term.varies_with) else self._volatile)[term] = value

    def _home(self, term: Term) -> _Scope:
        if not self._scratch.isdisjoint(term.varies_with):
            return self._scopes[-1]
        floor = max(depth for depth, scope in enumerate(self._scopes) if scope.barrier)
        return self._scopes[max([floor, *(self._depth.get(axis, 0) for axis in term.varies_with)])]

    def _name(self, expr: Expr, scope: _Scope, name: str = "v") -> Expr:
        """Indices are bound. Other values live in one-element buffers, which LLVM turns into
        registers: TVM analyses every `Bind`, slowly on chains and fatally on vector conditions.
        """
        if isinstance(expr, tirx.Var | tirx.IntImm | tirx.FloatImm):
            return expr
        if name != "v" and dtype_of(expr) == "int64":
            variable = tirx.Var(name, expr.ty)
            scope.statements.append(tirx.Bind(variable, expr))
            return variable
        if ins.split_type(expr)[0] == "bool":  # TVM stores and loads a vector of bool differently
            return ins.convert(self._name(ins.convert(expr, "int32"), scope), "bool")
        register = tirx.decl_buffer((1,), dtype_of(expr), name, scope="local", layout=None)
        scope.statements += [tirx.AllocBuffer(register, ON_STACK), tirx.BufferStore(register, expr, [0])]
        return tirx.BufferLoad(register, [0])

    def _emit(self, term: Term, scope: _Scope) -> Expr:
        def name(expr: Expr) -> Expr:
            return self._name(expr, scope)

        width = width_of(term)

        def operands() -> list[Expr]:
            return [spread(self._get(child), width) for child in term.children]

        match term:
            case Constant():
                return number(term.value, term.dtype)
            case Apply():
                return self._apply(term, operands(), name)
            case Load():
                value = self._access(term.buffer, term.offset, term.guard).load(name)
                return ins.from_storage(value, term.buffer.dtype)
            case Index():
                return self._index(term)
            case Lane():
                return tirx.Ramp(number(0, "int64"), number(1, "int64"), width)
            case Quotient():
                return _floor_divide(term, *operands())
            case Least():
                return tirx.Min(*operands())
            case scalar.IndexValue():
                return ins.convert(self._get(term.index), term.dtype)
            case scalar.NotNegative():
                return self._not_negative(term.index)
            case scalar.Lookup():
                return self._lookup(scope, *operands())
            case AcrossLanes():
                return ins.across_lanes(term.op, self._get(term.vector), name)
            case Table():
                return ins.table_entry(term.entries, self._get(term.number))
            case Permute():
                return tirx.Shuffle(operands(), list(term.picks))
        raise TypeError(f"{term} has no value here")

    @staticmethod
    def _apply(term: Apply, operands: list[Expr], name: ins.Name) -> Expr:
        op = term.op
        bounds = [n for n, x in enumerate(term.operands) if isinstance(x, Constant) and x.value == x.value]
        if op in ("min", "max") and bounds and scalar.is_float(term.dtype):
            op = "clamp_low" if op == "max" else "clamp_high"
            operands = [operands[bounds[0]], operands[1 - bounds[0]]]
        return ins.instruction(op, term.dtype, operands, name)

    def _index(self, index: Index) -> Expr:
        width, result = width_of(index), None
        for atoms, coefficient in reversed(index.terms):
            factors = [spread(self._get(atom), width) for atom in atoms]
            factors += [number(coefficient, "int64", width)] * (coefficient != 1 or not atoms)
            term = factors[0]
            for factor in factors[1:]:
                term = tirx.Mul(term, factor)
            result = term if result is None else tirx.Add(result, term)
        return number(0, "int64") if result is None else result

    def _not_negative(self, index: Index) -> Expr:
        lane = lane_of(index)
        stride = index.stride(lane) if lane else None
        if lane is None or stride is None or stride.value is None or abs(stride.value) >= 1 << 20:
            return tirx.GE(self._get(index), number(0, "int64", width_of(index)))
        # Narrow lanes keep a tail's mask to one instruction; saturating keeps it right.
        first = self._get(index - stride * lane.index)
        first = tirx.Max(tirx.Min(first, number(1 << 30, "int64")), number(-1 << 30, "int64"))
        ramp = tirx.Ramp(ins.convert(first, "int32"), number(stride.value, "int32"), lane.extent.hint)
        return tirx.GE(ramp, number(0, "int32", lane.extent.hint))

    def _lookup(self, scope: _Scope, position: Expr, limit: Expr, guard: Expr) -> Expr:
        inside = self._name(tirx.LT(ins.convert(position, "uint64"), ins.convert(limit, "uint64")), scope)
        fine = self._name(tirx.Or(inside, tirx.Not(guard)), scope)
        fine = ins.across_lanes("and", fine, lambda expr: self._name(expr, scope))
        message = tvm.ir.StringImm("a gather index lies outside its axis")
        # The condition comes first, whatever the Python signature says.
        scope.statements.append(tirx.AssertStmt(fine, tvm.ir.StringImm("IndexError"), [message]))
        return tirx.Select(inside, position, number(0, "int64", ins.split_type(position)[1]))

    def _access(self, buffer: Buffer, offset: Index, guard: Scalar) -> Access:
        lane = lane_of(offset) or lane_of(guard)
        width = lane.extent.hint if lane else 1
        stride = (offset.stride(lane) or offset).value if lane else 0
        if lane and stride is not None:
            offset = substitute([offset], {lane: ZERO})[0]
        storage = self.storage[buffer]
        prefix = () if storage.row is None else (self._get(storage.row),)
        mask = None if guard is TRUE else spread(self._get(guard), width)
        return Access(storage.buffer, prefix, self._get(offset), stride, width, mask)


def _floor_divide(term: Quotient, numerator: Expr, denominator: Expr) -> Expr:
    width = width_of(term)
    one = number(1, "int64", width)
    if term.denominator.value is None:  # a size may be 0, and then nothing uses the result
        denominator = tirx.Max(denominator, one)
    if term.numerator.never_negative:
        unsigned = tirx.Div(ins.convert(numerator, "uint64"), ins.convert(denominator, "uint64"))
        return ins.convert(unsigned, "int64")
    negative = tirx.LT(numerator, number(0, "int64", width))
    return tirx.Div(
        tirx.Select(negative, tirx.Add(tirx.Sub(numerator, denominator), one), numerator), denominator
    )
