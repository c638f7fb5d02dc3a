"""A folder of compiled models and kernels. An entry that cannot be read or written is only a miss.

It needs no lock: an entry appears whole, by a rename, and equal keys have equal content.
"""

from __future__ import annotations

import functools
import grp
import hashlib
import logging
import os
import pwd
import re
import stat
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import platformdirs

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.atomic import PARTIAL, replacing
from apollo_tvm.runtime.model_file import read_program, write_archive
from apollo_tvm.runtime.native import memory_of
from apollo_tvm.runtime.program import Program

LIMIT_BYTES = 4 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OUR_FILES = re.compile(rf"[0-9a-f]{{64}}\.(model|kernel)|{PARTIAL.pattern}")


def default_folder() -> Path:
    return platformdirs.user_cache_path("apollo-tvm", appauthor=False)


def open_cache(choice: str | os.PathLike[str] | bool | None) -> Cache | None:
    if choice is False:
        return None
    folder = default_folder() if choice is True or choice is None else Path(choice).expanduser()
    if exposed := _open_to_others(folder):
        _say_once(f"the cache {folder} is not used, since others can write to {exposed}")
        return None
    return Cache(folder, LIMIT_BYTES)


def _open_to_others(folder: Path) -> Path | None:
    """The folder, or one above it in which somebody else could put another in its place."""
    whole = folder.resolve()
    for each in (whole, *whole.parents):
        with suppress(OSError):
            facts = each.stat()
            if not _is_ours(facts, is_guarded=each != whole and bool(facts.st_mode & stat.S_ISVTX)):
                return each
    return None


def _is_ours(facts: os.stat_result, is_guarded: bool = False) -> bool:
    """Whether only this user and root can change it. A sticky folder such as /tmp guards what it holds."""
    shared = facts.st_mode & stat.S_IWOTH or (facts.st_mode & stat.S_IWGRP and not _is_private(facts.st_gid))
    return facts.st_uid in (0, os.geteuid()) and (is_guarded or not shared)


def _is_private(group: int) -> bool:
    """Many systems give each user a group of their own, and let it write."""
    with suppress(KeyError):
        found, user = grp.getgrgid(group), pwd.getpwuid(os.geteuid()).pw_name
        return found.gr_name == user and set(found.gr_mem) <= {user}
    return False


_say_once = functools.cache(logging.getLogger("apollo_tvm").warning)


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    def model(self, key: str) -> Program | None:
        with suppress(OSError, ModelError):
            return read_program(self._used(f"{key}.model"))
        return None

    def kernel(self, key: str) -> bytes | None:
        with suppress(OSError):
            entry = self._used(f"{key}.kernel").read_bytes()
            checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            return code if hashlib.sha256(code).digest() == checksum else None
        return None

    def add_model(self, key: str, program: Program) -> None:
        """A `ModelError` means that there is no NVRTC."""
        if sum(len(memory_of(weight)) for weight in program.weights) < self.limit_bytes:
            with suppress(OSError, ModelError), self._new(f"{key}.model") as file:
                write_archive(program, file)

    def add_kernel(self, key: str, code: bytes) -> None:
        with suppress(OSError), self._new(f"{key}.kernel") as file:
            file.write(hashlib.sha256(code).digest() + code)

    def lock_file(self) -> int:
        """A descriptor of one empty file, a byte of which a process may lock to say what it is compiling."""
        self._make_folder()
        return os.open(self.folder / "compiling.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def evict(self) -> None:
        """The entries that were used longest ago go first. Other files in the folder are never touched."""
        entries = []
        with suppress(OSError):
            for path in self.folder.iterdir():
                if _OUR_FILES.fullmatch(path.name):
                    with suppress(FileNotFoundError):  # another process is evicting too
                        status = path.stat()
                        entries.append((status.st_mtime_ns, status.st_size, path))
        kept = 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.limit_bytes:
                with suppress(OSError):
                    path.unlink()

    def _used(self, name: str) -> Path:
        """An entry is machine code, so one that somebody else could have written is a miss."""
        if not (_is_ours(self.folder.stat()) and _is_ours((path := self.folder / name).lstat())):
            raise PermissionError(name)
        with suppress(OSError):
            os.utime(path)
        return path

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def _new(self, name: str) -> AbstractContextManager[BinaryIO]:
        self._make_folder()
        (self.folder / name).unlink(missing_ok=True)  # or the new entry would take over its permissions
        return replacing(self.folder / name, durable=False, mode=0o644)
