"""A temporary folder that says when it is full. TVM would give errors that do not."""

from __future__ import annotations

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SPARE_BYTES = 4 << 20


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Room is looked for afterwards too, since LLVM may leave a file short without a word."""
    _require_room(SPARE_BYTES)
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            _require_room(1)


def _require_room(size: int) -> None:
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < size:
        raise OSError(
            errno.ENOSPC, f"the temporary folder {folder} is full: make room, or name another in TMPDIR"
        )
