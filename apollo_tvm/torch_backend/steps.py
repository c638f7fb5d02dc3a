"""A compiled graph: launches and calls of PyTorch, over a list of slots.

PyTorch owns all the memory, so its allocator, streams and statistics work as for any other operator.
Nothing in here refers to the graph, so a program can be pickled.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

from apollo_tvm.errors import InputError
from apollo_tvm.runtime.plan import Kernel, Plan
from apollo_tvm.runtime.requirements import Formula, value_of
from apollo_tvm.torch_backend.devices import Device
from apollo_tvm.torch_backend.timing import watcher

Action = Callable[[list[Any]], None]
Values = tuple[int, ...]
"""One for each symbol."""
SIZES_REMEMBERED = 64


@dataclass(frozen=True)
class Symbolic:
    expression: Any
    kind: type


@dataclass(frozen=True)
class Sources:
    """For each symbol, the argument that it is, or the argument and the axis whose length it is."""

    symbols: tuple[Any, ...]
    places: tuple[tuple[int, int | None], ...]

    def values(self, arguments: Sequence[Any]) -> Values:
        return tuple(arguments[n] if axis is None else arguments[n].shape[axis] for n, axis in self.places)

    def number(self, size: Any, values: Values) -> Any:
        if not isinstance(size, Symbolic):
            return size
        return size.kind(size.expression.subs(dict(zip(self.symbols, values, strict=True))))


@dataclass(frozen=True)
class Setting:
    """What the calls with one set of sizes have in common."""

    sources: Sources
    values: Values
    device: Device
    kernels: Mapping[str, Callable[..., Any]]

    def numbers(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self.sources.number(each, self.values) for each in sizes)

    def lengths(self, formulas: Sequence[Formula]) -> list[int]:
        known = dict(enumerate(self.values))
        return [value_of(each, known) or 0 for each in formulas]


class Work(Protocol):
    def at(self, setting: Setting) -> Action:
        """Does once for each set of sizes what need not be done in every call."""


@dataclass(frozen=True, eq=False)
class Step:
    reads: Sequence[int]
    writes: Sequence[int]
    work: Work
    kernel: Kernel | None = None


class UnfitSizes(Exception):
    """The kernels take something for granted that a call's sizes break. Nothing has run."""


@dataclass(frozen=True, eq=False)
class Program:
    """The first slots hold the arguments, and the last step fills `result`."""

    steps: Sequence[Step]
    slots: list[Any]
    result: int
    sources: Sources
    device: Device
    kernels: Mapping[str, Callable[..., Any]]
    slacks: Sequence[tuple[Formula, str]]
    """Numbers that must not be negative, each with the condition that says so."""

    @property
    def plan(self) -> Plan:
        return Plan(tuple(step.kernel for step in self.steps if step.kernel))

    def __call__(self, arguments: list[Any]) -> Any:
        actions, watch = self._actions(self.sources.values(arguments)), watcher()
        slots = arguments + self.slots[len(arguments) :]
        arguments.clear()
        try:
            with self.device.entered():
                for action, kernel, dead in actions:
                    if watch and kernel:
                        watch(kernel, self.device.wait, action, slots)
                    else:
                        action(slots)
                    for slot in dead:
                        slots[slot] = None
        except InputError as error:  # a kernel has refused a value, for which eager mode raises this
            raise RuntimeError(str(error)) from None
        return slots[self.result]

    def with_reason(self, old: str, new: str) -> Program:
        """For what runs in PyTorch."""

        def relabelled(step: Step) -> Step:
            is_meant = step.kernel and step.kernel.fallback == old
            return (
                replace(step, kernel=replace(step.kernel, fallback=new)) if step.kernel and is_meant else step
            )

        return replace(self, steps=list(map(relabelled, self.steps)))

    @cached_property
    def _actions(self) -> Callable[[Values], list[tuple[Action, Kernel | None, list[int]]]]:
        steps, result, slacks = self.steps, self.result, self.slacks
        last_use = {slot: step for step in steps for slot in (*step.reads, *step.writes) if slot != result}
        dead = [[slot for slot in {*s.reads, *s.writes} if last_use.get(slot) is s] for s in steps]
        common = Setting(self.sources, (), self.device, self.kernels)

        def actions(values: Values) -> list[tuple[Action, Kernel | None, list[int]]]:
            setting = replace(common, values=values)
            if broken := next((why for slack, why in slacks if setting.lengths([slack])[0] < 0), None):
                raise UnfitSizes(broken)
            return [(s.work.at(setting), s.kernel, d) for s, d in zip(steps, dead, strict=True)]

        return lru_cache(SIZES_REMEMBERED)(actions)
