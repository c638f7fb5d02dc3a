"""Try cases in another process, so that a crash or a hang is a finding like any other."""

from __future__ import annotations

import faulthandler
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from devtools.fuzz.findings import Failure

CASES_PER_PROCESS = 300
"""Compiled code stays loaded, so a process is replaced before it grows large."""


class Worker:
    def __init__(self, judge: Callable[[Any], Any], patience: float = 120) -> None:
        """`judge` tries a case. One that takes more than `patience` seconds hangs."""
        self.patience, self._judge = patience, judge
        self._process: BaseProcess | None = None

    def attempt(self, case: Any) -> Any:
        """What the judge says, or a `Failure`."""
        process = self._process or self._start()
        try:
            self._connection.send(case)
            if not self._connection.poll(self.patience):
                self.close()
                return Failure("hang", f"no result after {self.patience:g} s")
            verdict = self._connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            self.close()
            return Failure("crash", f"the process ended with status {process.exitcode}")
        self._left -= 1
        if not self._left:
            self.close()
        return verdict

    def close(self) -> None:
        if self._process:
            self._connection.close()
            self._process.join(2)  # an idle one ends by itself, and removes its temporary files
            self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")  # TVM's thread pool does not survive a fork
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._judge), daemon=True)
        self._process.start()
        theirs.close()
        self._connection.recv()
        self._left = CASES_PER_PROCESS
        return self._process


def _serve(connection: Connection, judge: Callable[[Any], Any]) -> None:
    faulthandler.enable()
    connection.send("ready")
    while True:
        try:
            case = connection.recv()
        except EOFError:
            return
        connection.send(judge(case))
