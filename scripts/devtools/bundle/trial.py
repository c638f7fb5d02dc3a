"""One engine on one row: check it against float64, then time it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from devtools.bundle import timing
from devtools.bundle.engines import in_torch, prepare
from devtools.bundle.manifest import Manifest
from devtools.bundle.report import Result
from devtools.bundle.rows import ROWS, TF32

TOLERANCE, TOLERANCE_OF_TEN_BITS = 1e-4, 2e-3  # of the largest expected value


class Trial:
    """Making one compiles and checks. Both steps fill in `result` as they go."""

    def __init__(self, folder: Path, row: str, engine: str, result: Result) -> None:
        workload = ROWS[row]()
        self._result, self._device = result, Manifest.read(folder).device
        torch.cuda.empty_cache()  # the engines' processes share the GPU's memory
        function, inputs = in_torch(workload, self._device, torch.float64)
        self._expected = function(*inputs)
        self._dtype = torch.from_numpy(list(workload.inputs.values())[-1]).dtype
        self._tolerance = TOLERANCE_OF_TEN_BITS if row == TF32 or self._dtype.itemsize == 2 else TOLERANCE
        if not self._dtype.is_floating_point:
            self._dtype, self._tolerance = torch.int32, 0
        read = sum(array.nbytes for array in (*workload.inputs.values(), *workload.weights))
        result.bytes_moved = read + sum(self._dtype.itemsize * each.numel() for each in self._expected)
        self._engine = prepare(folder, row, engine, workload)
        self._check(self._engine.tensors(self._engine.call()))

    def time(self) -> None:
        result = self._result
        result.call_seconds = timing.call_seconds(self._engine, self._device)
        if self._device == "cpu":
            result.seconds, result.method = result.call_seconds, "host clock"
        elif self._engine.wait:
            result.seconds, result.method = timing.traced_seconds(self._engine), "kernel trace"
        else:
            seconds, replayed = timing.replay_seconds(self._engine)
            self._check(replayed)  # a launch that escaped the graph would look fast
            result.seconds, result.method = None if result.failure else seconds, "graph replay"

    def _check(self, outputs: Sequence[torch.Tensor]) -> None:
        if [(x.shape, x.dtype) for x in outputs] != [(x.shape, self._dtype) for x in self._expected]:
            self._result.failure = "wrong shapes or types"
            return
        errors = [
            float((output - wanted).abs_().max() / wanted.abs().max().clamp(min=1))
            for output, wanted in zip(outputs, self._expected, strict=True)
        ]
        if not all(map(math.isfinite, errors)):
            self._result.failure = "wrong: not finite"
            return
        self._result.error = max(self._result.error or 0, *errors)
        if self._result.error > self._tolerance:
            self._result.failure = f"wrong by {self._result.error:.2g}"
