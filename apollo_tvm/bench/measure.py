"""Time engines side by side: each in its own process, taking turns, with results checked first."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import numpy as np
import psutil

from apollo_tvm.bench.engines import ENGINES, LIMIT, Job

PAUSE_SECONDS = 0.05
WARM_UP_SECONDS = 0.1
EXIT_SECONDS = 5
TOLERANCE = 1e-4  # of the largest expected value


@dataclass
class Measurement:
    compile_seconds: float = 0
    """Until the first result, since some engines compile lazily."""
    rounds: list[float] = field(default_factory=list)
    kernels: int | None = None
    error: float | None = None
    failure: str | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and not self.failure else None


def measure(
    job: Job,
    engines: Sequence[str],
    expected: Sequence[np.ndarray],
    rounds: int,
    seconds: float,
    announce: Callable[[str], None],
) -> dict[str, Measurement]:
    context = multiprocessing.get_context("spawn")
    results = {name: Measurement() for name in engines}
    processes = []
    workers: dict[str, tuple[Connection, psutil.Process]] = {}
    try:
        for name, result in results.items():
            announce(f"compiling with {name}")
            ours, theirs = context.Pipe()
            processes.append(context.Process(target=_serve, args=(name, job, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
            outputs = _receive(ours, result)
            if outputs is not None:
                result.compile_seconds, result.kernels = outputs.pop()
                if name != LIMIT:
                    check_outputs(outputs, expected, result)
                workers[name] = ours, psutil.Process(processes[-1].pid)
                workers[name][1].suspend()  # an idle thread pool spins, which would slow the others
        for number in range(rounds):
            announce(f"timing, round {number + 1} of {rounds}")
            for name, (connection, process) in workers.items():
                if not results[name].failure:
                    time.sleep(PAUSE_SECONDS)
                    process.resume()
                    connection.send(seconds)
                    results[name].rounds += _receive(connection, results[name]) or []
                    process.suspend()
    finally:
        for connection, process in workers.values():
            connection.close()
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        for child in processes:
            child.join(EXIT_SECONDS)
            child.kill()
    return results


def _receive(connection: Connection, result: Measurement) -> list | None:
    try:
        message = connection.recv()
    except EOFError:
        message = "crashed"
    if isinstance(message, str):
        result.failure = message
        return None
    return list(message)


def check_outputs(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], result: Measurement) -> None:
    if [np.shape(output) for output in outputs] != [np.shape(wanted) for wanted in expected]:
        result.failure = "wrong shapes"
        return
    result.error = 0.0
    for output, wanted in zip(outputs, expected, strict=True):
        allowed = max(TOLERANCE, 8 * float(np.finfo(output.dtype).eps)) if output.dtype.kind == "f" else 0
        got, want = np.asarray(output, float), np.asarray(wanted, float)
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        error = float(np.nan_to_num(np.abs(got[differs] - want[differs]), nan=np.inf).max(initial=0))
        result.error = max(result.error, error)
        if error > allowed * max(np.abs(want[np.isfinite(want)]).max(initial=0), 1):
            result.failure = f"wrong by {error:.2g}"


def _serve(name: str, job: Job, connection: Connection) -> None:
    warnings.simplefilter("ignore")
    try:
        start = time.perf_counter()
        built = ENGINES[name].build(job)
        outputs = built.outputs()
        took = time.perf_counter() - start
    except Exception as error:  # an engine's failure is a result of the comparison
        connection.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        return
    connection.send([*outputs, (took, built.kernels)])
    del outputs
    while (seconds := _next_turn(connection)) is not None:
        _times(built.run, min(WARM_UP_SECONDS, seconds))
        connection.send([statistics.median(_times(built.run, seconds))])


def _next_turn(connection: Connection) -> float | None:
    try:
        return float(connection.recv())
    except EOFError:
        return None


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while not times or (len(times) < 2000 and sum(times) < seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
