"""Check and time every engine on every row of this bundle."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import multiprocessing
import platform
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from devtools.bundle.checks import run_checks
from devtools.bundle.cores import seconds_by_cores
from devtools.bundle.manifest import Manifest, Module
from devtools.bundle.report import ENGINES, Report, Result, Row
from devtools.bundle.timing import copy_bytes_per_second
from devtools.bundle.worker import Worker

FOLDER = Path(__file__).resolve().parents[2]
PREPARE_SECONDS, TIME_SECONDS = 120, 45
LEAST_ROW_SECONDS = 15


def main() -> None:
    manifest = Manifest.read(FOLDER)
    installed = [engine for engine in ENGINES if engine != "xla" or importlib.util.find_spec("jax")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(manifest.rows), default=list(manifest.rows))
    parser.add_argument("--engines", nargs="+", choices=installed, default=installed)
    parser.add_argument("--json", type=Path, required=True, help="rewritten after every row")
    parser.add_argument("--seconds", type=float, default=440, help="stop after this long")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if manifest.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: this bundle was packed for CUDA, and PyTorch finds no CUDA GPU")
    if options.json.is_dir() or not options.json.parent.is_dir():
        sys.exit(f"error: cannot write {options.json}")
    rows, engines = (list(dict.fromkeys(names)) for names in (options.rows, options.engines))
    report = Report(_machine(manifest), copy_bytes_per_second(manifest.device), not_reached=rows.copy())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # a trap ruins its process
        report.checks = apart.submit(run_checks, FOLDER).result()
    report.cpu_seconds = seconds_by_cores(FOLDER)
    report.write(options.json)
    workers: dict[str, Worker] = {}
    try:
        for row in rows:
            if deadline - time.monotonic() < LEAST_ROW_SECONDS:
                break
            print(f"{row} ({deadline - time.monotonic():.0f} s left)", file=sys.stderr, flush=True)
            report.rows[row] = _measure(row, manifest.rows[row], engines, workers, deadline)
            report.not_reached.remove(row)
            report.write(options.json)
    finally:
        for worker in workers.values():
            worker.hang_up()
        for worker in workers.values():
            worker.end()
    print(report.table())
    sys.exit(int(report.ours_failed or not report.rows))


def _measure(
    row: str, modules: dict[str, Module], engines: Sequence[str], workers: dict[str, Worker], deadline: float
) -> Row:
    """Engines compile side by side, and are timed one at a time."""
    built = {engine: modules.get(engine, Module()) for engine in engines}
    results = {engine: Result(failure=module.failure) for engine, module in built.items()}
    running = [engine for engine in engines if not built[engine].failure]
    for engine in running:
        if engine in workers and not workers[engine].usable:
            workers.pop(engine).end()
        if engine not in workers:
            workers[engine] = Worker(FOLDER, engine)
        workers[engine].prepare(row)
    # A slow compiler must leave the others time to be measured.
    prepared_by = min(time.monotonic() + PREPARE_SECONDS, deadline - LEAST_ROW_SECONDS / 2)
    results |= {engine: workers[engine].receive(prepared_by) for engine in running}
    for engine in running:
        if not results[engine].failure:
            workers[engine].time()
            results[engine] = workers[engine].receive(min(time.monotonic() + TIME_SECONDS, deadline))
    return {engine: replace(result, kernels=built[engine].kernels) for engine, result in results.items()}


def _machine(manifest: Manifest) -> dict[str, str]:
    packages = [name for name in ("torch", "triton", "jax") if importlib.util.find_spec(name)]
    return {
        "device": torch.cuda.get_device_name() if manifest.arch else f"{platform.machine()} CPU",
        "packed_for": manifest.arch or "cpu",
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }
