"""Write a loop nest as TIR. Schedules choose the loops; expressions are placed here."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx

from apollo_tvm.codegen.instructions import Expr, number
from apollo_tvm.mdh.form import Store
from relay_passes.expr.index import ONE, ZERO, Axis, Index, Size, as_index
from relay_passes.expr.parse import dtype_of, size_expression
from relay_passes.expr.scalar import FALSE, TRUE, Buffer, Passed, Scalar, load
from relay_passes.expr.term import Term, walk


@dataclass(frozen=True)
class Storage:
    """The TIR buffer behind one of ours."""

    buffer: Any
    row: Index | None = None


@dataclass
class Scope:
    barrier: bool
    """Whether nothing inside may be hoisted out."""
    statements: list[tirx.Stmt] = field(default_factory=list)
    values: dict[Term, Expr] = field(default_factory=dict)


def sequence(statements: Sequence[tirx.Stmt]) -> tirx.Stmt:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(list(statements)) if statements else tirx.Evaluate(0)


class Writer(ABC):
    """Each value is computed once, in the outermost loop that fixes everything it varies with."""

    def __init__(self, sizes: dict[Size, Expr]) -> None:
        self.storage: dict[Buffer, Storage] = {}
        self._scopes = [Scope(True, values=dict(sizes))]  # type: ignore[arg-type]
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
        variable = tirx.Var(axis.name, self._counter_type(extent, options.get("thread")))
        self._scopes.append(Scope(bool(options), values={axis: variable}))
        self._depth[axis] = len(self._scopes) - 1
        yield axis.index
        body = sequence(self._scopes.pop().statements)
        kind, thread = options.get("kind", tirx.ForKind.SERIAL), options.get("thread")
        binding = thread and tirx.IterVar(
            None, tirx.Var(thread, variable.ty), tirx.IterVar.ThreadIndex, thread
        )
        start, count = number(0, dtype_of(variable)), count.astype(dtype_of(variable))
        self.add(tirx.For(variable, start, count, kind, body, binding, options.get("annotations")))

    @contextmanager
    def when(self, condition: Scalar, rarely: bool = False) -> Iterator[None]:
        test = self.value(condition)
        self._scopes.append(Scope(True))
        yield
        body = sequence(self._scopes.pop().statements)
        if rarely:  # LLVM takes an `else` to be unlikely
            self.add(tirx.IfThenElse(tirx.Not(test), tirx.Evaluate(0), body))
        elif condition is not FALSE:
            self.add(body if condition is TRUE else tirx.IfThenElse(test, body, None))

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        """Write into an enclosing scope, as if the loops inside it were not open yet."""
        every = self._scopes
        self._scopes = every[: 1 + next(n for n, each in enumerate(every) if each is scope)]
        yield
        self._scopes = every

    def let(self, name: str, value: Index, extent: Index) -> Index:
        """`value` as an axis of its own, known to lie below `extent`."""
        if extent is ONE:
            return ZERO
        axis = Axis(self._fresh(name), extent)
        self._scopes[-1].values[axis] = self._name(self.value(value), self._scopes[-1], axis.name)
        self._depth[axis] = len(self._scopes) - 1
        return axis.index

    def scratch(self, name: str, dtype: str, size: Index | int, scope: str = "local") -> Buffer:
        """A buffer that lives until the innermost open loop ends."""
        size = as_index(size)
        size = size.extreme(True) or size
        size = ONE if size is ZERO else size  # LLVM allocates no empty array
        buffer = Buffer(self._fresh(name), dtype, size)
        length = self.value(size) if size.varies_with else self.extent(size)
        declared = self.declare(buffer, [length], scope)
        self.storage[buffer] = Storage(declared)
        self._scratch.add(buffer)
        self.add(tirx.AllocBuffer(declared))
        return buffer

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
        for scope in reversed(self._scopes):
            if term in scope.values:
                return scope.values[term]
        return None

    def _get(self, term: Term) -> Expr:
        known = self._known(term)
        return self.value(term) if known is None else known

    def _evaluate(self, roots: Sequence[Term], used_at_once: Term | None = None) -> None:
        """Write the roots' values, deepest nodes first, which interleaves chains for the CPU to overlap.

        Each name is two more statements to compile. So a value that depends on scratch gets none if it is
        `used_at_once`, or if it is only an operand and reading it again costs no more than a name would.
        """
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
                read = load(term.table, as_index(term.place)) if isinstance(term, Passed) else term
                value, is_volatile = self._emit(read, scope), not self._scratch.isdisjoint(term.varies_with)
                if not is_volatile or not (
                    term is used_at_once or (term not in roots and self._is_plain(term))
                ):
                    value = self._name(value, scope, "i" if isinstance(term, Index) else "v")
                (self._volatile if is_volatile else scope.values)[term] = value

    def _is_plain(self, term: Term) -> bool:
        """Whether it is one read of memory, and nothing else."""
        return False

    def _home(self, term: Term) -> Scope:
        if not self._scratch.isdisjoint(term.varies_with):
            return self._scopes[-1]
        floor = max(depth for depth, scope in enumerate(self._scopes) if scope.barrier)
        return self._scopes[max([floor, *(self._depth.get(axis, 0) for axis in term.varies_with)])]

    def _counter_type(self, extent: Index, thread: str | None) -> str:
        return "int64"

    @abstractmethod
    def declare(self, buffer: Buffer, shape: Sequence[Expr], scope: str = "global") -> Any:
        """A TIR buffer for `buffer`."""

    @abstractmethod
    def assign(self, stores: Sequence[Store]) -> None:
        """Evaluate all the values, then store them."""

    @abstractmethod
    def _name(self, expr: Expr, scope: Scope, name: str = "v") -> Expr:
        """`expr` as something that can be used twice."""

    @abstractmethod
    def _emit(self, term: Term, scope: Scope) -> Expr:
        """TIR for one node."""
