"""Try cases in another process, so that a crash or a hang is a finding like any other."""

from __future__ import annotations

import faulthandler
import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from apollo_tvm.fuzz import trial
from apollo_tvm.fuzz.case import Case
from apollo_tvm.fuzz.trial import Build, Failure

CASES_PER_PROCESS = 300
"""Compiled code stays loaded, so a process is replaced before it grows large."""


class Worker:
    def __init__(self, patience: float = 120, build: Build = trial.build) -> None:
        """A case that takes more than `patience` seconds hangs."""
        self.patience, self._build = patience, build
        self._process: BaseProcess | None = None

    def attempt(self, case: Case) -> Failure | None:
        process = self._process or self._start()
        try:
            self._connection.send(case)
            if not self._connection.poll(self.patience):
                self.close()
                return Failure("hang", f"no result after {self.patience:g} s")
            failure = self._connection.recv()
        except (EOFError, ConnectionError):
            process.join()
            self.close()
            return Failure("crash", f"the process ended with status {process.exitcode}")
        self._left -= 1
        if not self._left:
            self.close()
        return failure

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
        self._process = context.Process(target=_serve, args=(theirs, self._build), daemon=True)
        self._process.start()
        theirs.close()
        self._connection.recv()
        self._left = CASES_PER_PROCESS
        return self._process


def _serve(connection: Connection, build: Build) -> None:
    faulthandler.enable()
    connection.send("ready")
    while True:
        try:
            case = connection.recv()
        except EOFError:
            return
        connection.send(trial.attempt(case, build))
