"""A model's machine code as one shared library, which loads without a compiler."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.native import Module, ffi
from apollo_tvm.runtime.pool import join_pool
from apollo_tvm.runtime.temporary import temporary_folder
from apollo_tvm.runtime.threads import use_threads

_CALLBACK = "tvm_callback_cuda_compile"


@dataclass(frozen=True)
class Loaded:
    modules: tuple[Module, ...]
    use_threads: Callable[[int], None] = use_threads
    """Sizes the pool that they launch on, for the calling thread."""


@dataclass(frozen=True)
class Library:
    code: bytes
    fatbins: Mapping[str, bytes]
    """For each CUDA source in the library, by its hash. TVM would compile it with fast-math."""

    def linked(self) -> Library:
        return self

    def open(self) -> Loaded:
        compiled = compiling_with(lambda s: self.fatbins[source_hash(s)]) if self.fatbins else nullcontext()
        with temporary_folder(len(self.code)) as folder, compiled:
            path = Path(folder, "model.so")
            path.write_bytes(self.code)
            try:
                return Loaded((ffi.load_module(str(path), keep_module_alive=False),), join_pool(path))
            except RuntimeError as error:
                raise ModelError(f"cannot load the model's machine code: {first_lines(error)}") from error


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
