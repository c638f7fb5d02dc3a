"""Show how far a long compile has come, if the standard error is a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")
PATIENCE_SECONDS = 2.0  # a shorter compile shows nothing
_shown: ContextVar[Progress | None] = ContextVar("progress", default=None)
_screen = threading.Lock()  # compiles on other threads get no bar meanwhile


@contextmanager
def progress_bar() -> Iterator[None]:
    """Around a whole compile. The bar is erased at its end."""
    if not (sys.stderr and sys.stderr.isatty() and _screen.acquire(blocking=False)):
        yield
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("apollo-tvm: {task.description}"),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("reading the model", total=None)
    token, timer = _shown.set(bar), threading.Timer(PATIENCE_SECONDS, bar.start)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
        _shown.reset(token)
        _screen.release()


def counted(step: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and move the bar of the compile that is under way."""
    bar = _shown.get()
    for done, item in enumerate(items):
        if bar:  # with one more than there are, since a full bar would stop its clock
            bar.update(bar.task_ids[0], description=step, completed=done, total=len(items) + 1)
        yield item
