"""Compile the emulator's runtime, and kernels against it, with g++."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import tvm_ffi

from apollo_tvm.errors import ModelError

_HERE = Path(__file__).parent
COMMON_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-plt", "-fno-exceptions", f"-iquote{_HERE}"]
RUNTIME_FLAGS = ["-O2", "-fno-semantic-interposition", "-fno-strict-aliasing", "-Wl,-Bsymbolic"]
_KERNEL_FLAGS = [
    "-O1",
    "-w",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fwrapv",
    "-fsanitize=thread,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",  # the sanitizers' hooks come from our runtime
    "-Wl,-z,defs",
]
_building = threading.Lock()


class Runtime:
    """The compiled runtime. Its file lasts as long as the process, for kernels to link against."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="apollo-emulator-")
        self.path = Path(self._folder.name, "runtime.so")
        # As one file, the headers are parsed once and calls between the parts are inlined.
        parts = "".join(f'#include "{part.name}"\n' for part in sorted(_HERE.glob("*.cc")))
        compile_library(parts, self.path, RUNTIME_FLAGS)
        self.library = ctypes.CDLL(str(self.path))


_build_runtime = cache(Runtime)


def runtime() -> Runtime:
    with _building:
        return _build_runtime()


def has_compiler() -> bool:
    return shutil.which("g++") is not None


def require_compiler() -> None:
    if not has_compiler():
        raise ModelError("the CUDA emulator is compiled with g++, which is not on the PATH")


def load_kernels(cpp: str) -> tvm_ffi.Module:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.so")
        compile_library(cpp, path, [*_KERNEL_FLAGS, str(runtime().path), "-lm", "-lc", "-lgcc"])
        return tvm_ffi.load_module(str(path))


def compile_library(cpp: str, output: Path, flags: list[str]) -> None:
    require_compiler()
    command = ["g++", *COMMON_FLAGS, "-o", str(output), "-xc++", "-", "-xnone", *flags]
    result = subprocess.run(command, input=cpp, capture_output=True, text=True)
    if result.returncode:
        raise ModelError(f"g++ failed for the CUDA emulator: {result.stderr.strip()[:2000]}")
