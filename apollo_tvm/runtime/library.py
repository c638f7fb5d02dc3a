"""A model's machine code as one shared library, which loads without a compiler."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.native import Module, ffi

_CALLBACK = "tvm_callback_cuda_compile"
_replacing = threading.RLock()


@dataclass(frozen=True)
class Library:
    code: bytes
    fatbins: Mapping[str, bytes]
    """For each CUDA source in the library, by its hash. TVM would compile it with fast-math."""

    def linked(self) -> Library:
        return self

    def open(self) -> tuple[Module, ...]:
        compiled = compiling_with(lambda s: self.fatbins[source_hash(s)]) if self.fatbins else nullcontext()
        with tempfile.TemporaryDirectory() as folder, compiled:
            path = Path(folder, "model.so")
            path.write_bytes(self.code)
            try:
                return (ffi.load_module(str(path)),)
            except RuntimeError as error:
                raise ModelError(f"cannot load the model's machine code: {first_lines(error)}") from error


@contextmanager
def compiling_with(fatbin_of: Callable[[str], bytes]) -> Iterator[None]:
    """Where there is a GPU, TVM compiles each CUDA module that it builds or loads."""
    with _replacing:
        stock = ffi.get_global_func(_CALLBACK, allow_missing=True)
        ffi.register_global_func(_CALLBACK, lambda source: bytearray(fatbin_of(str(source))), override=True)
        try:
            yield
        finally:
            ffi.remove_global_func(_CALLBACK)
            if stock is not None:
                ffi.register_global_func(_CALLBACK, stock)


def source_hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def first_lines(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])
