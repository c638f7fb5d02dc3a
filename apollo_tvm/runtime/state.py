"""What a model keeps from one call to the next, for one conversation. `c/state.c` does the keeping."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from apollo_tvm.errors import InputError
from apollo_tvm.runtime import native
from apollo_tvm.runtime.arrays import as_array, dtype_name, is_torch, to_tvm
from apollo_tvm.runtime.host import Tensor, require, runtime
from apollo_tvm.runtime.opened import Opened
from apollo_tvm.runtime.runner import Runner
from apollo_tvm.runtime.signature import Input


class State:
    """Made by `Model.new_state`. Call it with the model's inputs. Calls of one state take turns."""

    def __init__(self, model: Runner, capacity: int, initial: Mapping[str, Any]) -> None:
        self.capacity, self._model, self._opened = operator.index(capacity), model, model._open()
        self._kept = [each for each in model._signature.state if each.name]
        self._handle, room = ctypes.c_void_p(), ctypes.c_int64(max(min(self.capacity, 1 << 62), 0))
        require(
            runtime().apollo_new_state(
                ctypes.c_void_p(self._opened.address), room, ctypes.byref(self._handle)
            )
        )
        weakref.finalize(self, _free, self._handle, self._opened).atexit = False
        if initial:
            self._restore(initial)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The outputs that are not kept. A call that fails, or is interrupted, changes all or nothing."""
        run = self._model._run_on_gpu if self._model._cuda else self._model._run
        return run(self._opened, self._model._signature.ordered(inputs, named), self._handle.value or 0)

    @property
    def length(self) -> int:
        """How many positions of the capacity are in use."""
        return int(runtime().apollo_state_length(self._handle))

    def tensors(self) -> dict[str, np.ndarray]:
        """Copies, by the names of the model's inputs. `new_state` takes them as `initial`."""
        copies = (Tensor * len(self._kept))()
        try:
            require(runtime().apollo_read_state(self._handle, copies, len(copies)))
            return {each.name: _array(x) for each, x in zip(self._kept, copies, strict=True) if x.dtype}
        finally:
            for each in copies:
                runtime().apollo_release(ctypes.byref(each))

    def __copy__(self) -> State:
        """It goes its own way from here."""
        return State(self._model, self.capacity, self.tensors())

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self._model, self.capacity, self.tensors())

    def _restore(self, initial: Mapping[str, Any]) -> None:
        names, given, alive = [each.name for each in self._kept], (Tensor * len(self._kept))(), []
        for name, value in initial.items():
            if name not in names:
                raise InputError(f"the state has no {name!r}; its first tensor is {names[0]!r}")
            each = self._kept[names.index(name)]
            expected = Input(
                name, each.dtype, tuple(f"axis {a}" if n is None else n for a, n in enumerate(each.shape))
            )
            array = as_array(value, expected)
            expected.check_dtype(dtype_name(array))
            expected.check_shape(tuple(array.shape), {})
            alive.append(dense := native.copy_to_numpy(to_tvm(array.cpu() if is_torch(array) else array)))
            shape = (ctypes.c_int64 * dense.ndim)(*dense.shape)
            given[names.index(name)] = Tensor(dense.ctypes.data, each.dtype.encode(), dense.ndim, shape)
        require(runtime().apollo_restore_state(self._handle, given, len(given)))


def _free(handle: ctypes.c_void_p, _model: Opened) -> None:
    """Free a state, while its model is still open."""
    runtime().apollo_free_state(handle)


def _array(tensor: Tensor) -> np.ndarray:
    array = np.empty(tensor.shape[: tensor.rank], native.numpy_type(tensor.dtype.decode()))
    ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return array
