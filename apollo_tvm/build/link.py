"""Link a model's machine code into one shared library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm.support import cc

from apollo_tvm.build.temporary import temporary_folder
from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.toolchain import link_objects
from apollo_tvm.targets.target import Target


@dataclass(frozen=True)
class KernelObject:
    """An object file that defines `symbol`. One model calls it `name`, and another something else."""

    name: str
    symbol: str
    code: bytes


@dataclass(frozen=True)
class Unlinked:
    """A GPU's code, which LLVM runs from memory. Linking takes the GPU's compiler, so it waits for a save."""

    modules: tuple[tvm.runtime.Module, ...]
    target: Target

    def linked(self) -> Library:
        return link(self.modules, self.target)

    def open(self) -> tuple[tvm.runtime.Module, ...]:
        return self.modules


def link(
    modules: Sequence[tvm.runtime.Module], target: Target, kernels: Sequence[KernelObject] = ()
) -> Library:
    """One library of what TVM has built and of our kernels."""
    root = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target.host), "model")
    for module in modules:
        root.import_module(module)
    fatbins, objects = target.device_code(root), list[bytes]()

    def collect(_: str, files: Sequence[str], options: Sequence[str] = ()) -> None:
        for file in files:
            if not file.endswith(".o"):  # a user's own C or C++, which their compiler builds
                cc.create_executable(f"{file}.o", [file], ["-c", "-O2", "-fPIC", *options])
            objects.append(Path(file if file.endswith(".o") else f"{file}.o").read_bytes())

    with temporary_folder() as folder:
        root.export_library(str(folder / "model.so"), fcompile=collect, workspace_dir=str(folder))
    return Library(link_kernels(kernels, objects, target), fatbins)


def link_kernels(kernels: Sequence[KernelObject], others: Sequence[bytes], target: Target) -> bytes:
    """A library of object files, in which each kernel has the name that its model calls it."""
    names = (f"--defsym=__tvm_ffi_{each.name}=__tvm_ffi_{each.symbol}" for each in kernels)
    return link_objects(
        [*{each.symbol: each.code for each in kernels}.values(), *others], target.machine.system, *names
    )
