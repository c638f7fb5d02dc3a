"""Measure compiling, loading and running a model, each in a process of its own."""

from __future__ import annotations

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import psutil
from rich.table import Table

from apollo_tvm.build.memory import resident_bytes
from apollo_tvm.compiler.entries import compile
from apollo_tvm.frontend.onnx.file import load_onnx
from apollo_tvm.runtime.model import Model, load

RUNS, WORKERS = 3, 4
_served: list[Model] = []
STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Step:
    """Times leave out the imports. Memory is resident, and includes the interpreter."""

    seconds: float
    cpu_seconds: float
    interpreter_bytes: int
    peak_bytes: int
    running_bytes: int
    """After `RUNS` calls."""


def measure(
    path: Path,
    inputs: Mapping[str, np.ndarray],
    shapes: Mapping[str, Sequence[int]],
    threads: int | None,
    saved: Path,
) -> dict[str, Step]:
    """The model is compiled for `shapes`, with a cache that starts empty, called with `inputs`, and saved."""
    with tempfile.TemporaryDirectory() as folder:
        compiling = partial(compile, path, shapes=shapes, threads=threads, cache=Path(folder, "cache"))
        return {
            "cold compile": in_new_process(compiling, inputs, None),
            "cached compile": in_new_process(compiling, inputs, saved),
            "load": in_new_process(partial(load, saved, threads=threads), inputs, None),
        }


def workers_bytes(saved: Path, inputs: Mapping[str, np.ndarray], threads: int | None) -> int:
    """What `WORKERS` processes that load the file hold beside their interpreters, in all."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(WORKERS)]
        for pool in pools:  # a share is known only once all have started
            pool.submit(_own_share).result()
        idle = sum(pool.submit(_own_share).result() for pool in pools)
        for pool in pools:
            pool.submit(_serve, saved, inputs, threads).result()
        return sum(pool.submit(_own_share).result() for pool in pools) - idle


def _serve(saved: Path, inputs: Mapping[str, np.ndarray], threads: int | None) -> None:
    _served.append(model := load(saved, threads=threads))
    for _ in range(RUNS):
        model(**inputs)


def _own_share() -> int:
    return int(psutil.Process().memory_full_info().pss)


def weight_bytes(path: Path) -> int:
    graph = load_onnx(path).graph
    tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute if a.HasField("t"))]
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)


def table(steps: Mapping[str, Step], weights: int) -> Table:
    def memory(size: int) -> str:
        return f"{size / 1e6:.0f} MB" + (f" ({size / weights:.2f}×)" if weights else "")

    result = Table(
        "", "seconds", "CPU seconds", "interpreter", "peak", "running, less the interpreter",
        caption=f"× is a multiple of the weights, {weights / 1e6:.0f} MB",
    )  # fmt: skip
    for name, step in steps.items():
        times = f"{step.seconds:.2f}", f"{step.cpu_seconds:.2f}"
        running = memory(step.running_bytes - step.interpreter_bytes)
        result.add_row(
            name, *times, f"{step.interpreter_bytes / 1e6:.0f} MB", memory(step.peak_bytes), running
        )
    return result


def in_new_process(make: Callable[[], Model], inputs: Mapping[str, np.ndarray], save: Path | None) -> Step:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_step, make, inputs, save).result()


def _step(make: Callable[[], Model], inputs: Mapping[str, np.ndarray], save: Path | None) -> Step:
    interpreter, start, cpu_start = resident_bytes(), time.perf_counter(), _cpu_seconds()
    model = make()
    seconds, cpu_seconds = time.perf_counter() - start, _cpu_seconds() - cpu_start
    for _ in range(RUNS):
        model(**inputs)
    step = Step(seconds, cpu_seconds, interpreter, _peak_bytes(), resident_bytes())
    if save is not None:
        model.save(save)
    return step


def _cpu_seconds() -> float:
    """With those of the linker."""
    return sum(os.times()[:4])


def _peak_bytes() -> int:
    """Linux only. `getrusage` would report the parent's peak if that was higher."""
    return int(re.findall(r"VmHWM:\s*(\d+) kB", STATUS.read_text())[0]) << 10
