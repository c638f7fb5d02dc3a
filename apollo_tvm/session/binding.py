"""ONNX Runtime's `IOBinding`, for memory on the CPU."""

from __future__ import annotations

import ctypes
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from apollo_tvm.session import peer


class IOBinding:
    """Inputs are read, and outputs written, when the session runs."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        """For each, the array or `OrtValue` to fill, or None."""
        self._results: list[np.ndarray] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is not None and (element_type is None or shape is None):
            raise ValueError("an output in given memory needs its `element_type` and its `shape`")
        self._outputs[name] = None if buffer_ptr is None else _array_at(buffer_ptr, element_type, shape or ())

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _require_cpu(ortvalue.device_name())
        self._outputs[name] = ortvalue

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [each.copy() for each in self._results]

    def get_outputs(self) -> list[Any]:
        """Each shares the memory that it was bound to, if any."""
        places = (
            new if old is None else old
            for old, new in zip(self._outputs.values(), self._results, strict=False)
        )
        wrap = peer.originals().OrtValue.ortvalue_from_numpy
        return [wrap(each) if isinstance(each, np.ndarray) else each for each in places]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run_options: Any) -> None:
        if not self._outputs:
            raise RuntimeError("no output is bound")
        results = self._session.run(list(self._outputs), self._inputs, run_options)
        for (name, given), result in zip(self._outputs.items(), results, strict=True):
            array = given if given is None or isinstance(given, np.ndarray) else given.numpy()
            if array is not None and (array.dtype, array.shape) != (result.dtype, result.shape):
                wanted = f"{result.dtype} {result.shape}"
                raise RuntimeError(
                    f"the output {name!r} is {wanted}, but is bound to {array.dtype} {array.shape}"
                )
            if array is given and array is not None:
                array[...] = result
            elif array is not None:
                given.update_inplace(result)
        self._results = results


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise RuntimeError(f"this session runs on the CPU, and cannot use memory on {device_type!r}")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> np.ndarray:
    """The type is NumPy's, or ONNX's number for it."""
    if isinstance(element_type, int):
        element_type = importlib.import_module("onnx").helper.tensor_dtype_to_np_dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * np.dtype(element_type).itemsize)).from_address(address)
    return np.frombuffer(memory, element_type).reshape(shape)
