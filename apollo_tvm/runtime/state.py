"""What a model keeps from one call to the next, for one conversation."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from apollo_tvm.errors import InputError
from apollo_tvm.runtime import native
from apollo_tvm.runtime.arrays import as_array, dtype_name, from_tvm, is_torch, items_of, to_tvm
from apollo_tvm.runtime.requirements import Requirements
from apollo_tvm.runtime.runner import Runner
from apollo_tvm.runtime.signature import Input, Kept
from apollo_tvm.runtime.virtual_machine import refuse_for_memory

MOST_POSITIONS = 1 << 31
_ALIGNMENT = 64


class State:
    """Made by `Model.new_state`. Call it with the model's inputs. Calls of one state take turns."""

    def __init__(self, model: Runner, capacity: int, initial: Mapping[str, Any]) -> None:
        if not 0 < operator.index(capacity) <= MOST_POSITIONS:
            raise InputError(f"a state's capacity must be from 1 to {MOST_POSITIONS:,}, not {capacity}")
        self.capacity = int(capacity)
        self._model, self._kept, self._lock = model, model._signature.state, threading.Lock()
        self._initial = self._copied(initial)
        self._tensors: list[native.Tensor] = []
        """Made by the first call that succeeds, whose inputs tell the batch."""
        self._checks = {each: _ShortCheck(each) for each in (*model._variants, model)}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The outputs that are not kept. A call that is refused leaves the state as it was."""
        model, count = self._model, len(self._model.output_names)
        arrays = model._checked(model._signature.ordered(inputs, named), with_sizes=False)
        chosen = next((each for each in model._variants if _fits(each._program.when, arrays)), model)
        with self._lock:
            kept = self._tensors or self._first(arrays)
            self._checks[chosen](arrays, kept, whole=not self._tensors)
            try:
                results = items_of(chosen._run_checked(arrays, kept))
            except RuntimeError as error:
                refuse_for_memory(error)
                raise
            self._tensors, self._initial = results[count:], {}
        outputs = tuple(from_tvm(each, any(map(is_torch, arrays))) for each in results[:count])
        return outputs[0] if count == 1 else outputs

    @property
    def length(self) -> int:
        """How many positions of the capacity are in use."""
        tensors, initial = self._tensors, self._initial
        return max(
            (self._used(each, tensors, initial) for each in self._kept if each.axis is not None), default=0
        )

    def tensors(self) -> dict[str, np.ndarray]:
        """Copies, by the names of the model's inputs. `new_state` takes them as `initial`."""
        with self._lock:
            if not self._tensors:
                return {name: array.copy() for name, array in self._initial.items()}
            return {
                each.name: self._in_use(each, from_tvm(tensor, False), self._tensors).copy()
                for each, tensor in zip(self._kept, self._tensors, strict=True)
                if each.name
            }

    def __copy__(self) -> State:
        """It goes its own way from here."""
        return State(self._model, self.capacity, self.tensors())

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._model, self.capacity, self.tensors())

    def _copied(self, initial: Mapping[str, Any]) -> dict[str, np.ndarray]:
        by_name, copies = {each.name: each for each in self._kept if each.name}, {}
        for name, value in initial.items():
            if (each := by_name.get(name)) is None:
                raise InputError(f"the state has no {name!r}; its first tensor is {next(iter(by_name))!r}")
            expected = Input(
                name, each.dtype, tuple(f"axis {a}" if n is None else n for a, n in enumerate(each.shape))
            )
            array = as_array(value, expected)
            expected.check_dtype(dtype_name(array))
            expected.check_shape(tuple(array.shape), {})
            if each.axis is not None and array.shape[each.axis] > self.capacity:
                raise InputError(f"{name!r} has more positions than the capacity, {self.capacity}")
            copies[name] = native.copy_to_numpy(to_tvm(array))
        lengths: dict[int | None, int] = {}
        for each in (each for each in self._kept if each.axis is not None):
            if lengths.setdefault(each.counter, used := self._used(each, [], copies)) != used:
                raise InputError(
                    f"{each.name!r} starts with {used} positions, and others with {lengths[each.counter]}"
                )
        return copies

    @staticmethod
    def _used(each: Kept, tensors: Sequence[Any], initial: Mapping[str, np.ndarray]) -> int:
        assert each.axis is not None and each.counter is not None
        if tensors:
            return int(tensors[each.counter].shape[0])
        return initial[each.name].shape[each.axis] if each.name in initial else 0

    def _in_use(self, each: Kept, array: np.ndarray, tensors: Sequence[Any]) -> np.ndarray:
        if each.axis is None:
            return array
        return array[(*[slice(None)] * each.axis, slice(self._used(each, tensors, self._initial)))]

    def _first(self, arrays: Sequence[Any]) -> list[native.Tensor]:
        counts = {e.counter: self._used(e, [], self._initial) for e in self._kept if e.axis is not None}
        tensors = []
        for number, each in enumerate(self._kept):
            given, shape = self._initial.get(each.name), [length or 0 for length in each.shape]
            for axis, source, its_axis in each.follows:
                shape[axis] = arrays[source].shape[its_axis]
            shape = [counts[number], 0] if number in counts else shape if given is None else list(given.shape)
            if each.axis is not None:
                shape[each.axis] = self.capacity
            array, tensor = _zeros(shape, each.dtype)
            if given is not None:
                self._in_use(each, array, [])[...] = given
            tensors.append(tensor)
        return tensors


class _ShortCheck:
    """A decoder's many tensors of one shape are checked as one. The virtual machine compares the others."""

    def __init__(self, model: Runner) -> None:
        needs, count = model._program.requirements, len(model.input_names)
        self._names = [*model.input_names, *(each.name for each in model._signature.state)]
        self._whole: Requirements = needs
        firsts = {repr(shape): n for n, shape in reversed(list(enumerate(needs.input_shapes[count:])))}
        self._picked = sorted(firsts.values())
        numbers = [*range(count), *(count + n for n in self._picked)]
        self._short = replace(needs, input_shapes=[needs.input_shapes[n] for n in numbers])
        self._short_names = [self._names[n] for n in numbers]

    def __call__(self, arrays: Sequence[Any], kept: Sequence[native.Tensor], whole: bool) -> None:
        needs, names = (self._whole, self._names) if whole else (self._short, self._short_names)
        checked = kept if whole else [kept[n] for n in self._picked]
        needs.check(names, [tuple(each.shape) for each in (*arrays, *checked)])


def _fits(when: Sequence[Sequence[Any]], arrays: Sequence[Any]) -> bool:
    return all(
        (arrays[n].item() if axis is None else arrays[n].shape[axis]) == value for n, axis, value in when
    )


def _zeros(shape: Sequence[int], dtype: str) -> tuple[np.ndarray, native.Tensor]:
    """Twice the same memory. The system provides a page only when it is first written."""
    kind = native.numpy_type(dtype)
    size = math.prod(shape) * kind.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _ALIGNMENT :]
    return memory[:size].view(kind).reshape(shape), native.view(native.ffi.from_dlpack(memory), shape, dtype)
