"""Run jobs in a process of their own, so that a crash or a hang costs one candidate."""

from __future__ import annotations

import socket
import subprocess
import sys
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe

from tvm import rpc

from apollo_tvm.errors import InputError, MeasuringError
from apollo_tvm.tuning.jobs import Job
from apollo_tvm.tuning.timing import Bench, Outcome, Place, Tracker

START_SECONDS = 60  # for a worker to import TVM, and to wait for a server
CONNECT_SECONDS = 5
ATTEMPTS = 3  # on a pool, where it may be the server that died and not the candidate
# Not multiprocessing, whose child would run the user's script again.
_SERVE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


class Worker:
    def __init__(self, place: Place, limit_seconds: float) -> None:
        """`limit_seconds` is for one candidate."""
        self._place, self._limit = place, limit_seconds
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def measure(self, job: Job) -> list[Outcome]:
        for _ in range(ATTEMPTS if self._place.tracker else 1):
            result = self._attempt(job)
            if not isinstance(result, tuple):
                return result
            culprit, why = result
        if culprit <= 0:
            raise MeasuringError(why)
        rest = self.measure(
            replace(job, candidates=[c for n, c in enumerate(job.candidates) if n != culprit])
        )
        return [*rest[:culprit], why, *rest[culprit:]]

    def close(self) -> None:
        """For good; it may be called while another thread measures."""
        self._closed = True
        self._end_process()

    def _end_process(self) -> None:
        if running := self._running:
            self._running = None
            running[0].kill()
            running[0].wait()

    def _attempt(self, job: Job) -> list[Outcome] | tuple[int, str]:
        """The outcomes; or the candidate that was running, and what became of the worker."""
        connection, current, patience = self._connection(), -1, START_SECONDS + self._limit
        try:
            connection.send(job)
            while connection.poll(patience):
                message = connection.recv()
                if isinstance(message, list):
                    return message
                if isinstance(message, str):
                    why = message
                    break
                current, patience = (
                    message,
                    self._limit,
                )
            else:
                why = f"no answer within {patience:g} s"
        except (EOFError, ConnectionError):
            why = "the worker crashed"
        self._end_process()
        return current, why

    def _connection(self) -> Connection:
        if self._closed:
            raise MeasuringError("the run was stopped")
        if self._running is None:
            ours, theirs = Pipe()
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches the tuner, which ends it
            )
            ours.send((self._place, self._limit))
            theirs.close()
            self._running = process, ours
        return self._running[1]


def server_count(tracker: Tracker) -> int:
    try:
        socket.create_connection(
            (tracker.host, tracker.port), CONNECT_SECONDS
        ).close()  # TVM retries for a minute
        servers = rpc.connect_tracker(tracker.host, tracker.port).summary()["server_info"]
    except (RuntimeError, OSError) as error:
        raise InputError(f"no RPC tracker answers at {tracker.host}:{tracker.port}") from error
    keys = [server["key"].removeprefix("server:") for server in servers]
    if tracker.key not in keys:
        known = ", ".join(map(repr, sorted(set(keys)))) or "none"
        raise InputError(f"the tracker has no server with the key {tracker.key!r}; it has {known}")
    return keys.count(tracker.key)


def serve(descriptor: int) -> None:
    connection, bench = Connection(descriptor), None
    try:
        place, limit = connection.recv()
        while job := connection.recv():
            bench = bench or Bench(place, START_SECONDS + limit * len(job.candidates) * job.rounds)
            outcomes = bench.run(job, connection.send)
            bench = None if place.tracker else bench  # hand the server back to the pool
            connection.send(outcomes)
    except (EOFError, BrokenPipeError, ConnectionResetError):
        return
    except (RuntimeError, OSError, IndexError) as error:
        connection.send(" ".join(str(error).split())[:200])
