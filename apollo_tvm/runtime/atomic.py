"""Write a file so that a reader sees the old content or the new, and never a part."""

from __future__ import annotations

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        unnamed = _unnamed_file(path.parent)
        with unnamed or partial.open("xb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if unnamed:  # any `src_dir_fd` makes Python follow the link
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _unnamed_file(folder: Path) -> BinaryIO | None:
    """It is gone if the process is killed. Not every system or file system has them."""
    with suppress(OSError, AttributeError):
        return (
            open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
            if Path("/proc/self/fd").is_dir()
            else None
        )
    return None


def check_destination(path: Path | None) -> None:
    """Before the long work, so that none of it is lost."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
        )
