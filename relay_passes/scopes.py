"""Build a Relax function safely beside other threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import relax

# It guards the warning filters too: two locks could be taken in either order, and deadlock.
one_at_a_time = threading.RLock()


@contextmanager
def function_scope(builder: relax.BlockBuilder, *arguments: Any) -> Iterator[None]:
    """As `builder.function`. TVM keeps one stack of open functions for the whole process."""
    with one_at_a_time, builder.function(*arguments):
        yield
