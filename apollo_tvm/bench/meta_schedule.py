"""Stock TVM, tuned by its own MetaSchedule on this CPU.

Its builder's processes take longer to import TVM's GPU intrinsics than they are given for a build.
So candidates are built and timed in this process, and those intrinsics are left out.
"""

from __future__ import annotations

import logging
import sys
import tempfile
import types
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder import BuilderResult, PyBuilder
from tvm.s_tir.meta_schedule.runner import PyRunner, PyRunnerFuture, RunnerResult
from tvm.target import Target

from apollo_tvm.runtime.threads import core_count, use_all_cores
from apollo_tvm.targets.cpu.target import CpuTarget

_OTHER_HARDWARE = ("cuda", "rocm", "hexagon", "riscv_cpu", "arm_cpu")


def tuned_by_meta_schedule(module: tvm.IRModule, trials: int) -> Any:
    for name in _OTHER_HARDWARE:
        sys.modules.setdefault(f"tvm.s_tir.tensor_intrin.{name}", types.ModuleType(name))
    target = Target({**CpuTarget.spec_of().export(), "num-cores": core_count()})
    with target:
        module = relax.get_pipeline("zero")(relax.transform.DecomposeOpsForInference()(module))
    kernels = max(len(module.functions) - 1, 1)
    built: dict[str, Any] = {}
    use_all_cores()
    logging.getLogger(ms.__name__).setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        database = ms.relax_integration.tune_relax(
            module,
            {},
            target,
            folder,
            trials,
            num_trials_per_iter=min(max(trials // (2 * kernels), 1), 64),  # so that every kernel gets some
            builder=_Builder(built),
            runner=_Runner(built),
            measure_callbacks=[ms.measure_callback.AddToDatabase(), ms.measure_callback.UpdateCostModel()],
            seed=0,
        )
        with target, database, tvm.transform.PassContext(opt_level=3):
            return tvm.compile(relax.transform.MetaScheduleApplyDatabase()(module), target)


@derived_object
class _Builder(PyBuilder):
    def __init__(self, built: dict[str, Any]) -> None:
        self.built = built

    def build(self, inputs: Sequence[Any]) -> list[BuilderResult]:
        with ThreadPoolExecutor(core_count()) as pool:
            return list(pool.map(self.build_one, inputs))

    def build_one(self, candidate: Any) -> BuilderResult:
        try:
            module = tvm.tirx.build(candidate.mod, candidate.target)
            module.get_function("main")  # LLVM emits machine code on first use
        except RuntimeError as error:
            return BuilderResult(None, str(error))
        self.built[str(id(module))] = module
        return BuilderResult(str(id(module)), None)


@derived_object
class _Finished(PyRunnerFuture):
    def __init__(self, seconds: Sequence[float]) -> None:
        self.seconds = list(seconds)

    def done(self) -> bool:
        return True

    def result(self) -> RunnerResult:
        return RunnerResult(self.seconds, None)


@derived_object
class _Runner(PyRunner):
    def __init__(self, built: dict[str, Any]) -> None:
        self.built = built

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        random = np.random.default_rng(0)
        tensors = [
            tvm.runtime.tensor(random.random(tuple(each.shape)).astype(str(each.dtype)))
            for each in (inputs[0].args_info if inputs else ())
        ]
        modules = (self.built.pop(each.artifact_path) for each in inputs)
        return [_Finished(m.time_evaluator("main", tvm.cpu(), 1, 3, 10)(*tensors).results) for m in modules]
