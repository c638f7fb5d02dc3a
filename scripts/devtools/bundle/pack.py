"""Build every row with our three layers and with stock TVM, and put them in a folder with a runner."""

from __future__ import annotations

import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import apollo_tvm
from apollo_tvm.build.entry import AddRelease
from apollo_tvm.build.program import build_executable
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.errors import InputError
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.runtime.virtual_machine import RELEASE
from apollo_tvm.targets.cuda.target import cuda_sources
from apollo_tvm.targets.target import Target
from devtools.bundle.fatbins import fatbin
from devtools.bundle.manifest import LAYERS, RUNTIME_FOLDER, STOCK, Manifest, Module, one_line
from devtools.bundle.rows import ROWS, TF32

_SHARED_SOURCES = ("errors.py", "bench/arrays.py", "bench/workloads.py", "targets/cuda/codegen/nvrtc.py")
_LIBRARIES = ("libtvm_runtime.so", "libtvm_runtime_cuda.so")
_ENTRY = """from devtools.bundle.runner import main

if __name__ == "__main__":
    main()
"""


def pack(folder: Path, target: Target, rows: Sequence[str], announce: Callable[[str], None]) -> None:
    """Everything but tvm-ffi, which depends on the other machine's Python."""
    if unknown := [row for row in rows if row not in ROWS]:
        raise InputError(f"unknown workload {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in the way: name a new or empty folder")
    (folder / "modules").mkdir(parents=True)
    _copy_runner(folder)
    arch = target.machine.gpu
    modules: dict[str, dict[str, Module]] = {}
    sources: set[tuple[str, bool]] = set()
    for row in rows:
        announce(f"building {row}")
        model, modules[row] = ROWS[row]().to_onnx(), {}
        for engine in (*LAYERS, STOCK):
            try:
                built, kernels = (
                    _stock(model, target.spec)
                    if engine == STOCK
                    else _ours(model, target, engine, row == TF32)
                )
            except Exception as error:
                if engine != STOCK:
                    raise
                modules[row][engine] = Module(failure=one_line(error))  # a result of the comparison
                announce(f"stock failed on {row}: {one_line(error)}")
                continue
            file = f"modules/{row}.{engine.replace('=', '')}.so"
            built.export_library(str(folder / file))
            modules[row][engine] = Module(file, kernels)
            sources |= {(source, engine == STOCK) for source in cuda_sources(built.mod)}
    if arch:
        announce(f"compiling {len(sources)} CUDA sources")
        with ThreadPoolExecutor(core_count()) as pool:
            list(pool.map(lambda each: fatbin(folder, each[0], arch, each[1]), sources))
    Manifest(arch, RELEASE, modules).write(folder)


def add_tvm_ffi(folder: Path, python_version: str) -> None:
    wanted = f"apache-tvm-ffi=={importlib.metadata.version('apache-tvm-ffi')}"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--disable-pip-version-check",
        "--no-compile",
    ]
    foreign = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}", f"--target={folder}"]
    subprocess.run([*install, *foreign, wanted], check=True)


def _ours(model: onnx.ModelProto, target: Target, engine: str, tf32: bool) -> tuple[Any, int]:
    """Without CUDA graphs of its own: the runner captures the whole call, as it does for the others."""
    options = Options(LAYERS[engine], tf32=tf32)
    target = target.of(target.spec, options) if tf32 else target
    fused = fuse(to_relax(model)[0], target, options)
    return build_executable(fused, target), len(Plan.of(fused).kernels)


def _stock(model: onnx.ModelProto, target: tvm.target.Target) -> tuple[Any, int]:
    module = relax.get_default_pipeline(target)(AddRelease()(from_onnx(model)))
    calls = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    kernels = sum(isinstance(getattr(call, "op", None), tvm.ir.GlobalVar) for call in calls)
    return tvm.compile(module, target, relax_pipeline=None), kernels


def _copy_runner(folder: Path) -> None:
    """The copied packages have no `__init__.py` of ours, since some import the compiler."""
    here, package = Path(__file__), Path(apollo_tvm.__file__).parent
    runner = [(path, here.parents[2]) for path in here.parent.glob("*.py") if path != here]
    for path, root in (*runner, *((package / name, package.parent) for name in _SHARED_SOURCES)):
        copy = folder / path.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    for name in ("apollo_tvm", "devtools"):
        (folder / name / "__init__.py").touch()
    (folder / "run.py").write_text(_ENTRY, encoding="utf-8")
    (folder / RUNTIME_FOLDER).mkdir()
    for name in _LIBRARIES:
        shutil.copyfile(Path(tvm.__file__).parent / "lib" / name, folder / RUNTIME_FOLDER / name)
