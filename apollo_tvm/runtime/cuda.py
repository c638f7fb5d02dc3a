"""Call a compiled model on a GPU: which device, which stream, and whose memory. `c/gpu.c` copies."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.runtime.arrays import from_tvm, is_torch, to_tvm, write_back
from apollo_tvm.runtime.cuda_driver import require_gpu, torch_using_cuda
from apollo_tvm.runtime.native import Module, ffi, function
from apollo_tvm.runtime.opened import Opened
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.virtual_machine import Instrument

KERNEL_ALIGNMENT, FALLBACK_ALIGNMENT = 16, 64
DEFAULT_STREAM = 0

# These belong to the process, as the spare memory of the runtime and of TVM does.
_launching = threading.RLock()
_last_streams: dict[int, Any] = {}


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


class CudaCaller:
    """Threads take turns to launch, so they share one copy of the kernels and the weights on each GPU."""

    def __init__(self, program: Program, instrument: Instrument | None = None) -> None:
        self._program, self._instrument, self._inputs = program, instrument, program.signature.inputs
        variants = (*program.variants, program)
        self._has_fallbacks = any(each.plan.fallbacks for each in variants)
        self._alignment = FALLBACK_ALIGNMENT if self._has_fallbacks else KERNEL_ALIGNMENT
        self._flags = {n for each in variants for n, axis, _ in each.when if axis is None}
        self._opened: dict[int, Opened] = {}
        self._made: dict[int, Any] = {}
        self._allocate = ffi.convert(partial(_allocate, self._made))

    def open(self, index: int | None = None) -> Opened:
        """On a GPU, by default the current one. The kernels are loaded, so that what it lacks is told now."""
        if index not in self._opened:
            with _launching:
                if (index := require_gpu(self._program.machine, index)) not in self._opened:
                    opened = Opened(self._program, 1, partial(_start, index, self._instrument), index)
                    with self._for_tvm(opened, DEFAULT_STREAM):
                        function("apollo_tvm.start")(opened.address)
                    self._opened[index] = opened
        return self._opened[index]

    def call_directly(self, arrays: Sequence[Any], types: Sequence[str]) -> Any:
        """Call with PyTorch's tensors, in its memory and on its stream. None unless all are on one GPU."""
        if not arrays or not is_torch(arrays[0]) or not arrays[0].is_cuda or self._program.bytecode:
            return None
        place, torch = arrays[0].device, sys.modules["torch"]
        for array, dtype in zip(arrays, types, strict=True):
            if (
                not isinstance(array, torch.Tensor)
                or array.device != place
                or array.dtype is not getattr(torch, dtype)
            ):
                return None
        tensors, opened = list(map(self._on_gpu, arrays)), self.open(place.index)
        stream = torch._C._cuda_getCurrentRawStream(place.index)  # the public way takes ten times as long
        with _launching:
            try:
                self._made[_PLACE] = place
                shape = function("apollo_tvm.call_on_gpu")(
                    stream, self._allocate, False, opened.address, 0, *tensors
                )
                return self._made[0] if shape is None else tuple(map(self._made.get, range(len(shape))))
            finally:
                self._made.clear()

    def __call__(self, arrays: Sequence[Any], opened: Opened | None, state: int) -> Any:
        """Results stay on the GPU, and may still be in the making, if any input was there."""
        index = self._device_index(arrays)
        opened = opened or self.open(index)
        if index not in (None, opened.gpu):
            raise InputError(f"the inputs are on GPU {index}, but the state is on GPU {opened.gpu}")
        with _launching, _in_turn(opened.gpu, self._has_fallbacks) as stream, self._for_tvm(opened, stream):
            tensors = [self._placed(n, each, opened.gpu) for n, each in enumerate(arrays)]
            results = function("apollo_tvm.call_on_gpu")(
                stream, None, index is None, opened.address, state, *tensors
            )
            for each, array, tensor in zip(self._inputs, arrays, tensors, strict=True):
                if each.may_be_updated:
                    _write_back(tensor, array, each.name)
            results = from_tvm(results, any(map(is_torch, arrays)))
            if index is None:
                return results
            return _copied(results, stream)

    @contextmanager
    def _for_tvm(self, opened: Opened, stream: int) -> Iterator[None]:
        """Clears CUDA's last error, or PyTorch's next launch would report TVM's failed allocation."""
        if opened.takes_arrays:
            yield
            return
        if not ffi.get_global_func("device_api.cuda", allow_missing=True):
            raise ModelError(
                "this model needs TVM's runtime for CUDA, and libcudart: install the `cuda` extra"
            )
        try:
            with ffi.use_raw_stream(ffi.device("cuda", opened.gpu), stream):
                yield
        finally:
            ctypes.CDLL("libcudart.so.13").cudaGetLastError()

    def _device_index(self, arrays: Sequence[Any]) -> int | None:
        """Of the GPU that holds inputs; None if all are on the host."""
        first: tuple[str, Any] | None = None
        for name, array in zip((each.name for each in self._inputs), arrays, strict=True):
            if not is_torch(array) or array.is_cpu:
                continue
            if not array.is_cuda:
                raise InputError(f"input {name!r}: expected a CUDA or CPU tensor, got one on {array.device}")
            first = first or (name, array.device)
            if array.device != first[1]:
                raise InputError(f"input {name!r} is on {array.device}, but {first[0]!r} is on {first[1]}")
        return first[1].index if first else None

    def _placed(self, number: int, array: Any, index: int) -> Any:
        """The runtime reads the flag that chooses a variant, and uploads what it is given on the host."""
        if is_torch(array) and array.is_cuda and number not in self._flags:
            return self._on_gpu(array)
        if is_torch(array) and (
            array.is_cuda or array.is_pinned()
        ):  # a pinned one would be read after we return
            array = array.to("cpu", copy=True)
        tensor = to_tvm(array)
        return function("apollo_tvm.move")(tensor, index) if self._inputs[number].may_be_updated else tensor

    def _on_gpu(self, array: Any) -> Any:
        if array.requires_grad or array.is_neg() or not array.is_contiguous():
            array = array.detach().resolve_neg().contiguous()
        return ffi.from_dlpack(array.clone() if array.data_ptr() % self._alignment else array)


_PLACE = -2  # the key of the device, among the tensors that a call has made


def _allocate(made: dict[int, Any], number: int, dtype: str, *shape: int) -> int:
    torch = sys.modules["torch"]
    tensor = made[number] = torch.empty(shape, dtype=getattr(torch, dtype), device=made[_PLACE])
    return int(tensor.data_ptr())


def _start(index: int, instrument: Instrument | None, program: Program) -> Module:
    device = ffi.device("cuda", index)
    try:
        machine = program.start(device, instrument and partial(_after_waiting, device, instrument))
    except RuntimeError as error:
        raise ModelError(f"cannot load the model on GPU {index}: {error}") from error
    if program.bytecode:  # its constants travel on the default stream
        function("runtime.Device_StreamSync")(device, DEFAULT_STREAM)
    return machine


@contextmanager
def _in_turn(index: int, on_default_stream: bool) -> Iterator[int]:
    """Yields the stream to launch on. It waits for the last call's, since spare memory knows no streams.

    TVM's own operators read results back on the default stream, whichever is current, so they run on that.
    """
    if (torch := torch_using_cuda()) is None:
        yield DEFAULT_STREAM
        return
    callers = torch.cuda.current_stream(index)
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(index))
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "this call cannot be captured in a CUDA graph, since it uses memory that is not torch's"
            )
        working = torch.cuda.default_stream(index) if on_default_stream else callers
        for earlier in {callers, _last_streams.get(index, callers)} - {working}:
            working.wait_stream(earlier)
        _last_streams[index] = callers
        if working != callers:
            stack.callback(callers.wait_stream, working)
        yield working.cuda_stream


def _copied(results: Any, stream: int) -> Any:
    """In memory of PyTorch's, which knows the streams that use it. The copies wait for `stream`."""
    if isinstance(results, tuple):
        return tuple(_copied(each, stream) for each in results)
    torch = sys.modules["torch"]
    if stream == DEFAULT_STREAM:
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
    return results.clone()


def _write_back(tensor: Any, array: Any, name: str) -> None:
    if not (is_torch(array) and array.is_cuda):
        write_back(function("apollo_tvm.move")(tensor, -1), array, name)
    elif tensor.data_ptr() != array.data_ptr():
        array.detach().copy_(_copied(from_tvm(tensor, True), DEFAULT_STREAM))


def _after_waiting(device: Any, instrument: Instrument, *call: Any) -> int:
    """Launches return at once, so an instrument would otherwise time only the host."""
    function("runtime.Device_StreamSync")(device, ffi.get_raw_stream(device))
    return instrument(*call)
