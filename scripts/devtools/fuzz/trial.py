"""Compile and run one case in this process, and judge its results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import onnx
from tvm.target import Target, codegen

import apollo_tvm
from apollo_tvm.targets.cpu import hardware as cpu
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.targets.cuda import hardware as cuda
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.emulator import emulate
from devtools.fuzz.bounded import Bounded
from devtools.fuzz.case import Case, Setup
from devtools.fuzz.findings import WRONG, Failure
from devtools.fuzz.reference import evaluate

Build = Callable[[onnx.ModelProto, Setup], Callable[..., Any]]
CPU_FEATURES = {"haswell": "avx2", "x86-64-v2": "sse4.2"}
TINY_CPU: dict[str, Any] = {
    "l1_bytes": 2 << 10,
    "l2_bytes": 64 << 10,
    "rates": cpu.Rates(launches=3e7),
    "tile_elements": 100,
}
TINY_GPU: dict[str, Any] = {"multiprocessors": 3, "shared_bytes": 48 << 10}


def older_cpu(name: str) -> Target:
    """A target with narrower vectors that this machine can run; else this machine itself."""
    host = CpuTarget.spec_of()
    usable = name in CPU_FEATURES and codegen.target_has_features(CPU_FEATURES[name], host)
    return Target({"kind": "llvm", "mcpu": name}) if usable else host


def build(model: onnx.ModelProto, setup: Setup) -> Callable[..., Any]:
    def described_cpu(target: Target) -> cpu.Cpu:
        return replace(cpu.describe(target), cores=setup.cores, **(TINY_CPU if setup.tiny else {}))

    def described_gpu(arch: str) -> cuda.Gpu:
        return replace(cuda.describe(arch), **(TINY_GPU if setup.tiny else {}))

    if setup.back_end == "cpu":
        with mock.patch("apollo_tvm.targets.cpu.target.describe", described_cpu):
            return apollo_tvm.compile(model, target=older_cpu(setup.arch), layers=setup.layers, cache=False)
    with (
        mock.patch("apollo_tvm.targets.cuda.target.describe", described_gpu),
        # Asking ptxas about spills would take most of the time.
        mock.patch("apollo_tvm.targets.cuda.codegen.nvrtc.is_installed", lambda: False),
    ):
        target = CudaTarget.spec_of(setup.arch or "sm_90a")
        return emulate(model, target=target, layers=setup.layers, atomics=setup.atomics)


def attempt(case: Case, build: Build = build) -> Failure | None:
    try:
        model = build(case.model, case.setup)
        results = [model(**run) for run in case.runs]
    except Exception as error:  # any exception is a finding, and is reported
        return Failure.of(error)
    for number, (run, result) in enumerate(zip(case.runs, results, strict=True)):
        tensors = evaluate(case.model, run)
        arrays = result if isinstance(result, tuple) else (result,)
        for output, got in zip(case.model.graph.output, arrays, strict=True):
            if difference := _difference(np.asarray(got), tensors[output.name]):
                return Failure(WRONG, f"run {number}: {output.name} {difference}")
    return None


def _difference(got: np.ndarray, want: Bounded) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.value.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.value.shape)}"
    wrong = want.rejects(got)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    first = f"{list(at)} is {got[at]}, not {want.value[at]:.9g} ± {want.error[at]:.2g}"
    return f"is wrong in {wrong.sum()} of {wrong.size} elements: {first}"
