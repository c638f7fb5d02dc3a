"""The cache's keys: a hash of everything that compiled code depends on."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import tvm
import tvm_ffi
from tvm import tirx

import relay_passes
from apollo_tvm.frontend.digest import digest
from apollo_tvm.options import Options
from apollo_tvm.targets.target import Target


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


def model_key(source: bytes, target: Target, options: Options) -> str:
    """Whatever else comes to steer the planner belongs in this list."""
    context = str(tvm.transform.PassContext.current())  # TVM's own passes obey the caller's
    return digest(
        [
            COMPILER,
            source,
            *target.fingerprint(),
            repr((options.layers, options.tuning, options.measure, options.weights)),
            context,
        ]
    )


def kernel_key(function: tirx.PrimFunc, target: Target) -> str:
    """The function is already scheduled, so nothing that steers the planner matters."""
    return digest([COMPILER, tvm.ir.save_json(function.without_attr("global_symbol")), str(target.spec)])
