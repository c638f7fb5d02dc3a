"""Write the folder: docs/deployment.md lists its files."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import tvm
import tvm_ffi

from apollo_tvm.build.link import POOL, compiler_for
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.export.description import Placed, describe
from apollo_tvm.runtime.model_file import ALIGNMENT, distinct_weights
from apollo_tvm.runtime.native import memory_of
from apollo_tvm.runtime.program import Program
from apollo_tvm.runtime.released import CHECK_BRANCH

HEADER = "apollo.h"
_HERE, _FFI = Path(__file__).parent, Path(tvm_ffi.__file__).parent
_RUNTIME = {"libtvm_ffi.so": _FFI, "libtvm_runtime.so": Path(tvm.__file__).parent}
_EXTRA = "libtvm_runtime_extra.so"  # it has the sorts
_OUR_FILES = ("apollo.h", "libapollo.so", "model.so", "code*.so", "weights.bin", "libtvm_*.so")
_NEEDING_PYTHON = {
    b"relax.run.unique": "Unique",
    b"relax.run.print": "print",
    b"vm.builtin.debug_print": "print",
    b"relax.run.assert_op": "assert_op",
    CHECK_BRANCH.encode(): "a check of an earlier release",
}


def check_folder(folder: Path) -> None:
    """An earlier export is replaced, and nothing else."""
    if not folder.parent.is_dir() or (folder.exists() and not folder.is_dir()):
        raise InputError(f"cannot export to {folder}: it is a file, or its parent does not exist")
    if stranger := next((p for p in folder.glob("*") if not any(map(p.match, _OUR_FILES))), None):
        raise InputError(f"cannot export to {folder}: it holds {stranger.name}; name a new or empty folder")


def export(program: Program, folder: Path, runtime: str | os.PathLike[str] | None) -> None:
    check_folder(folder)
    by_cpu = sorted([program, *program.siblings], key=lambda each: -len(each.machine.features))
    programs = [each for widest in by_cpu for each in (*widest.variants, widest)]
    if program.machine.gpu or len({each.machine.system for each in programs}) > 1:
        raise ModelError("only a model for the CPUs of one architecture can be exported")
    if needs := [name for marker, name in _NEEDING_PYTHON.items() if marker in program.bytecode]:
        raise ModelError(f"this model cannot be exported: {needs[0]} runs in Python")
    compiler, libraries = compiler_for(program.machine), _runtime_libraries(program, runtime)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        for path in (*libraries, _HERE / HEADER):
            shutil.copyfile(path, new / path.name)
        source = Path(scratch, "model.c")
        source.write_text(describe(_write_parts(programs, new), (new / "weights.bin").stat().st_size))
        _compile(compiler, new / "model.so", [source], [])
        linked = [f"-L{new}", "-Wl,--no-as-needed,-z,nodelete,-rpath,$ORIGIN", "-ldl"]
        linked += [f"-l:{path.name}" for path in libraries]
        _compile(compiler, new / "libapollo.so", [_HERE / "apollo.c", POOL], linked)
        if folder.exists():
            folder.resolve().rename(Path(scratch, "old"))
        new.rename(folder.resolve())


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


def _write_parts(programs: Sequence[Program], folder: Path) -> list[Placed]:
    weights, numbers = distinct_weights(programs)
    with (folder / "weights.bin").open("wb") as file:

        def append(content: bytes | memoryview) -> int:
            start = file.seek(-file.tell() % ALIGNMENT, os.SEEK_CUR)
            file.write(content)
            return start

        starts, placed = [append(memory_of(weight)) for weight in weights], []
        for n, (each, own) in enumerate(zip(programs, numbers, strict=True)):
            placed.append(Placed(each, f"code{n}.so", append(each.bytecode), [starts[at] for at in own]))
            (folder / placed[-1].library).write_bytes(each.code.linked().code)
    return placed


def _compile(compiler: str, output: Path, sources: Sequence[Path], linked: Sequence[str]) -> None:
    flags = ["-shared", "-fPIC", "-O2", "-w", "-pthread", f"-I{_HERE}", f"-I{_FFI / 'include'}", "-xc"]
    command = [compiler, *flags, *map(str, sources), "-xnone", "-o", str(output), *linked]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise ModelError(f"{compiler} cannot build {output.name}: {result.stderr.strip()[:2000]}")
