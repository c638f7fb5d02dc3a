"""The emulated GPU, as Python sees it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import tvm_ffi

from apollo_tvm.errors import BAD_INDEX
from devtools.emulator.toolchain import load_kernels, runtime
from devtools.emulator.translate import translate

_FAULT, _TRAP = 1, 2  # Outcome, in state.h
_OnLaunch = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_in_use = threading.Lock()


@tvm_ffi.register_error  # so that it keeps its class on the way out of the virtual machine
class EmulationError(RuntimeError):
    """A kernel did something whose result CUDA leaves undefined."""


@dataclass(frozen=True)
class Launch:
    name: str
    grid: int
    block: int
    shared_bytes: int


@dataclass(frozen=True)
class Span:
    """The memory of a tensor."""

    address: int
    bytes: int


class Traffic(ctypes.Structure):
    """`Counts`, in traffic.h. A conflict is a wavefront too many; uncoalesced bytes move for nothing."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("shared_wavefronts", "bank_conflicts", "global_bytes", "uncoalesced_bytes")
    ]


@contextmanager
def counting() -> Iterator[Traffic]:
    """Of the launches inside, which are slower for it. The result is filled in at the end."""
    counts = Traffic()
    runtime().library.count_traffic(True, ctypes.byref(Traffic()))
    try:
        yield counts
    finally:
        runtime().library.count_traffic(False, ctypes.byref(counts))


class Device:
    """`module` has a packed function for each kernel in `sources`, as TVM's CUDA module would."""

    def __init__(self, sources: Mapping[str, str], shared_limit: int) -> None:
        self.module = load_kernels(translate(sources.items()))
        self.launches: list[Launch] = []
        self._shared_limit = shared_limit

    @contextmanager
    def call(self, tensors: Sequence[Span]) -> Iterator[None]:
        """Launches inside may touch `tensors` only. Results and faults arrive at the end."""
        library, count = runtime().library, len(tensors)
        addresses = (ctypes.c_void_p * count)(*(tensor.address for tensor in tensors))
        sizes = (ctypes.c_uint64 * count)(*(tensor.bytes for tensor in tensors))
        on_launch = _OnLaunch(lambda name, *shape: self.launches.append(Launch(name.decode(), *shape)))
        message = ctypes.c_char_p()
        with _in_use:
            library.begin_call(count, addresses, sizes, ctypes.c_int64(self._shared_limit), on_launch)
            try:
                yield
            finally:
                outcome = library.end_call(ctypes.byref(message))
            if outcome == _TRAP:
                raise IndexError(BAD_INDEX)
            if outcome == _FAULT:
                raise EmulationError((message.value or b"").decode())
