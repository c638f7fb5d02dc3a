"""What a GPU offers, by its architecture."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

KIB = 1024
COMMON_SHARED_BYTES = 99 * KIB  # every GPU since sm_80 allows a block this much, and consumer cards no more


@dataclass(frozen=True)
class Gpu:
    arch: str
    multiprocessors: int
    shared_bytes: int
    """The most that one block may have."""
    resident_threads: int
    """On one multiprocessor."""
    lanes: int
    """float32 instructions that one multiprocessor issues in a cycle."""
    memory_bytes_per_second: float
    atomics: bool = False
    tf32: bool = False
    cycles_per_second: float = 1.6e9
    l2_bytes_per_cycle: float = 32
    """For one multiprocessor."""
    memory_latency_cycles: float = 600
    launch_seconds: float = 3e-6
    registers: int = 64 * KIB
    argument_bytes: int = 4 * KIB

    @property
    def number(self) -> int:
        return int(self.arch.removeprefix("sm_").rstrip("af"))

    @property
    def copies_asynchronously(self) -> bool:
        return self.number >= 80

    @property
    def has_warp_groups(self) -> bool:
        """Whether four warps can multiply together, from shared memory, as in Hopper's own code."""
        return self.arch == "sm_90a"

    @property
    def tensor_core_types(self) -> tuple[str, ...]:
        return ("float16",) * (self.number >= 75) + ("bfloat16",) * (self.number >= 80)


# The limits are the architecture's. The rates are those of a T4, A100, A10, Orin, L4, H100, B200
# and RTX 5090.
_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_75", 40, 64 * KIB, 1024, 64, 0.25e12),
        Gpu("sm_80", 108, 163 * KIB, 2048, 64, 1.4e12),
        Gpu("sm_86", 72, 99 * KIB, 1536, 128, 0.5e12),
        Gpu("sm_87", 16, 163 * KIB, 1536, 128, 0.17e12),
        Gpu("sm_89", 58, 99 * KIB, 1536, 128, 0.25e12),
        Gpu("sm_90", 132, 227 * KIB, 2048, 128, 3e12),
        Gpu("sm_100", 148, 227 * KIB, 2048, 128, 7e12),
        Gpu("sm_120", 170, 99 * KIB, 1536, 128, 1.6e12),
    )
}


def describe(arch: str) -> Gpu:
    """A later architecture gets the limits that all since sm_80 have. An earlier one is planned as sm_75."""
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if match is None or int(match[1]) < 50 or (75 < int(match[1]) < 90 and f"sm_{match[1]}" not in _GPUS):
        raise ValueError(f"unknown CUDA architecture {arch!r}: use one of {', '.join(_GPUS)}")
    if int(match[1]) < 75:
        return replace(_GPUS["sm_75"], arch=arch, shared_bytes=48 * KIB)
    return replace(_GPUS.get(f"sm_{match[1]}", _GPUS["sm_86"]), arch=arch)
