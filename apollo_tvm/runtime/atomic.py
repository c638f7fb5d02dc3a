"""Write a file so that a reader sees the old content or the new, and never a part."""

from __future__ import annotations

import errno
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from apollo_tvm.errors import InputError

_ACCESS_LIST = "system.posix_acl_access"
PARTIAL = re.compile(r"[0-9a-f]{32}\.partial")  # the name that a file has just before it takes its place


@contextmanager
def replacing(path: Path, durable: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that replaces `path` when it is whole. If `durable`, a power cut leaves no part either.

    A new file gets `mode`, less the umask. One that replaces another gets that one's owner and permissions.
    """
    if path.exists() and not path.is_file():  # the rename would put a file in the place of a device
        raise OSError(errno.EINVAL, "it is not a regular file")
    partial, old = path.with_name(f"{uuid.uuid4().hex}.partial"), path.stat() if path.exists() else None
    mode = 0o600 if old else mode
    try:
        unnamed = _unnamed_file(path.parent, mode)
        with unnamed or open(partial, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _take_over(file.fileno(), path, old)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if unnamed:  # any `src_dir_fd` makes Python follow the link
                os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _take_over(descriptor: int, path: Path, old: os.stat_result) -> None:
    """Give a new file the rights of an old one. A group that it cannot keep passes none on to another."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    keeps_group = os.fstat(descriptor).st_gid == old.st_gid
    with suppress(OSError):  # there is no list, or the file system has no permissions
        os.removexattr(descriptor, _ACCESS_LIST)
    with suppress(OSError):
        os.fchmod(descriptor, old.st_mode & (0o777 if keeps_group else 0o707))
        if keeps_group:
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """For a command's result, which may also go to a pipe or a device."""
    with path.open("wb") if path.exists() and not path.is_file() else replacing(path.resolve()) as file:
        yield file


def _unnamed_file(folder: Path, mode: int) -> BinaryIO | None:
    """A file that is gone if the process is killed. Not every file system has them."""
    with suppress(OSError):
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), "wb")
    return None


def check_destination(path: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot be written, or that is one of the `inputs`, before the long work."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}"
        )
    if path is not None and path.is_file() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"cannot write {path}: it is an input of this command")
