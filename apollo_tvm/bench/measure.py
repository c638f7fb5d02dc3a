"""Time engines side by side: each in its own process, taking turns, with results checked first."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import numpy as np
import psutil

from apollo_tvm.bench.engines import ENGINES, LIMIT, OURS, Built, Job

PAUSE_SECONDS = 0.05
WARM_UP_SECONDS = 0.1
EXIT_SECONDS = 5
FARTHEST = 1.5  # from the float32 original, in units of ONNX Runtime's distance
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


class Workers:
    """One process for each engine. It serves one job after another, since an import takes seconds."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._running: dict[str, tuple[Connection, BaseProcess]] = {}

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        for connection, process in self._running.values():
            connection.close()
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(process.pid).resume()
        for _connection, process in self._running.values():
            process.join(EXIT_SECONDS)
            process.kill()

    def measure(
        self,
        job: Job,
        engines: Sequence[str],
        expected: Sequence[np.ndarray],
        rounds: int,
        seconds: float,
        announce: Callable[[str], None],
    ) -> dict[str, Measurement]:
        results = {name: Measurement() for name in engines}
        for name, result in results.items():
            announce(f"compiling with {name}")
            if (outputs := self._ask(name, job, result)) is not None:
                result.compile_seconds, result.kernels = outputs.pop()
                if job.is_approximate:
                    result.error = distance(outputs, expected)
                elif name != LIMIT:
                    check_outputs(outputs, expected, result)
        ours, theirs = (results[name].error if name in results else None for name in (OURS, "onnxruntime"))
        if (
            job.is_approximate
            and ours is not None
            and not ours <= FARTHEST * (theirs or math.inf) + TOLERANCE
        ):
            results[
                OURS
            ].failure = (
                f"{ours:.2g} from the float32 original, where ONNX Runtime is {theirs or math.nan:.2g}"
            )
        for number in range(rounds):
            announce(f"timing, round {number + 1} of {rounds}")
            for name, result in results.items():
                if not result.failure:
                    time.sleep(min(PAUSE_SECONDS, seconds))
                    result.rounds += self._ask(name, seconds, result) or []
        return results

    def _ask(self, name: str, request: Job | float, result: Measurement) -> list | None:
        """A worker is suspended between requests: an idle thread pool spins, which would slow the others."""
        if name not in self._running:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            self._running[name] = (
                ours,
                context.Process(target=_serve, args=(name, self._environment, theirs), daemon=True),
            )
            self._running[name][1].start()
            theirs.close()
        connection, child = self._running[name]
        process = psutil.Process(child.pid)
        process.resume()
        connection.send(request)
        try:
            answer = connection.recv()
        except (EOFError, ConnectionError):
            del self._running[name]
            child.join(EXIT_SECONDS)
            result.failure = "crashed"
            return None
        process.suspend()
        if isinstance(answer, str):
            result.failure = answer
            return None
        return list(answer)


def distance(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The root mean square of the error, over that of the float32 original's results."""
    got, want = (
        np.concatenate([np.ravel(each) for each in arrays]).astype(float) for arrays in (outputs, expected)
    )
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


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


def _serve(name: str, environment: Mapping[str, str], connection: Connection) -> None:
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    built = None
    while (request := _next_request(connection)) is not None:
        if isinstance(request, Job):
            built = None  # its memory goes before the next is made
            built = _build(name, request, connection)
        elif built:
            _times(built.run, min(WARM_UP_SECONDS, request))
            connection.send([statistics.median(_times(built.run, request))])


def _build(name: str, job: Job, connection: Connection) -> Built | None:
    try:
        start = time.perf_counter()
        built = ENGINES[name].build(job)
        outputs = built.outputs() if name == OURS else job.without_padding(built.outputs())
        took = time.perf_counter() - start
    except Exception as error:  # an engine's failure is a result of the comparison
        connection.send(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
        return None
    connection.send([*outputs, (took, built.kernels)])
    return built


def _next_request(connection: Connection) -> Job | float | None:
    try:
        return connection.recv()
    except EOFError:
        return None


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while not times or (len(times) < 2000 and sum(times) < seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
