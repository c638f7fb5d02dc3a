"""Compile in another process. All that links the two is descriptors, so a fork of this one can follow too."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from apollo_tvm.runtime.model import Model, load
from apollo_tvm.session.outcome import Outcome
from apollo_tvm.session.source import Source

_START = "import sys; job, *sys.path = sys.argv[1:]; from apollo_tvm.session.worker import main; main(job)"
_EXIT_SECONDS = 1
_running: weakref.WeakValueDictionary[str, Compile] = weakref.WeakValueDictionary()


class Compile:
    """Its process ends as soon as nobody waits for it: when this object is gone here, and in every fork."""

    def __init__(self, source: Source, options: Mapping[str, Any], key: str) -> None:
        self._outcome, self._model = os.memfd_create("outcome"), os.memfd_create("model.apollo")
        (wanted, lifeline), (self._ended, alive) = os.pipe(), os.pipe()
        theirs = [source.descriptor, self._outcome, self._model, wanted, alive]
        job = json.dumps([theirs, source.path, source.digest, dict(options), key], default=os.fspath)
        self._processes = processes = list[subprocess.Popen[bytes]]()
        weakref.finalize(self, _hang_up, [lifeline, self._ended, self._outcome, self._model], processes)
        try:
            quiet = subprocess.DEVNULL
            command = [sys.executable, "-c", _START, job, *sys.path]
            processes.append(
                subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=theirs)
            )
        except OSError as error:
            os.write(self._outcome, Outcome(f"no process could be started to compile it: {error}").to_json())
        finally:
            os.close(wanted)
            os.close(alive)

    @staticmethod
    def shared(source: Source, options: Mapping[str, Any], key: str) -> Compile:
        """The one that another session has started, or a new one."""
        return _running.get(key) or _running.setdefault(key, Compile(source, options, key))

    def outcome(self, seconds: float | None) -> Outcome | None:
        """None if it has not ended after so long."""
        poll = select.poll()
        poll.register(self._ended)
        if not poll.poll(seconds and min(1000 * seconds, 2**31 - 1)):
            return None
        _reap(self._processes)
        text = Path(f"/proc/self/fd/{self._outcome}").read_bytes()
        return Outcome.of_json(text) if text else Outcome("the process that compiled it was killed")

    def model(self, threads: int | None) -> Model:
        return load(f"/proc/self/fd/{self._model}", threads=threads)


def _hang_up(descriptors: list[int], processes: list[subprocess.Popen[bytes]]) -> None:
    for each in descriptors:
        os.close(each)
    _reap(processes)


def _reap(processes: list[subprocess.Popen[bytes]]) -> None:
    for each in processes:
        with suppress(subprocess.TimeoutExpired):  # a fork still waits for it
            each.wait(_EXIT_SECONDS)
