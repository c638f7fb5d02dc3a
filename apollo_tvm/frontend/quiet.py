"""Hide a library's warnings while it works for us."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from relay_passes.scopes import one_at_a_time


@contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    """The filters belong to the process: two threads that overlapped would leave them changed."""
    with one_at_a_time(), warnings.catch_warnings():
        warnings.simplefilter("ignore", category)
        yield
