"""Time several ways to run some stages, in this process and on made-up tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import tvm

from apollo_tvm.cost.timer import Call, call_each, in_turns, turn
from apollo_tvm.lower.kernels import Argument, KernelCall, KernelTable
from apollo_tvm.plan.choices import Choice, Site
from apollo_tvm.runtime.native import ffi, memory_of, numpy_type
from apollo_tvm.runtime.threads import core_count, on_own_pool
from apollo_tvm.schedule.packing import Packing
from apollo_tvm.targets.target import Target
from relay_passes.expr.index import ZERO, Size
from relay_passes.expr.scalar import Buffer, Lookup, Weight, is_float
from relay_passes.expr.term import find, substitute
from relay_passes.refusal import Refusal

TURN_SECONDS, MOST_CALLS = 0.002, 20
COLD_ELEMENTS = 24 << 20  # of float32: more than a last-level cache holds
CACHED_WEIGHT_BYTES = 16 << 20  # a model with fewer keeps them in the last-level cache
_LARGE_WEIGHT = 1 << 12  # elements
_PAGE = 1024  # elements


@dataclass(frozen=True)
class Entrant:
    """A choice, built."""

    launches: tuple[tuple[Any, KernelCall], ...]
    reach: Mapping[Buffer, int]


def reach_of(choice: Choice) -> dict[Buffer, int]:
    """The elements that each buffer needs at typical sizes, which may break what a call would be checked for.

    And an update's result stands for a part of a larger tensor.
    """
    reach: dict[Buffer, int] = {}
    for each in (access for loop in choice for stage in loop.stages for access in stage.mdh.accesses):
        offsets = each.offset, *substitute([each.offset], dict.fromkeys(find([each.offset], Lookup), ZERO))
        ends = (last.hint + 1 for offset in offsets if (last := offset.extreme(True)) is not None)
        reach[each.buffer] = max(reach.get(each.buffer, 0), 0, *ends)
    return reach


def has_cold_weights(sites: Sequence[Site]) -> bool:
    weights = {b for site in sites for loop in site.default for b in loop.inputs if isinstance(b, Weight)}
    return sum(buffer.byte_count for buffer in weights) > CACHED_WEIGHT_BYTES


class Stopwatch:
    """`cold` says that a model's weights outgrow the caches, so that each call finds them in memory."""

    def __init__(self, target: Target, cold: bool) -> None:
        self._target, self.cold, self._next_weight = target, cold, 0

    def build(self, choices: Sequence[Choice]) -> list[Entrant | None]:
        """None for one that a lower layer refuses. Python schedules the next while LLVM compiles the last."""
        table, modules, planned = KernelTable(self._target, timed=True), {}, []
        with ThreadPoolExecutor(core_count()) as pool:
            for choice in choices:
                planned.append(calls := table.calls(choice))
                for call in () if isinstance(calls, Refusal) else calls:
                    if call.name not in modules:
                        modules[call.name] = pool.submit(
                            self._target.build_kernel, table.functions[call.name]
                        )
        return [
            None
            if isinstance(calls, Refusal)
            else Entrant(
                tuple((modules[call.name].result()[call.name], call) for call in calls), reach_of(choice)
            )
            for choice, calls in zip(choices, planned, strict=True)
        ]

    def times(self, entrants: Sequence[Entrant], rounds: int, threads: int) -> np.ndarray:
        """Seconds, by round and entrant. They take turns, so that a changing machine slows all alike."""
        tensors: dict[Buffer, Any] = {}

        def calls(entrant: Entrant) -> Iterator[Call]:
            for _ in range(MOST_CALLS):
                launches = [
                    (
                        function,
                        [self._argument(a, tensors, entrant.reach) for a in (*call.arguments, *call.outputs)],
                    )
                    for function, call in entrant.launches
                ]
                yield partial(call_each, launches)

        turns = [partial(lambda each: turn(calls(each), TURN_SECONDS), entrant) for entrant in entrants]
        return on_own_pool(lambda: in_turns(turns, rounds + 1), threads)[1:]  # the first touches every page

    def _argument(self, argument: Argument, tensors: dict[Buffer, Any], reach: Mapping[Buffer, int]) -> Any:
        if isinstance(argument, Size):
            return argument.hint
        buffer = argument.buffer if isinstance(argument, Packing) else argument
        size = max(buffer.size.hint, reach.get(buffer, 0))
        far = self.cold and isinstance(buffer, Weight) and buffer.dtype == "float32"
        if far and _LARGE_WEIGHT <= size <= COLD_ELEMENTS:
            start = self._next_weight if self._next_weight + size <= COLD_ELEMENTS else 0
            self._next_weight = -(-(start + size) // _PAGE) * _PAGE
            return ffi.from_dlpack(self._far_weights[start : start + size])
        if buffer not in tensors:
            tensors[buffer] = _made_up(buffer.dtype, size)
        return tensors[buffer]

    @cached_property
    def _far_weights(self) -> np.ndarray:
        return np.from_dlpack(_made_up("float32", COLD_ELEMENTS))


def _made_up(dtype: str, size: int) -> Any:
    """Small positive numbers, which no function is slow on. Integers are 0, which is a valid index."""
    tensor = tvm.runtime.empty([max(size, 1)], dtype)
    np.frombuffer(memory_of(tensor), numpy_type(dtype))[:] = is_float(dtype) / 16
    return tensor
