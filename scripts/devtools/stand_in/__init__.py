"""A stand-in for the CUDA driver, its runtime and nvcc, on which the real host code runs without a GPU."""

from __future__ import annotations

import ctypes
import os
import shlex
import sys
from pathlib import Path

from devtools.emulator import translate
from devtools.emulator.toolchain import COMMON_FLAGS, RUNTIME_FLAGS, compile_library

_HERE, _EMULATOR = Path(__file__).parent, Path(translate.__file__).parent
_RUNTIME = "libcudart.so.13"


class Ledger(ctypes.Structure):
    """`Ledger`, in driver.cc."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("live_bytes", "live_handles", "allocations", "launches", "replays", "refusals")
    ]


def install(folder: Path) -> dict[str, str]:
    """Builds it in `folder`, and returns the environment of a process that is to use it."""
    runtime, versions, nvcc = folder / _RUNTIME, folder / "versions", folder / "bin" / "nvcc"
    versions.write_text(f"{_RUNTIME} {{ global: *; }};")
    parts = "".join(f'#include "{part}"\n' for part in (*sorted(_EMULATOR.glob("*.cc")), _HERE / "driver.cc"))
    compile_library(parts, runtime, [*RUNTIME_FLAGS, f"-Wl,-soname,{_RUNTIME},--version-script={versions}"])
    compile_library("", folder / "libcuda.so.1", ["-Wl,--no-as-needed", str(runtime)])
    nvcc.parent.mkdir()
    command = [
        sys.executable,
        "-I",
        "-S",
        str(_HERE / "nvcc.py"),
        translate.__file__,
        *COMMON_FLAGS,
        str(runtime),
    ]
    nvcc.write_text(f'#!/bin/sh\nexec {shlex.join(command)} -- "$@"\n')
    nvcc.chmod(0o755)
    return os.environ | {"CUDA_HOME": str(folder), "LD_LIBRARY_PATH": str(folder)}


def ledger() -> Ledger:
    """For a process that uses it."""
    read = ctypes.CDLL(_RUNTIME).stand_in_ledger
    read.restype = Ledger
    return read()  # type: ignore[no-any-return]
