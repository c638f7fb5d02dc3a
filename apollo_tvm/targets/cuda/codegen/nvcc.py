"""Compile CUDA source with nvcc, without fast-math, and read what ptxas reports."""

from __future__ import annotations

import os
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


def _program() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (home and shutil.which("nvcc", path=Path(home, "bin"))) or shutil.which("nvcc")


def has_nvcc() -> bool:
    return _program() is not None


def version() -> str:
    return _version_of(_program()) if has_nvcc() else ""


@lru_cache
def _version_of(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


def compile_at_best(source: str, arch: str) -> Compiled:
    """ptxas spills by choice to fit more blocks on a multiprocessor, unless it is told that one will do."""
    compiled = compile_source(source, arch)
    if not any(used.spilled_bytes for used in compiled.resources.values()):
        return compiled
    return compile_source(re.sub(r"(__launch_bounds__\(\d+)\)", r"\1, 1)", source), arch)


@lru_cache(maxsize=512)
def compile_source(source: str, arch: str) -> Compiled:
    if not has_nvcc():
        raise ModelError("CUDA kernels are compiled with nvcc, which is not on the PATH, nor under CUDA_HOME")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
        command = [str(_program()), "-fatbin", f"-arch={arch}", "-Xptxas=-v", "-w", "kernel.cu"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise ModelError(f"nvcc failed for {arch}: {result.stderr.strip()[:2000]}")
        reports = _REPORT.findall(result.stderr)
        return Compiled(
            Path(folder, "kernel.fatbin").read_bytes(),
            {name: Resources(int(used), int(stack), int(spill)) for name, stack, spill, used in reports},
        )
