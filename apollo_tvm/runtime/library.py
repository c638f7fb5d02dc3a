"""A model's machine code as one shared library, which loads without a compiler."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.host import runtime
from apollo_tvm.runtime.native import Module, ffi
from apollo_tvm.runtime.toolchain import in_memory

_CALLBACK = "tvm_callback_cuda_compile"


@dataclass(frozen=True)
class Library:
    code: bytes
    fatbins: Mapping[str, bytes]
    """For each CUDA source in the library, by its hash. TVM would compile it with fast-math."""

    def linked(self) -> Library:
        return self

    def open(self) -> tuple[Module, ...]:
        """Load it, with its kernels on the runtime's pool of threads."""
        with compiling_with(lambda s: self.fatbins[source_hash(s)]) if self.fatbins else nullcontext():
            return (load_library(self.code, lambda path: runtime().apollo_join_pool(path.encode())),)


def load_library(code: bytes, connect: Callable[[str], object]) -> Module:
    """Load a library from memory. `connect` is given the path by which the system knows it."""
    with in_memory(code) as path:
        try:
            module = ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
        except RuntimeError as error:
            raise ModelError(f"cannot load the model's machine code: {first_lines(error)}") from error
        connect(path)
    return module


class _Compilers:
    """Takes the place of TVM's callback while any thread needs it, so that threads compile side by side."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stock: Any = None
        self._by_thread: dict[int, list[Callable[[str], bytes]]] = {}

    @contextmanager
    def using(self, fatbin_of: Callable[[str], bytes]) -> Iterator[None]:
        """Where there is a GPU, TVM compiles each CUDA module that it builds or loads."""
        thread = threading.get_ident()
        with self._lock:
            if not self._by_thread:
                self._stock = ffi.get_global_func(_CALLBACK, allow_missing=True)
                ffi.register_global_func(_CALLBACK, self._compile, override=True)
            self._by_thread.setdefault(thread, []).append(fatbin_of)
        try:
            yield
        finally:
            with self._lock:
                self._by_thread[thread].pop()
                self._by_thread = {each: stack for each, stack in self._by_thread.items() if stack}
                if not self._by_thread:
                    ffi.remove_global_func(_CALLBACK)
                    if self._stock is not None:
                        ffi.register_global_func(_CALLBACK, self._stock)

    def _compile(self, source: str) -> bytearray:
        compiler = self._by_thread.get(threading.get_ident(), [self._stock])[-1]
        return bytearray(compiler(str(source)))


compiling_with = _Compilers().using


def source_hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def first_lines(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])
