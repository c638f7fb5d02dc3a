"""Give freed memory back to the system."""

import ctypes
import gc
import platform


def trim_heap(generation: int = 2) -> None:
    """Importers leave weights in reference cycles, and glibc keeps what is freed inside its heap."""
    gc.collect(generation)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
