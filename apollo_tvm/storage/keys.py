"""The cache's keys: a hash of everything that compiled code depends on."""

from __future__ import annotations

import hashlib
import platform
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

import relay_passes
from apollo_tvm.codegen.cuda.nvcc import has_nvcc
from apollo_tvm.cost.records import Tuning
from apollo_tvm.hardware import Hardware
from apollo_tvm.runtime.machine import Machine


def digest(parts: Iterable[bytes | str]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return whole.hexdigest()


def package_files(package: Path) -> Iterator[bytes | str]:
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and "__pycache__" not in name.parts:
            yield from (name.as_posix(), path.read_bytes())


# Taken on import: a file that is edited later is not the code that runs.
COMPILER = digest(
    [
        *package_files(Path(__file__).parents[1]),
        *package_files(Path(relay_passes.__file__).parent),
        *(library.__version__ for library in (tvm, tvm_ffi, onnx, np, ml_dtypes)),
        tvm.target.codegen.llvm_get_system_triple(),
        *platform.libc_ver(),
    ]
)


def model_key(
    source: bytes, target: Target, hardware: Hardware, layers: int, tuning: Tuning | None = None
) -> str:
    """Whatever else comes to steer the planner belongs in this list."""
    return digest(
        [
            COMPILER,
            source,
            str(target),
            repr(Machine.of(target)),
            repr(hardware),
            str(layers),
            repr(tuning),
            str(tvm.transform.PassContext.current()),  # TVM's own passes obey the caller's
            _nvcc_version() if target.kind.name == "cuda" else "",
        ]
    )


def kernel_key(function: tirx.PrimFunc, target: Target) -> str:
    """The function is already scheduled, so nothing that steers the planner matters."""
    return digest([COMPILER, tvm.ir.save_json(function.without_attr("global_symbol")), str(target)])


def _nvcc_version() -> bytes:
    return subprocess.run(["nvcc", "--version"], capture_output=True).stdout if has_nvcc() else b""
