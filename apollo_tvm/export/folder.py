"""Write the folder: docs/deployment.md lists its files."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tvm
import tvm_ffi

from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.runtime.atomic import PARTIAL, replacing
from apollo_tvm.runtime.description import Placed, describe
from apollo_tvm.runtime.host import runtime as host
from apollo_tvm.runtime.model_file import ALIGNMENT, distinct_weights
from apollo_tvm.runtime.native import memory_of
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.released import CHECK_BRANCH
from apollo_tvm.runtime.toolchain import SOURCES, compile_c, link_objects

HEADER = "apollo.h"
_RUNTIME = {"libtvm_ffi.so": Path(tvm_ffi.__file__).parent, "libtvm_runtime.so": Path(tvm.__file__).parent}
_EXTRA = "libtvm_runtime_extra.so"  # it has the sorts
_OUR_FILES = re.compile(
    rf"apollo\.h|(libapollo|model|code\d+|libtvm_(ffi|runtime|runtime_extra))\.so|weights\.bin|{PARTIAL.pattern}"
)
_NEEDING_PYTHON = {
    b"relax.run.unique": "Unique",
    b"relax.run.print": "print",
    b"vm.builtin.debug_print": "print",
    b"relax.run.assert_op": "assert_op",
    CHECK_BRANCH.encode(): "a check of an earlier release",
}


def files_of_export(folder: Path) -> list[Path]:
    """The files of an earlier export, which a new one replaces. A folder that holds any other is refused."""
    if not folder.resolve().parent.is_dir() or (folder.exists() and not folder.is_dir()):
        raise InputError(f"cannot export to {folder}: it is a file, or its parent does not exist")
    files, header, described = sorted(folder.glob("*")), folder / HEADER, folder / "model.so"
    is_export = header.is_file() and b"apollo_open" in header.read_bytes()
    listed = described.read_bytes() if described.is_file() else b""
    for each in files:
        is_code = (
            not each.match("code*.so") or each.name.encode() in listed or b"__tvm_ffi" in each.read_bytes()
        )
        if not (PARTIAL.fullmatch(each.name) or (is_export and _OUR_FILES.fullmatch(each.name) and is_code)):
            raise InputError(f"cannot export to {folder}: it holds {each.name}; name a new or empty folder")
    return files


def export(program: Program, folder: Path, runtime: str | os.PathLike[str] | None) -> None:
    """No file has a name until all are written, so an export that is killed leaves the folder as it was."""
    earlier = files_of_export(folder)
    by_cpu = sorted([program, *program.siblings], key=lambda each: -len(each.machine.features))
    programs = [each for widest in by_cpu for each in (*widest.variants, widest)]
    if program.machine.gpu or len({each.machine.system for each in programs}) > 1:
        raise ModelError("only a model for the CPUs of one architecture can be exported")
    if needs := [name for marker, name in _NEEDING_PYTHON.items() if marker in program.bytecode]:
        raise ModelError(f"this model cannot be exported: {needs[0]} runs in Python")
    if any(each.stores_past_rows for each in programs):
        raise ModelError("the first release's AVX-512 code cannot be exported: compile the model again")
    libraries = {path.name: path.read_bytes() for path in _runtime_libraries(program, runtime)}
    flags = "--soname=libapollo.so", "--rpath=$ORIGIN", "-znodelete"
    system = program.machine.system
    parts = {f"code{n}.so": each.code.linked().code for n, each in enumerate(programs)}
    checksums = list(map(_checksum, parts.values()))
    parts |= libraries | {
        "libapollo.so": link_objects(
            [_runtime_object(system)], system, *flags, libraries=[*libraries.values()]
        )
    }
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        names = "model.so", "weights.bin", *parts, HEADER  # they take their places in the reverse order
        files = {name: stack.enter_context(replacing(folder / name, durable=False)) for name in names}
        placed, size, checksum = _write_weights(programs, files["weights.bin"])
        described = describe(placed, size, [checksum, *checksums])
        parts |= {
            "model.so": described + _checksum(described).to_bytes(8, "little"),
            HEADER: (SOURCES / HEADER).read_bytes(),
        }
        for name, file in files.items():
            file.write(parts.get(name, b""))
            file.flush()
            os.fsync(file.fileno())
    for path in earlier:
        if path.name not in names:
            path.unlink(missing_ok=True)


@cache
def _runtime_object(system: str) -> bytes:
    return compile_c('#include "host.c"', system, "-DEXPORTED")


def _checksum(content: bytes | mmap.mmap) -> int:
    address = np.frombuffer(content, np.uint8).ctypes.data
    return int(host().apollo_checksum(ctypes.c_void_p(address), ctypes.c_size_t(len(content))))


def _runtime_libraries(program: Program, runtime: str | os.PathLike[str] | None) -> list[Path]:
    if runtime is None and not program.machine.is_this_system:
        raise InputError(
            f"exporting for {program.machine.system} needs TVM's libraries for it: give `runtime`"
        )
    homes = (
        _RUNTIME | {_EXTRA: _RUNTIME["libtvm_runtime.so"]}
        if b"tvm.contrib." in program.code.linked().code
        else _RUNTIME
    )
    found = {name: next(Path(runtime or home / "lib").rglob(name), None) for name, home in homes.items()}
    if missing := [name for name, path in found.items() if path is None]:
        raise InputError(f"there is no {missing[0]} in {runtime}")
    return list(filter(None, found.values()))


def _write_weights(programs: Sequence[Program], file: BinaryIO) -> tuple[list[Placed], int, int]:
    """Write the weights and the bytecode. Returns their places, and the file's size and checksum."""

    def append(content: bytes | memoryview) -> int:
        start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
        file.write(content)
        return start

    weights, numbers = distinct_weights(programs)
    starts = [append(memory_of(weight)) for weight in weights]
    placed = [
        Placed(each, f"code{n}.so", append(each.bytecode), [starts[at] for at in own])
        for n, (each, own) in enumerate(zip(programs, numbers, strict=True))
    ]
    file.flush()
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as written:
        return placed, len(written), _checksum(written)
