"""A model's machine code as one shared library, which loads without a compiler."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.support import cc
from tvm.target import Target

from apollo_tvm.codegen.cuda.nvcc import compile_source, compiling_with
from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.machine import Machine, host_of

_FORWARD = """
#ifdef __cplusplus
extern "C" {{
#endif
int __tvm_ffi_{symbol}(void*, void*, int, void*);
int __tvm_ffi_{name}(void* self, void* arguments, int count, void* result) {{
  return __tvm_ffi_{symbol}(self, arguments, count, result);
}}
#ifdef __cplusplus
}}
#endif
"""


@dataclass(frozen=True)
class KernelObject:
    """An object file that defines `symbol`. One model calls it `name`, and another something else."""

    name: str
    symbol: str
    code: bytes


@dataclass(frozen=True)
class Library:
    code: bytes
    fatbins: Mapping[str, bytes]
    """For each CUDA source in the library, by its hash. TVM would compile it with fast-math."""

    def open(self) -> tvm.runtime.Module:
        with tempfile.TemporaryDirectory() as folder, compiling_with(self._fatbin):
            path = Path(folder, "model.so")
            path.write_bytes(self.code)
            try:
                return tvm.runtime.load_module(str(path))
            except RuntimeError as error:
                raise ModelError(f"cannot load the model's machine code: {_first_lines(error)}") from error

    def _fatbin(self, source: str) -> bytes:
        return self.fatbins[_hash(source)]


def can_link(target: Target) -> bool:
    return _compiler() is not None and Machine.of(target).is_this_system


def require_linker() -> None:
    if _compiler() is None:
        raise ModelError(
            "saving or tuning a model needs a C compiler to link its code, and there is none: "
            "install gcc or clang, or name one in CC"
        )


def link(
    modules: Sequence[tvm.runtime.Module], target: Target, kernels: Sequence[KernelObject] = ()
) -> Library:
    require_linker()
    root = tvm.get_global_func("codegen.LLVMModuleCreate")(str(host_of(target)), "model")
    for module in modules:
        root.import_module(module)
    fatbins = {_hash(s): compile_source(s, str(target.attrs["arch"])).fatbin for s in _cuda_sources(root)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.so")
        try:
            root.export_library(str(path), addons=_write(kernels, Path(folder)))
        except RuntimeError as error:
            raise ModelError(f"{_compiler()} cannot link the model's code: {_first_lines(error)}") from error
        return Library(path.read_bytes(), fatbins)


def _compiler() -> str | None:
    return shutil.which(cc.get_cc() or "cc")


def _write(kernels: Sequence[KernelObject], folder: Path) -> list[str]:
    files = {f"{kernel.symbol}.o": kernel.code for kernel in kernels}
    if kernels:
        files["names.c"] = "".join(_FORWARD.format(name=k.name, symbol=k.symbol) for k in kernels).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in files]


def _cuda_sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield str(module.inspect_source("cuda"))
    for imported in module.imports:
        yield from _cuda_sources(imported)


def _hash(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])
