"""A stand-in for the CUDA driver, its runtime and NVRTC, on which the real host code runs without a GPU."""

from __future__ import annotations

import ctypes
import os
import tempfile
from functools import cache
from pathlib import Path

from apollo_tvm.targets.cuda.codegen.nvrtc import Compiled
from devtools.emulator.toolchain import RUNTIME_FLAGS, compile_library
from devtools.emulator.translate import translate

_HERE = Path(__file__).parent
_RUNTIME, _FOLDER = "libcudart.so.13", "STAND_IN_FOLDER"


class Ledger(ctypes.Structure):
    """`Ledger`, in driver.cc."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "live_bytes",
            "live_handles",
            "allocations",
            "launches",
            "replays",
            "node_changes",
            "refusals",
        )
    ]


def install(folder: Path) -> dict[str, str]:
    """Builds it in `folder`, and returns the environment of a process that is to use it."""
    runtime, versions = folder / _RUNTIME, folder / "versions"
    versions.write_text(f"{_RUNTIME} {{ global: *; }};")
    parts = "".join(
        f'#include "{part}"\n'
        for part in (*sorted(_HERE.with_name("emulator").glob("*.cc")), _HERE / "driver.cc")
    )
    compile_library(parts, runtime, [*RUNTIME_FLAGS, f"-Wl,-soname,{_RUNTIME},--version-script={versions}"])
    compile_library("", folder / "libcuda.so.1", ["-Wl,--no-as-needed", str(runtime)])
    return os.environ | {_FOLDER: str(folder), "LD_LIBRARY_PATH": str(folder)}


@cache
def compile_source(source: str, arch: str) -> Compiled:
    """Takes the place of NVRTC's. Its fatbin is a length, and then a library for the emulator."""
    lenient = ["-O1", "-w", "-fno-strict-aliasing", "-fwrapv", "-fvisibility=hidden", "-Wl,--no-as-needed"]
    with tempfile.TemporaryDirectory() as folder:
        library, runtime = Path(folder, "kernel.so"), Path(os.environ[_FOLDER], _RUNTIME)
        compile_library(translate([("kernel.cu", source)]), library, [*lenient, str(runtime)])
        code = library.read_bytes()
    return Compiled(len(code).to_bytes(8, "little") + code, {})


def ledger() -> Ledger:
    """For a process that uses it."""
    read = ctypes.CDLL(_RUNTIME).stand_in_ledger
    read.restype = Ledger
    return read()  # type: ignore[no-any-return]
