"""The runtime in `c/`, which Python and C share. A process opens it once.

A saved model brings it along, so that loading compiles nothing. If that copy is another release's, or
there is none, it is built here.
"""

from __future__ import annotations

import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from apollo_tvm.errors import InputError
from apollo_tvm.runtime.atomic import replacing
from apollo_tvm.runtime.native import ffi
from apollo_tvm.runtime.toolchain import SOURCES, compile_c, in_memory, link_objects

_INGREDIENTS = *sorted(SOURCES.glob("*.[ch]")), SOURCES.with_name("toolchain.py")
DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _INGREDIENTS)).hexdigest()
_built: dict[str, bytes] = {}
_opened: list[Any] = []
_locks: dict[int, threading.Lock] = {}  # one for each process, since a fork may leave its parent's taken


@ffi.register_error
class Refused(InputError):
    """What the runtime says of a call before any kernel runs."""


class Tensor(ctypes.Structure):
    """`apollo_tensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("owner", ctypes.c_void_p),
    )


def system_of(triple: str) -> str:
    """Such as `x86_64 linux`: without the vendor and the version, which do not matter to machine code."""
    kernel = re.search("linux|darwin|macos|windows", triple)
    return f"{triple.split('-')[0].replace('arm64', 'aarch64')} {kernel[0] if kernel else triple}"


THIS_SYSTEM = system_of(f"{platform.machine()}-{platform.system()}".lower())


def library_for(system: str) -> bytes:
    """The runtime for a system. Building takes half a second, so it is kept where Python keeps bytecode."""
    if system not in _built:
        kept, stamp = (
            Path(importlib.util.cache_from_source(__file__)).with_suffix(f".{system.split()[0]}"),
            DIGEST.encode(),
        )
        with suppress(OSError):
            content = kept.read_bytes()
            offer(system, content[: len(stamp)].decode(errors="replace"), content[len(stamp) :])
        if system not in _built:
            _built[system] = link_objects([compile_c('#include "host.c"', system)], system)
            if not sys.dont_write_bytecode:
                with suppress(OSError), replacing(kept, mode=0o644) as file:
                    file.write(stamp + _built[system])
    return _built[system]


def offer(system: str, digest: str, library: bytes) -> None:
    """Keep the runtime that a file has brought, if it was built from our own source."""
    if digest == DIGEST:
        _built.setdefault(system, library)


def runtime() -> Any:
    """The C functions. Opening them also registers those of `python.c` with TVM."""
    if not _opened:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if not _opened:
                _opened.append(_open(library_for(THIS_SYSTEM)))
    return _opened[0]


def _open(code: bytes) -> Any:
    with in_memory(code) as path:
        library = ctypes.CDLL(path, use_errno=True)
    library.apollo_error.restype = ctypes.c_char_p
    library.apollo_state_length.restype, library.apollo_checksum.restype = ctypes.c_int64, ctypes.c_uint64
    os.register_at_fork(before=library.apollo_close_gate, after_in_parent=library.apollo_open_gate)
    return library


def require(status: int) -> None:
    """Raise the error of a function of apollo.h that has failed."""
    if status:
        message = runtime().apollo_error().decode(errors="replace")
        raise (MemoryError if message.startswith("there is not enough memory") else InputError)(message)


@cache
def array_call() -> Any:
    """The function of `numpy.c`, which takes and returns NumPy's arrays."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_int)(
        ("apollo_array_call", runtime())
    )
    return make(importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API, object.__basicsize__)
