"""Hold a fork back until no call is under way. A child would inherit the locks that such a call holds."""

from __future__ import annotations

import os
import threading
import time

PATIENCE_SECONDS = 10  # a call may be a loop that never ends

gate = threading.RLock()
calls: list[None] = []
"""One for each that is running. A call adds its own while it holds the `gate`."""


def _close_gate() -> None:
    gate.acquire()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while calls and time.monotonic() < deadline:
        time.sleep(0.0005)


def _in_child() -> None:
    calls.clear()
    gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_gate, after_in_parent=gate.release, after_in_child=_in_child)
