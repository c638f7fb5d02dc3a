"""Compile CUDA source with nvcc, without fast-math, and read what ptxas reports."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from apollo_tvm.errors import ModelError

_REPORT = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores.*\n"
    r".*Used (\d+) registers"
)


@dataclass(frozen=True)
class Resources:
    """What one thread of a kernel needs."""

    registers: int
    stack_bytes: int
    spilled_bytes: int


@dataclass(frozen=True)
class Compiled:
    fatbin: bytes
    """Machine code for the architecture, and PTX for later ones."""
    resources: dict[str, Resources]


def has_nvcc() -> bool:
    return shutil.which("nvcc") is not None


def version() -> str:
    return subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout if has_nvcc() else ""


@lru_cache(maxsize=512)
def compile_source(source: str, arch: str) -> Compiled:
    if not has_nvcc():
        raise ModelError("CUDA kernels are compiled with nvcc, which is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        command = ["nvcc", "-fatbin", f"-arch={arch}", "-Xptxas=-v", "-w", "kernel.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise ModelError(f"nvcc failed for {arch}: {result.stderr.strip()[:2000]}")
        reports = _REPORT.findall(result.stderr)
        return Compiled(
            Path(folder, "kernel.fatbin").read_bytes(),
            {name: Resources(int(used), int(stack), int(spill)) for name, stack, spill, used in reports},
        )
