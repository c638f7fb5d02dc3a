"""Requests of mixed shapes, some bad, each on a thread of its own, in workers forked after a call."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import apollo_tvm

WORDS, WIDTH = 500, 128
WORKERS, IN_FLIGHT, QUIET_RATE = 2, 2, 10
GROWTH_BYTES = 8 << 20  # of a worker, after the first fifth of its requests
Request = tuple[np.ndarray, np.ndarray | None]
"""The tokens and the right answer; None if they must be refused."""


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    seconds: float = 0
    cpu_seconds: float = 0
    threads: int = 0
    grown_bytes: int = 0


def write_model(folder: Path) -> list[Request]:
    """An encoder with an open batch and length, for each engine; and the requests to draw from."""
    import onnx

    from apollo_tvm.bench.tracing import trace
    from apollo_tvm.bench.workloads import Workload

    def encode(f: Any, ids: Any, table: Any, query: Any, up: Any, down: Any, scale: Any) -> list[Any]:
        x = f.layer_norm(table[ids], scale, scale)
        x = x + f.softmax(x @ query @ f.transpose(x, (0, 2, 1))) @ x
        return [f.layer_norm(f.gelu(x @ up) @ down + x, scale, scale)]

    random = np.random.default_rng(0)
    shapes = (WORDS, WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH), (WIDTH,)
    weights = [random.standard_normal(shape, np.float32) / 8 for shape in shapes]
    good = [random.integers(WORDS, size=random.integers(1, (5, 129))) for _ in range(95)]
    model = trace(lambda g, ids: Workload(encode, {}, weights).bound(g.functions())(ids), {"ids": good[0]})
    del model.graph.value_info[:]
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param, each.type.tensor_type.shape.dim[1].dim_param = "bl"
    onnx.save(model, folder / "model.onnx")
    apollo_tvm.compile(model).save(folder / "model.apollo")
    bad = [good[0] + WORDS, good[1] - 2 * WORDS - 1, good[2].astype(float), good[3][0], good[4][None]]
    return [
        *((x, Workload(encode, {"ids": x}, weights).reference()[0]) for x in good),
        *((x, None) for x in bad),
    ]


def _opened(engine: str, folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    if engine == "apollo":
        return apollo_tvm.load(folder / "model.apollo")
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return lambda ids: session.run(None, {"ids": ids})[0]


def _serve(
    call: Callable[..., Any], requests: Sequence[Request], count: int, rate: int | None, seed: int
) -> Tally:
    tally, free, me = Tally(), threading.Semaphore(IN_FLIGHT), psutil.Process()

    def answer(ids: np.ndarray, want: np.ndarray | None, arrived: float) -> None:
        try:
            got = call(ids)
            tally.latencies.append(time.perf_counter() - arrived)
            if want is None or got.shape != want.shape or not abs(got - want).max() < 1e-4:
                tally.faults.append(f"a wrong answer for {ids.dtype} {ids.shape}")
        except Exception as error:  # any is a result of the test
            is_clear = isinstance(error, apollo_tvm.InputError) or not isinstance(call, apollo_tvm.Model)
            if want is not None or not is_clear:
                tally.faults.append(repr(error))
        finally:
            free.release()

    start, cpu, warm = time.perf_counter(), time.process_time(), 0
    for number, which in enumerate(np.random.default_rng(seed).integers(len(requests), size=count)):
        warm = me.memory_info().rss if number == count // 5 else warm
        if rate:
            time.sleep(max(start + number / rate - time.perf_counter(), 0))
        free.acquire()
        threading.Thread(target=answer, args=(*requests[which], time.perf_counter())).start()
    for _ in range(IN_FLIGHT):
        free.acquire()
    tally.seconds, tally.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu
    time.sleep(0.1)
    tally.threads, tally.grown_bytes = me.num_threads(), me.memory_info().rss - warm
    return tally


def _load(
    engine: str, folder: Path, requests: Sequence[Request], count: int, workers: int, rate: int | None
) -> list[Tally]:
    """ONNX Runtime's pool does not survive a fork, so each of its workers opens a session of its own."""
    context = multiprocessing.get_context("fork")
    tallies, ready = context.SimpleQueue(), context.Barrier(workers)
    preloaded = _opened(engine, folder) if engine == "apollo" else None
    if preloaded:
        preloaded(requests[0][0])

    def work(seed: int) -> None:
        call = preloaded or _opened(engine, folder)
        for ids, _ in requests:  # the first error, too, takes memory once
            with contextlib.suppress(Exception):
                call(ids)
        ready.wait()
        tallies.put(_serve(call, requests, count // workers, rate, seed))

    for seed in range(workers):
        context.Process(target=work, args=(seed,)).start()
    return [tallies.get() for _ in range(workers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--quiet-seconds", type=float, default=30, help=f"at {QUIET_RATE} requests a second")
    parser.add_argument(
        "--engines", nargs="+", default=["apollo", "onnxruntime"], choices=["apollo", "onnxruntime"]
    )
    given, faults = parser.parse_args(), []
    loads = [(given.requests, WORKERS, None), (int(given.quiet_seconds * QUIET_RATE), 1, QUIET_RATE)]
    with tempfile.TemporaryDirectory() as name:
        requests = [
            (ids, want if want is None else want.astype("f")) for ids, want in write_model(Path(name))
        ]
        for load, engine in ((load, engine) for load in loads for engine in given.engines):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                tallies = fresh.submit(_load, engine, Path(name), requests, *load).result()
            count, threads, grown = (
                load[0],
                max(t.threads for t in tallies),
                max(t.grown_bytes for t in tallies),
            )
            slow = np.percentile([each for t in tallies for each in t.latencies], 99)
            print(
                f"{engine}: {count} requests, {count / max(t.seconds for t in tallies):.0f} a second, "
                f"99% within {slow * 1e3:.1f} ms, "
                f"{sum(t.cpu_seconds for t in tallies) / count * 1e3:.2f} ms of CPU each; "
                f"a worker ends with {threads} threads, and grew by {grown / 1e6:.1f} MB",
                flush=True,
            )
            if engine == "apollo":
                faults += [fault for t in tallies for fault in t.faults]
                faults += ["threads or memory grew"] * (
                    threads > (psutil.cpu_count() or 1) + 1 or grown > GROWTH_BYTES
                )
    sys.exit(f"{len(faults)} faults, such as: {faults[0]}" if faults else 0)
