"""Call a compiled model on a GPU: which device, which stream, and what has to be copied."""

from __future__ import annotations

import importlib.util
import math
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from apollo_tvm.errors import InputError, ModelError, NoGpuError
from apollo_tvm.runtime import cuda_driver, native
from apollo_tvm.runtime.arrays import from_tvm, is_torch, to_tvm
from apollo_tvm.runtime.native import CPU, ffi
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.virtual_machine import RELEASE, Instrument

KERNEL_ALIGNMENT, FALLBACK_ALIGNMENT = 16, 64
DEFAULT_STREAM = 0
_EXISTS, _COMPUTE_VERSION = 0, 4  # TVM's numbers for these attributes of a device

_finish = native.function("runtime.Device_StreamSync")
_wait = native.function("runtime.Device_StreamSyncFromTo")
# These belong to the process, as TVM's memory pool does.
_launching = threading.RLock()
_streams_used: dict[int, set[int]] = {}


def current_index() -> int | None:
    """Of the GPU that this thread would use; None if there is none."""
    _open_cuda_runtime()
    if not _attribute(0, _EXISTS):
        return None
    return int(torch.cuda.current_device()) if (torch := _torch_using_cuda()) else cuda_driver.current_index()


def present_architecture(index: int | None = None) -> str | None:
    """Such as `sm_90`. By default of the current GPU."""
    index = current_index() if index is None else index
    return None if index is None else "sm_" + _attribute(index, _COMPUTE_VERSION).replace(".", "")


def on_gpu_of(examples: Any) -> AbstractContextManager[object]:
    """Makes current the GPU that holds some of a model's example inputs, if one does."""
    arrays = (
        examples.values()
        if isinstance(examples, Mapping)
        else [examples]
        if hasattr(examples, "shape")
        else examples
    )
    place = next((each.device for each in arrays or () if is_torch(each) and each.is_cuda), None)
    return sys.modules["torch"].cuda.device(place) if place else nullcontext()


def _attribute(index: int, number: int) -> Any:
    return native.function("runtime.GetDeviceAttr")(ffi.device("cuda").dlpack_device_type(), index, number)


def _torch_using_cuda() -> Any:
    torch = importlib.import_module("torch") if "torch" in sys.modules else None  # it waits for a whole one
    return torch if torch and torch.cuda.is_initialized() else None


def require_gpu(arch: str, index: int | None = None) -> None:
    if (present := present_architecture(index)) is None:
        raise NoGpuError(
            "cannot run a CUDA model: this machine has no CUDA GPU with a driver and a runtime for CUDA 13"
        )
    if int(re.sub(r"\D", "", present)) < int(re.sub(r"\D", "", arch)):
        raise ModelError(f"this model was compiled for {arch}, but the GPU is {present}")


@cache
def _open_cuda_runtime() -> None:
    """It needs libcudart, of which torch's may be the only one."""
    with suppress(OSError, RuntimeError):
        native.open_library("tvm_runtime_cuda")
        return
    with suppress(OSError, RuntimeError, ImportError):
        cuda_driver.library()  # without a driver, torch is not worth importing
        importlib.import_module("torch")
        native.open_library("tvm_runtime_cuda")


class CudaCaller:
    """Threads take turns to launch, so they share one virtual machine, and its weights, on each GPU."""

    def __init__(self, program: Program, instrument: Instrument | None = None) -> None:
        self._program, self._instrument = program, instrument
        self._names = [each.name for each in program.signature.inputs]
        self._has_fallbacks = bool(program.plan.fallbacks)
        self._functions: dict[int, tuple[Any, Any]] = {}
        self._uploads: dict[int, _Uploads] = {}

    def open(self) -> object:
        require_gpu(str(self._program.machine.gpu))
        return self._program.modules()

    def __call__(self, arrays: Sequence[Any]) -> Any:
        """Results stay on the GPU, and may still be in the making, if any input was there."""
        index = self._device_index(arrays)
        with _launching, _current_stream(index) as (device, stream):
            main, release = self._functions.get(device.index) or self._start(device)
            native.function("__tvm_set_device")(device.dlpack_device_type(), device.index)
            # TVM's own operators read results back on the default stream, whichever is current.
            working = DEFAULT_STREAM if self._has_fallbacks else stream
            uploads = self._uploads.setdefault(device.index, _Uploads(device))
            tensors = list(map(self._aligned, uploads.of(arrays, working)))
            with _ordered(device, stream, working):
                try:
                    results = main(*tensors)
                finally:
                    release()
        if index is None:
            _finish(device, stream)
            results = _on_host(results)
        return from_tvm(results, any(map(is_torch, arrays)))

    def _start(self, device: Any) -> tuple[Any, Any]:
        require_gpu(str(self._program.machine.gpu), device.index)
        machine = self._program.start(
            device, self._instrument and partial(_after_waiting, device, self._instrument)
        )
        _finish(device, DEFAULT_STREAM)  # the weights travel on it
        self._functions[device.index] = machine["main"], machine[RELEASE]
        return self._functions[device.index]

    def _device_index(self, arrays: Sequence[Any]) -> int | None:
        """Of the GPU that holds inputs; None if all are on the host."""
        first: tuple[str, Any] | None = None
        for name, array in zip(self._names, arrays, strict=True):
            if not is_torch(array) or array.is_cpu:
                continue
            if not array.is_cuda:
                raise InputError(f"input {name!r}: expected a CUDA or CPU tensor, got one on {array.device}")
            first = first or (name, array.device)
            if array.device != first[1]:
                raise InputError(f"input {name!r} is on {array.device}, but {first[0]!r} is on {first[1]}")
        return first[1].index if first else None

    def _aligned(self, array: Any) -> Any:
        if not is_torch(array):
            return array
        array = array.detach().contiguous()
        alignment = FALLBACK_ALIGNMENT if self._has_fallbacks else KERNEL_ALIGNMENT
        return ffi.from_dlpack(array.clone() if array.data_ptr() % alignment else array)


class _Uploads:
    """Inputs from the host go to buffers that are kept, since allocating would wait for the whole GPU."""

    def __init__(self, device: Any) -> None:
        self._device, self._reader = device, DEFAULT_STREAM
        self._buffers: dict[int, Any] = {}

    def of(self, arrays: Sequence[Any], stream: int) -> list[Any]:
        """`stream` will read them. What is on the GPU stays as it is."""
        placed = list(arrays)
        wanted = [n for n, x in enumerate(arrays) if 0 in x.shape or not (is_torch(x) and x.is_cuda)]
        if wanted:
            _finish(self._device, self._reader)
            for number in wanted:
                placed[number] = self._upload(number, to_tvm(arrays[number]))
            _finish(self._device, DEFAULT_STREAM)
            self._reader = stream
        return placed

    def _upload(self, number: int, tensor: Any) -> Any:
        size = max(math.prod(tensor.shape) * tensor.dtype.itemsize, 1)
        if number not in self._buffers or self._buffers[number].shape[0] < size:
            self._buffers[number] = native.empty(
                [size + size // 2 * (number in self._buffers)], "uint8", self._device
            )
        view = native.view(self._buffers[number], tensor.shape, str(tensor.dtype))
        native.function("runtime.TVMTensorCopyFromTo")(tensor, view)
        return view


@contextmanager
def _current_stream(index: int | None) -> Iterator[tuple[Any, int]]:
    """torch's, if torch is using CUDA. TVM changes the current device, so torch's is put back."""
    if (torch := _torch_using_cuda()) is None:
        yield ffi.device("cuda", current_index() or 0), DEFAULT_STREAM
        return
    index = torch.cuda.current_device() if index is None else index
    with torch.cuda.device(index):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a model cannot be captured in a torch CUDA graph: TVM would reuse its memory")
        yield ffi.device("cuda", index), torch.cuda.current_stream().cuda_stream


@contextmanager
def _ordered(device: Any, callers: int, working: int) -> Iterator[None]:
    """Launch on `working`, as if on the caller's stream.

    TVM's pool knows no streams. What it hands out may be an earlier call's scratch, or a dropped
    result that is still being read, so wait for every other stream that a call has used.
    """
    used = _streams_used.setdefault(device.index, set())
    used.update((callers, working))
    for other in used - {working}:
        _wait(device, other, working)
    try:
        with ffi.use_raw_stream(device, working):
            yield
    finally:
        if working != callers:
            _wait(device, working, callers)


def _after_waiting(device: Any, instrument: Instrument, *call: Any) -> int:
    """Launches return at once, so an instrument would otherwise time only the host."""
    _finish(device, ffi.get_raw_stream(device))
    return instrument(*call)


def _on_host(value: Any) -> Any:
    if isinstance(value, ffi.Array):
        return ffi.Array([_on_host(item) for item in value])
    return native.copy_to(value, CPU) if isinstance(value, ffi.Tensor) else value
