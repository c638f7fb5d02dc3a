"""An engine in a process of its own, since a fault on the GPU ruins the process that caused it."""

from __future__ import annotations

import multiprocessing
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from devtools.bundle.manifest import one_line
from devtools.bundle.report import Result
from devtools.bundle.trial import Trial

EXIT_SECONDS = 3


class Worker:
    """`prepare` a row and `receive`; then, unless it failed, `time` it and `receive` again."""

    def __init__(self, folder: Path, engine: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(folder, engine, theirs))
        self._process.start()
        theirs.close()
        self._result = Result()
        self.usable = True

    def prepare(self, row: str) -> None:
        self._result = Result()
        self._send(row)

    def time(self) -> None:
        self._send(None)

    def receive(self, deadline: float) -> Result:
        try:
            if self._connection.poll(max(deadline - time.monotonic(), 0)):
                self._result, self.usable = self._connection.recv()
                return self._result
            failure = "timed out"
        except (EOFError, ConnectionError):
            failure = "crashed"
        self._process.kill()
        self.usable = False
        return replace(self._result, failure=failure)

    def hang_up(self) -> None:
        self._connection.close()

    def end(self) -> None:
        self.hang_up()
        self._process.join(EXIT_SECONDS)
        self._process.kill()

    def _send(self, message: str | None) -> None:
        try:
            self._connection.send(message)
        except ConnectionError:
            self.usable = False  # `receive` reports the crash


def _serve(folder: Path, engine: str, connection: Connection) -> None:
    trial, result = None, Result()
    while True:
        try:
            row = connection.recv()
        except EOFError:
            return
        try:
            if row is not None:
                trial, result = None, Result()  # frees the last row's memory first
                trial = Trial(folder, row, engine, result)
            elif trial is not None:
                trial.time()
        except Exception as error:  # an engine's failure is a result of the comparison
            connection.send((replace(result, failure=one_line(error)), False))
            return
        connection.send((result, True))
