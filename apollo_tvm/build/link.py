"""Link a model's machine code into one shared library."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import tvm
from tvm.support import cc

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.library import Library, Loaded, first_lines
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.temporary import temporary_folder
from apollo_tvm.targets.target import Target

POOL = Path(__file__).with_name("pool.c")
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
class Unlinked:
    """Code that LLVM runs from memory."""

    modules: tuple[tvm.runtime.Module, ...]
    target: Target

    def linked(self) -> Library:
        return link(self.modules, self.target)

    def open(self) -> Loaded:
        return Loaded(self.modules)


def can_link_objects(target: Target) -> bool:
    return target.has_object_files and _compiler() is not None and target.machine.is_this_system


def compiler_for(machine: Machine) -> str:
    """For another architecture, the cross compiler as Debian and conda-forge name it."""
    if machine.is_this_system:
        require_linker()
        return str(_compiler())
    name = machine.system.replace(" ", "-") + "-gnu-gcc"
    if (found := shutil.which(name)) is None:
        raise ModelError(f"code for {machine.system} is linked by {name}, which is not on the PATH")
    return found


def require_linker() -> None:
    if _compiler() is None:
        raise ModelError(
            "saving or tuning a model needs a C compiler to link its code, and there is none: "
            "install gcc or clang, or name one in CC"
        )


def link(
    modules: Sequence[tvm.runtime.Module], target: Target, kernels: Sequence[KernelObject] = ()
) -> Library:
    compiler = compiler_for(target.machine)
    root = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target.host), "model")
    for module in modules:
        root.import_module(module)
    fatbins = target.device_code(root)
    with temporary_folder() as folder:
        path = Path(folder, "model.so")
        try:
            root.export_library(
                str(path),
                addons=_write(kernels, compiler, folder),
                cc=compiler,
                options=["-O2", "-pthread"],
            )
        except RuntimeError as error:
            raise ModelError(f"{compiler} cannot link the model's code: {first_lines(error)}") from error
        return Library(path.read_bytes(), fatbins)


def _compiler() -> str | None:
    return shutil.which(cc.get_cc() or "cc")


@cache
def _pool_object(compiler: str) -> bytes:
    with temporary_folder() as folder:
        cc.create_executable(
            str(folder / "pool.o"), [str(POOL)], ["-c", "-O2", "-fPIC", "-pthread"], compiler
        )
        return (folder / "pool.o").read_bytes()


def _write(kernels: Sequence[KernelObject], compiler: str, folder: Path) -> list[str]:
    files = {f"{kernel.symbol}.o": kernel.code for kernel in kernels} | {"pool.o": _pool_object(compiler)}
    if kernels:
        files["names.c"] = "".join(_FORWARD.format(name=k.name, symbol=k.symbol) for k in kernels).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in files]
