"""Expressions as vector TIR, for CPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen import instructions as ins
from apollo_tvm.codegen.buffers import ON_STACK, declare
from apollo_tvm.codegen.instructions import Expr, number, spread
from apollo_tvm.codegen.writer import Scope, Storage, Writer
from apollo_tvm.mdh.form import Store
from apollo_tvm.targets.cpu.codegen.dotted import dotted, halves_added
from apollo_tvm.targets.cpu.codegen.lanes import (
    AcrossLanes,
    Dotted,
    HalvesAdded,
    Lane,
    Patched,
    Permute,
    Table,
    Woven,
    lane_of,
    width_of,
)
from apollo_tvm.targets.cpu.codegen.memory import Access
from apollo_tvm.targets.cpu.codegen.patches import patched
from relay_passes.expr import scalar
from relay_passes.expr.index import ONE, ZERO, Index, Least, Quotient, Size, as_index
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.ranges import may_overflow
from relay_passes.expr.scalar import FALSE, TRUE, Apply, Buffer, Constant, Load, Scalar
from relay_passes.expr.term import Term, substitute

CACHE_LINE = 64
LASTING = "apollo.lasting"
_FOR_READING_INTO_L2 = (0, 2, 1)  # llvm.prefetch's arguments
_FIRST = tvm_ffi.convert([number(0, "int32")])


@dataclass(frozen=True, eq=False)
class Prefetch(Store):
    """Travels through a schedule like a store, but only asks for the address to be cached."""


class VectorWriter(Writer):
    def __init__(self, sizes: dict[Size, Expr], has_masks: bool = False) -> None:
        """Without mask registers, a masked store takes as long as ten plain ones on some CPUs."""
        super().__init__(sizes)
        self._has_masks = has_masks

    def declare(self, buffer: Buffer, shape: Sequence[Expr], scope: str = "global") -> Any:
        return declare(buffer.name, buffer.dtype, shape, scope, 0 if scope == "global" else CACHE_LINE)

    def lasting(self, name: str, dtype: str, size: Index, initial: int = 0) -> Buffer:
        """Scratch that a core keeps from one tile to the next. At first, its first element is `initial`."""
        buffer = Buffer(self._fresh(name), dtype, size)
        declared = self.declare(buffer, [self.extent(size if size.value else size + 1)], "local")
        self.storage[buffer] = Storage(declared)
        self._scratch.add(buffer)
        self.add(tirx.AllocBuffer(declared, {LASTING: number(initial, ins.storage_type(dtype))}))
        return buffer

    def assign(self, stores: Sequence[Store]) -> None:
        self._prefetch([store for store in stores if isinstance(store, Prefetch)])
        stores = [store for store in stores if store.guard is not FALSE and not isinstance(store, Prefetch)]
        alone = stores[0].value if len(stores) == 1 and stores[0].guard is TRUE else None
        self._evaluate([part for store in stores for part in (store.value, store.guard)], alone)
        scope = self._scopes[-1]
        for store in stores:
            access = self._access(store.buffer, store.offset, store.guard)
            value, dtype = self._get(store.value), store.buffer.dtype
            is_exact = dtype == "bfloat16" and scalar.is_exact_in(store.value, dtype)
            value = ins.upper_half(value) if is_exact else ins.to_storage(value, dtype)
            scope.statements += access.store(value, lambda expr: self._name(expr, scope))
        self._volatile.clear()

    def _is_plain(self, term: Term) -> bool:
        if (
            not isinstance(term, Load)
            or term.guard is not TRUE
            or term.buffer.dtype != ins.storage_type(term.dtype)
        ):
            return False
        return (lane := lane_of(term.offset)) is None or term.offset.stride(lane) is ONE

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

    def _name(self, expr: Expr, scope: Scope, name: str = "v") -> Expr:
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
        return tirx.BufferLoad(self._register(expr, scope, name), _FIRST)

    @staticmethod
    def _register(expr: Expr, scope: Scope, name: str = "v") -> Any:
        register = tirx.Var(name, _register_type(dtype_of(expr)))
        scope.statements += [tirx.AllocBuffer(register, ON_STACK), tirx.BufferStore(register, expr, _FIRST)]
        return register

    def _emit(self, term: Term, scope: Scope) -> Expr:
        def name(expr: Expr) -> Expr:
            return self._name(expr, scope)

        width = width_of(term)

        def operands() -> list[Expr]:
            return [spread(self._get(child), width) for child in term.children]

        match term:
            case Constant():
                return number(term.value, term.dtype)
            case Apply(op="cast", dtype="float32", operands=(Scalar(dtype="int64"),)) if (
                width > 1 and not self._has_masks
            ):
                return name(ins.singles_from_int64(name(operands()[0]), name))
            case Apply():
                return self._apply(term, operands(), name)
            case Load() if lane_of(term.offset) and (guards := _by_lane(term.guard))[0] is not TRUE:
                # What all lanes share of the guard is a branch. A masked load from a page that is not
                # there, as above an image, takes hundreds of cycles, and AVX2 cannot mask narrow elements.
                value = self._access(term.buffer, term.offset, guards[1]).load(lambda expr: expr)
                zeros = number(0, ins.storage_type(term.buffer.dtype), width)
                return ins.from_storage(
                    name(tirx.if_then_else(self._get(guards[0]), value, zeros)), term.buffer.dtype
                )
            case Load():
                value = self._access(term.buffer, term.offset, term.guard).load(name)
                return ins.from_storage(value, term.buffer.dtype)
            case Index():
                return self._index(term)
            case Lane():
                return tirx.Ramp(number(0, "int64"), number(1, "int64"), width)
            case Quotient() if width == 1 and term.varies_with and term.denominator.value is None:
                return ins.divide_by_reciprocal(term, *operands())
            case Quotient():
                return ins.floor_divide(term, *operands())
            case Least():
                return tirx.Min(*operands())
            case scalar.IndexValue():
                return ins.convert(self._get(term.index), term.dtype)
            case scalar.NotNegative():
                return self._not_negative(term.index)
            case scalar.Lookup():
                return self._lookup(scope, *operands())
            case scalar.Checked():
                value, holds, guard = operands()
                fine = ins.across_lanes("and", name(tirx.Or(holds, tirx.Not(guard))), name)
                scope.statements.append(ins.error_unless(fine, term.complaint))
                return value
            case scalar.Resummed():
                with self._inside(scope):
                    return self._resummed(term)
            case AcrossLanes():
                return ins.across_lanes(term.op, self._get(term.vector), name)
            case Dotted():
                return dotted(term.dot, *map(self._get, term.children), name)  # type: ignore[call-arg]
            case HalvesAdded():
                return halves_added(term.dot, self._get(term.halves), width)
            case Table():
                return ins.table_entry(term.entries, self._get(term.number))
            case Permute():
                return tirx.Shuffle(operands(), list(term.picks))
            case Woven():
                parts = [spread(self._get(part), term.width) for part in term.parts]
                return tirx.Shuffle(
                    parts, [n % len(parts) * term.width + n // len(parts) for n in range(width)]
                )
            case Patched():
                rare, usual, *given = operands()
                return patched(rare, usual, term.op, given, scope.statements)
        raise TypeError(f"{term} has no value here")

    @staticmethod
    def _apply(term: Apply, operands: list[Expr], name: ins.Name) -> Expr:
        op = term.op
        bounds = [n for n, x in enumerate(term.operands) if _is_number(x)]
        if op in ("min", "max") and bounds and scalar.is_float(term.dtype):
            op = "clamp_low" if op == "max" else "clamp_high"
            operands = [operands[bounds[0]], operands[1 - bounds[0]]]
        if op == "fence":
            return ins.rounded(operands[0])
        if op == "fma":
            return ins.llvm_intrinsic("llvm.fmuladd", dtype_of(operands[0]), *operands)
        wraps = term.dtype != "int32" or may_overflow(term)  # LLVM does not always narrow what wraps
        result = ins.instruction(op, term.dtype, operands, name, wraps)
        negates = any(isinstance(x, Constant) and x.value == -1 for x in term.operands)
        return ins.rounded(result) if op == "mul" and scalar.is_float(term.dtype) and not negates else result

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

    def _lookup(self, scope: Scope, position: Expr, limit: Expr, guard: Expr) -> Expr:
        inside = self._name(tirx.LT(ins.convert(position, "uint64"), ins.convert(limit, "uint64")), scope)
        fine = self._name(tirx.Or(inside, tirx.Not(guard)), scope)
        fine = ins.across_lanes("and", fine, lambda expr: self._name(expr, scope))
        scope.statements.append(ins.index_error(fine))
        return tirx.Select(inside, position, number(0, "int64", ins.split_type(position)[1]))

    def _resummed(self, term: scalar.Resummed) -> Expr:
        width, usual = width_of(term), term.value
        result = self._register(spread(self._get(usual), width), self._scopes[-1])
        rare = ~(scalar.apply("fabs", usual) < math.inf) & term.guard
        with self.when(AcrossLanes("or", rare) if width_of(rare) > 1 else rare, rarely=True):
            total = self._register(number(0, term.dtype, width), self._scopes[-1])
            with ExitStack() as loops:
                point = [loops.enter_context(self.loop(axis.extent)) for axis in term.axes]
                summand = spread(self.value(term.summand_at(point)), width)
                self.add(tirx.BufferStore(total, tirx.Add(total[0], summand), [0]))
            mended = tirx.Select(spread(self._get(rare), width), total[0], result[0])
            self.add(tirx.BufferStore(result, mended, [0]))
        return result[0]

    def _access(self, buffer: Buffer, offset: Index, guard: Scalar) -> Access:
        lane = lane_of(offset) or lane_of(guard)
        width = lane.extent.hint if lane else 1
        stride = (offset.stride(lane) or offset).value if lane else 0
        if lane and stride is not None:
            offset -= lane.index * stride
        storage = self.storage[buffer]
        prefix = () if storage.row is None else (self._get(storage.row),)
        mask = None if guard is TRUE else spread(self._get(guard), width)
        live = _fixed_lanes(guard, lane) if lane and mask is not None and not self._has_masks else None
        whole_groups = stride is not None and stride > 1 and buffer.size % stride is ZERO
        place = (offset % stride).value if whole_groups and stride else None
        return Access(storage.buffer, prefix, self._address(offset), stride, width, mask, live, place)

    def _address(self, offset: Index) -> Expr:
        """An offset as a constant step from a named one, which the accesses of an unrolled loop share."""
        step = dict(offset.terms).get((), 0)
        if not step or offset.value is not None:
            return self._get(offset)
        return tirx.Add(self._get(offset - step), number(step, "int64", width_of(offset)))


@cache
def _register_type(dtype: str) -> Any:
    return tirx.decl_buffer((1,), dtype, scope="local", layout=None).ty


def _by_lane(guard: Scalar) -> tuple[Scalar, Scalar]:
    """The conditions that all lanes share, and the others."""
    if isinstance(guard, Apply) and guard.op == "and":
        (a, b), (c, d) = map(_by_lane, guard.operands)
        return a & c, b & d
    return (TRUE, guard) if lane_of(guard) else (guard, TRUE)


def _fixed_lanes(guard: Scalar, lane: Lane) -> range | None:
    """The lanes in which `guard` holds, if they are known now and are neighbours."""
    if guard.varies_with != {lane}:
        return None
    holds = [substitute([guard], {lane: as_index(n)})[0] for n in range(lane.extent.hint)]
    live = [n for n, each in enumerate(holds) if each is TRUE]
    known = live and len(live) + holds.count(FALSE) == len(holds) and live[-1] - live[0] < len(live)
    return range(live[0], live[-1] + 1) if known else None


def _is_number(term: Term) -> bool:
    """Whether it is fixed before the launch, and is not NaN."""
    return isinstance(term, scalar.Passed) or (isinstance(term, Constant) and term.value == term.value)
