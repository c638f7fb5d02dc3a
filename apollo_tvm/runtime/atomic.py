"""Write a file so that a reader sees the old content or the new, and never a part."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from apollo_tvm.errors import InputError


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """If `durable`, a power cut leaves no part either."""
    if path.exists() and not path.is_file():  # the rename would put a file in the place of a device
        raise OSError(errno.EINVAL, "it is not a regular file")
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_destination(path: Path | None) -> None:
    """Before the long work, so that none of it is lost."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
        )
