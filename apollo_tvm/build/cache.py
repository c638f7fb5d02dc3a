"""A folder of compiled models and kernels. An entry that cannot be read or written is only a miss.

It needs no lock: an entry appears whole, by a rename, and equal keys have equal content.
"""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.runtime.model_file import read_program, write_program
from apollo_tvm.runtime.native import memory_of
from apollo_tvm.runtime.program import Program

LIMIT_BYTES = 4 << 30
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OUR_FILES = re.compile(r"[0-9a-f]{64}\.(model|kernel)|[0-9a-f]{32}\.partial")


def default_folder() -> Path:
    return platformdirs.user_cache_path("apollo-tvm", appauthor=False)


def open_cache(choice: str | os.PathLike[str] | bool | None) -> Cache | None:
    if choice is False:
        return None
    folder = default_folder() if choice is True or choice is None else Path(choice).expanduser()
    return Cache(folder, LIMIT_BYTES)


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    def model(self, key: str) -> Program | None:
        with suppress(ModelError):
            return read_program(self._used(f"{key}.model"), mapped=False)
        return None

    def kernel(self, key: str) -> bytes | None:
        with suppress(OSError):
            entry = self._used(f"{key}.kernel").read_bytes()
            checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
            return code if hashlib.sha256(code).digest() == checksum else None
        return None

    def add_model(self, key: str, program: Program) -> None:
        """A `ModelError` means that there is no linker or no nvcc."""
        if sum(len(memory_of(weight)) for weight in program.weights) < self.limit_bytes:
            with suppress(OSError, ModelError):
                write_program(program, self._new(f"{key}.model"), durable=False)

    def add_kernel(self, key: str, code: bytes) -> None:
        with suppress(OSError), replacing(self._new(f"{key}.kernel"), durable=False) as file:
            file.write(hashlib.sha256(code).digest() + code)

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
        with suppress(OSError):
            os.utime(self.folder / name)
        return self.folder / name

    def _new(self, name: str) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write here can run code
        return self.folder / name
