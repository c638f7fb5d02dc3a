"""A fused function as a list of launches with its memory plan, for whatever runs it without TVM's VM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from relay_passes.bindings import dps_packed_name, is_constant, packed_name
from relay_passes.effects import AFTER, REMEMBER, UPDATED

MOST_WASTE = 16  # a buffer that is more times as large as a tensor is kept for a larger one


@dataclass(frozen=True)
class KernelLaunch:
    kernel: str
    sizes: Sequence[Any]
    reads: Sequence[relax.Expr]
    writes: Sequence[relax.Var]


class LaunchList:
    """Each tensor has one name here: it is a parameter, a constant, or what one launch writes."""

    def __init__(self, function: relax.Function) -> None:
        self.launches: list[KernelLaunch] = []
        self.written_over: dict[relax.Expr, relax.Expr] = {}
        """For what an update writes, the tensor whose memory that is."""
        self.others: list[relax.Binding] = []
        """The bindings that need the virtual machine, such as branches and fallbacks."""
        self._origins: dict[relax.Expr, relax.Expr] = {}
        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            if isinstance(binding, relax.VarBinding) and (origin := self._read(binding)) is not None:
                self._origins[binding.var] = origin
            else:
                self.others.append(binding)
        returned = self._origin(function.body.body)
        self.is_tuple = isinstance(returned, relax.Tuple)
        self.results: Sequence[relax.Expr] = list(returned.fields) if self.is_tuple else [returned]

    def home(self, tensor: relax.Expr) -> relax.Expr:
        """The tensor in whose memory this one lies: itself, unless it is what an update writes."""
        while tensor in self.written_over:
            tensor = self.written_over[tensor]
        return tensor

    def buffers(self, size_of: Callable[[relax.Expr], int]) -> dict[relax.Expr, int]:
        """A buffer's number for each intermediate. It takes the free one whose size is nearest to its own."""
        last_use = {
            self.home(x): n for n, each in enumerate(self.launches) for x in (*each.reads, *each.writes)
        }
        returned, numbers = set(map(self.home, self.results)), dict[relax.Expr, int]()
        sizes: dict[int, int] = {}
        free: list[int] = []
        for n, each in enumerate(self.launches):
            for tensor in (x for x in each.writes if x not in returned and x not in self.written_over):
                size = max(size_of(tensor), 1)
                distances = {
                    b: max(sizes[b] / size, size / sizes[b]) for b in free if sizes[b] <= MOST_WASTE * size
                }
                number = numbers[tensor] = min(distances, key=distances.__getitem__, default=len(sizes))
                sizes[number] = max(size, sizes.get(number, 0))
                free = [b for b in free if b != number]
            used = dict.fromkeys(map(self.home, (*each.reads, *each.writes)))
            free[:0] = (numbers[x] for x in used if x in numbers and last_use[x] == n)
        return numbers

    def _read(self, binding: relax.VarBinding) -> relax.Expr | None:
        """What the binding's variable stands for, or None if that takes more than a launch."""
        value, ty = binding.value, binding.var.ty
        if kernel := dps_packed_name(value):
            operands, is_tuple = list(value.args[1].fields), isinstance(ty, relax.TupleType)
            sizes = [each for each in operands if tvm.ir.is_prim_expr(each)]
            writes = [relax.Var("result", each) for each in ty.fields] if is_tuple else [binding.var]
            self.launches.append(
                KernelLaunch(kernel, sizes, list(map(self._origin, operands[len(sizes) :])), writes)
            )
            return relax.Tuple(writes) if is_tuple else binding.var
        if packed_name(value) == REMEMBER:
            _, *numbers, base, where = value.args
            self.launches.append(
                KernelLaunch(REMEMBER, numbers, [self._origin(base), self._origin(where)], [])
            )
            return binding.var
        if packed_name(value) == AFTER:
            return self._origin(value.args[1])
        if packed_name(value) == UPDATED:
            base, part = map(self._origin, value.args[1:])
            self.written_over[part] = base
            return part
        if isinstance(value, relax.TupleGetItem):
            whole = self._origin(value.tuple_value)
            return whole.fields[value.index] if isinstance(whole, relax.Tuple) else None
        return (
            self._origin(value) if isinstance(value, relax.Var | relax.Tuple) or is_constant(value) else None
        )

    def _origin(self, value: relax.Expr) -> relax.Expr:
        if isinstance(value, relax.Tuple):
            return relax.Tuple(list(map(self._origin, value.fields)))
        return self._origins.get(value, value)
