"""Build every row with our three layers and with stock TVM, and put them in a folder with a runner."""

from __future__ import annotations

import importlib.metadata
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import apollo_tvm
from apollo_tvm.bench.workloads import bert
from apollo_tvm.build.entry import AddRelease
from apollo_tvm.errors import InputError
from apollo_tvm.export.runtime import copy_runtime, require_empty
from apollo_tvm.runtime.library import compiling_with
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.target import cuda_sources
from apollo_tvm.targets.target import Target
from devtools.bundle import cores
from devtools.bundle.checks import Call, write_check
from devtools.bundle.manifest import LAYERS, STOCK, Manifest, Module, one_line
from devtools.bundle.rows import ROWS, TF32
from devtools.bundle.stock import fatbin_path
from devtools.case_graphs import CASES, in_float64, read_case

_SHARED_SOURCES = "bench/arrays.py", "bench/workloads.py"
_PLANNED_CORES, _CPUS = 16, ("haswell", "skylake-avx512")
_DECODER = """<ir_version: 10, opset_import: ["" : 21]>
decoder (float[1, n, 32] x, float[32, 96] w, float[1, p, 32] past_k, float[1, p, 32] past_v)
    => (float[1, n, 32] y, float[1, t, 32] present_k, float[1, t, 32] present_v) {
  all = MatMul(x, w)  q, k, v = Split<axis = 2, num_outputs = 3>(all)
  present_k = Concat<axis = 1>(past_k, k)  present_v = Concat<axis = 1>(past_v, v)
  keys = Transpose<perm = [0, 2, 1]>(present_k)  scores = MatMul(q, keys)
  weights = Softmax(scores)  mixed = MatMul(weights, present_v)  y = Add(mixed, x)
}"""
_ENTRY = """from devtools.bundle.runner import main

if __name__ == "__main__":
    main()
"""


def pack(folder: Path, target: Target, rows: Sequence[str], announce: Callable[[str], None]) -> None:
    """The runner and the rows. `add_checks`, `add_cpu_rows` and `add_tvm_ffi` complete it."""
    if unknown := [row for row in rows if row not in ROWS]:
        raise InputError(f"unknown workload {unknown[0]!r}; choose from {', '.join(ROWS)}")
    require_empty(folder)
    (folder / "modules").mkdir(parents=True)
    _copy_runner(folder)
    modules: dict[str, dict[str, Module]] = {}
    for row in rows:
        announce(f"building {row}")
        model, modules[row] = ROWS[row]().to_onnx(), {}
        for engine, layers in LAYERS.items():
            ours = apollo_tvm.compile(model, None, target.spec, layers, tf32=row == TF32)
            ours.save(folder / (file := f"modules/{row}.{layers}.apollo"))
            modules[row][engine] = Module(file, len(ours.plan.kernels))
        try:
            modules[row][STOCK] = Module(
                file := f"modules/{row}.so", _save_stock(model, target, folder / file)
            )
        except Exception as error:  # a result of the comparison
            modules[row][STOCK] = Module(failure=one_line(error))
            announce(f"stock failed on {row}: {one_line(error)}")
    Manifest(target.machine.gpu, modules).write(folder)


def add_checks(folder: Path, target: Target, cases: Sequence[Path] = CASES) -> None:
    """The cases, an encoder of one layer, and a decoder's prompt and steps."""
    build, encoder = partial(apollo_tvm.compile, target=target.spec), bert(1, 24, 64, words=50)
    for path in cases:
        model, call = read_case(path)
        write_check(folder, path.stem, build(model), [call])
    write_check(
        folder,
        "encoder",
        build(encoder.to_onnx()),
        [Call(encoder.inputs, encoder.reference(), ["float32"], 1e-4)],
    )
    decoder, random, calls = onnx.parser.parse_model(_DECODER), np.random.default_rng(0), []
    w, past = random.normal(0, 0.2, (32, 96)).astype("float32"), [np.zeros((1, 0, 32), "float32")] * 2
    for length in (5, 1, 1):
        inputs = {"x": random.normal(size=(1, length, 32)).astype("float32"), "w": w}
        y, *past = in_float64(decoder, inputs | dict(zip(("past_k", "past_v"), past, strict=True)))
        calls.append(Call(inputs, [y], ["float32"], 1e-4))
    write_check(folder, "decoder", build(decoder, state={"past_*": "present_*"}), calls, has_state=True)


def add_cpu_rows(folder: Path, rows: Sequence[str]) -> None:
    """For x86-64, which those machines are."""
    (folder / cores.FOLDER).mkdir()
    for row in rows:
        model = apollo_tvm.compile(
            ROWS[row]().to_onnx(), None, list(map(CpuTarget.spec_of, _CPUS)), threads=_PLANNED_CORES
        )
        model.save(folder / cores.FOLDER / f"{row}.apollo")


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


def _save_stock(model: onnx.ModelProto, target: Target, library: Path) -> int:
    """Returns its kernels. It is given sm_90 for sm_90a, on which dlight would use no tensor cores."""
    arch = (target.machine.gpu or "").rstrip("a")
    spec = target.spec_of(arch) if arch else target.spec
    module = relax.get_default_pipeline(spec)(AddRelease()(from_onnx(model)))
    calls = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    kernels = sum(isinstance(getattr(call, "op", None), tvm.ir.GlobalVar) for call in calls)

    def as_stock(source: str) -> bytes:
        return nvrtc.compile_source(source, arch, ("--use_fast_math",)).fatbin

    with compiling_with(as_stock):
        built = tvm.compile(module, spec, relax_pipeline=None)
    built.export_library(str(library))
    for source in cuda_sources(built.mod):
        fatbin_path(library, source).write_bytes(as_stock(source))
    return kernels


def _copy_runner(folder: Path) -> None:
    here, package = Path(__file__), Path(apollo_tvm.__file__).parent
    copy_runtime(folder, with_ffi=False)
    files = dict.fromkeys((package / name for name in _SHARED_SOURCES), package.parent)
    for path, root in (
        files | {path: here.parents[2] for path in here.parent.glob("*.py") if path != here}
    ).items():
        copy = folder / path.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (folder / "devtools" / "__init__.py").touch()
    (folder / "run.py").write_text(_ENTRY, encoding="utf-8")
