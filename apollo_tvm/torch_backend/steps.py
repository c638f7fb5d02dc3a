"""A compiled graph: launches and calls of PyTorch, over a list of slots.

PyTorch owns all the memory, so its allocator, streams and statistics work as for any other operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from apollo_tvm.frontend.sizes.conditions import Requirement
from apollo_tvm.runtime.plan import Kernel, Plan
from apollo_tvm.torch_backend.devices import Device
from apollo_tvm.torch_backend.sizes import GraphSizes, Values
from apollo_tvm.torch_backend.timing import watcher

Action = Callable[[list[Any]], None]
SIZES_REMEMBERED = 64


@dataclass(frozen=True, eq=False)
class Step:
    reads: Sequence[int]
    writes: Sequence[int]
    at_sizes: Callable[[Values], Action]
    """Does once for each set of sizes what need not be done in every call."""
    kernel: Kernel | None = None


class UnfitSizes(Exception):
    """The kernels take something for granted that a call's sizes break. Nothing has run."""


class Program:
    """The first slots hold the arguments, and the last step fills `result`."""

    def __init__(
        self,
        steps: Sequence[Step],
        slots: Sequence[Any],
        result: int,
        sizes: GraphSizes,
        device: Device,
        conditions: Sequence[Requirement],
    ) -> None:
        self.plan = Plan(tuple(step.kernel for step in steps if step.kernel))
        self._slots, self._result, self._sizes, self._device = list(slots), result, sizes, device
        last_use = {slot: step for step in steps for slot in (*step.reads, *step.writes) if slot != result}
        dead = [[slot for slot in {*s.reads, *s.writes} if last_use.get(slot) is s] for s in steps]

        def actions(values: Values) -> list[tuple[Action, Kernel | None, list[int]]]:
            lengths = sizes.lengths(values)
            if broken := next((each for each in conditions if each.is_broken_at(lengths)), None):
                raise UnfitSizes(str(broken))
            return [(s.at_sizes(values), s.kernel, d) for s, d in zip(steps, dead, strict=True)]

        self._actions = lru_cache(SIZES_REMEMBERED)(actions)

    def __call__(self, arguments: list[Any]) -> Any:
        actions, watch = self._actions(self._sizes.values(arguments)), watcher()
        slots = arguments + self._slots[len(arguments) :]
        arguments.clear()
        with self._device.entered():
            for action, kernel, dead in actions:
                if watch and kernel:
                    watch(kernel, self._device.wait, action, slots)
                else:
                    action(slots)
                for slot in dead:
                    slots[slot] = None
        return slots[self._result]
