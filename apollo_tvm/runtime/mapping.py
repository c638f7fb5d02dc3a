"""Map a saved model, so that processes share its weights, without depending on the file.

Whoever opens the file to overwrite it is held up by a lease, until the weights have moved to private memory.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import BinaryIO

import numpy as np

LOOK_SECONDS = 0.25
_MAY_MOVE_TO_FIXED = 3
_leases: weakref.WeakKeyDictionary[mmap.mmap, _Lease] = weakref.WeakKeyDictionary()
_lock, _is_watched = threading.Lock(), False


def map_file(file: BinaryIO, without_lease: bool) -> mmap.mmap | None:
    """Linux grants a lease on one's own local files, if nobody has them open for writing."""
    lease = _Lease.of(file.fileno())
    if lease is None and not without_lease:
        return None
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if lease:
        with _lock:
            _leases[memory] = lease
            _start_watching()
    return memory


class _Lease:
    """It ends with this object. The kernel's signal is one that is ignored."""

    def __init__(self, descriptor: int) -> None:
        import fcntl

        self.descriptor = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self.descriptor)
        fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    @staticmethod
    def of(descriptor: int) -> _Lease | None:
        with suppress(OSError):
            return _Lease(descriptor) if sys.platform == "linux" else None
        return None

    @property
    def is_wanted_back(self) -> bool:
        import fcntl

        return fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def _start_watching() -> None:
    global _is_watched
    if not _is_watched:
        _is_watched = True
        threading.Thread(target=_watch, name="apollo-tvm leases", daemon=True).start()


def _watch() -> None:
    global _is_watched
    while True:
        time.sleep(LOOK_SECONDS)
        with _lock:
            _give_back()
            if not _leases:
                _is_watched = False
                return


def _give_back() -> None:
    for memory, lease in list(_leases.items()):
        if lease.is_wanted_back:
            _make_private(memory)
            del _leases[memory]


def _make_private(memory: mmap.mmap) -> None:
    """In one step and at the same address, so kernels may go on reading."""
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(memory))
    libc.mmap.restype = ctypes.c_void_p
    flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    copy = ctypes.c_void_p(libc.mmap(None, size, *flags, -1, ctypes.c_long(0)))
    place = ctypes.c_void_p(np.frombuffer(memory, np.uint8).ctypes.data)
    ctypes.memmove(copy, place, len(memory))
    libc.mremap(copy, size, size, _MAY_MOVE_TO_FIXED, place)


def _after_fork() -> None:
    """A lease that is shared with the parent would not tell who still needs it."""
    global _lock, _is_watched
    _lock, _is_watched = threading.Lock(), False
    for memory, shared in list(_leases.items()):
        if own := _Lease.of(shared.descriptor):
            _leases[memory] = own
            _start_watching()
        else:
            _make_private(memory)
            del _leases[memory]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
