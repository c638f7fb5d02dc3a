"""What a target offers, and every threshold that schedules and the planner take from it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import tvm
from tvm.target import Target, codegen

KIB = 1024


@dataclass(frozen=True)
class Parameters:
    """Of the CPU schedules, beside the tile. None changes the order of a sum. 0 is their own choice."""

    vectors: int = 0
    """Across a contraction's register tile."""
    unroll: int = 0
    """Vectors in one turn of a pointwise loop."""
    prefetch: bool = True
    """Whether a tile fetches the next one's data."""


@dataclass(frozen=True)
class Cpu:
    lanes: int
    """float32 values in a vector register."""
    registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    avx512: bool = False
    name: str = "generic"
    parameters: Parameters = Parameters()

    cycles_per_second: float = 3e9
    flops_per_cycle: int = 32
    l2_bytes_per_cycle: float = 32
    memory_bytes_per_cycle: float = 10
    """For one core, from the last cache level or beyond."""
    launch_cycles: float = 5000
    call_seconds: float = 0
    """What the caller adds to every launch, if it is slower than TVM's virtual machine."""
    tile_elements: int = 4096
    """Iterations in a tile of a memory-bound kernel."""
    brief: bool = False
    """Set for a stage so short that unrolling would cost far more in compiling than it can ever save."""

    @property
    def key(self) -> str:
        """What a measurement holds for."""
        caches = f"l1={self.l1_bytes // KIB}K l2={self.l2_bytes // KIB}K"
        return f"{self.name} lanes={self.lanes} {caches} cores={self.cores}"

    @property
    def tile_bytes(self) -> int:
        """The most that a stitched tile may keep live."""
        return self.l2_bytes * 3 // 4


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
    cycles_per_second: float = 1.6e9
    l2_bytes_per_cycle: float = 32
    """For one multiprocessor."""
    memory_latency_cycles: float = 600
    launch_seconds: float = 3e-6
    registers: int = 64 * KIB
    argument_bytes: int = 4 * KIB

    @property
    def key(self) -> str:
        return self.arch

    @property
    def tile_bytes(self) -> int:
        return self.shared_bytes

    @property
    def tensor_core_types(self) -> tuple[str, ...]:
        number = int(self.arch.removeprefix("sm_").rstrip("af"))
        return ("float16",) * (number >= 75) + ("bfloat16",) * (number >= 80)


# The limits are the architecture's. The rates are those of a T4, A100, A10, Orin, L4 and H100.
_GPUS = {
    gpu.arch: gpu
    for gpu in (
        Gpu("sm_75", 40, 64 * KIB, 1024, 64, 0.25e12),
        Gpu("sm_80", 108, 163 * KIB, 2048, 64, 1.4e12),
        Gpu("sm_86", 72, 99 * KIB, 1536, 128, 0.5e12),
        Gpu("sm_87", 16, 163 * KIB, 1536, 128, 0.17e12),
        Gpu("sm_89", 58, 99 * KIB, 1536, 128, 0.25e12),
        Gpu("sm_90", 132, 227 * KIB, 2048, 128, 3e12),
    )
}

Hardware = Cpu | Gpu


def resolve_target(target: str | Target) -> Target:
    """`cpu` is this machine. A bare `llvm` is too, since LLVM's own default has no AVX."""
    if isinstance(target, str):
        if target not in ("cpu", "llvm", "cuda"):
            raise ValueError(f'unknown target {target!r}: use "cpu", "cuda" or a tvm.target.Target')
        if target == "cuda":
            present = tvm.cuda().exist
            return cuda_target("sm_" + tvm.cuda().compute_version.replace(".", "") if present else "sm_90")
        return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    if target.kind.name not in ("llvm", "cuda"):
        raise ValueError(f"apollo-tvm compiles for llvm and cuda targets, not for {target.kind.name}")
    return target


def with_default_cpu(target: Target) -> Target:
    """An `llvm` target that says nothing about its machine is this one, as the bare name is."""
    names_one = {"mcpu", "mattr"} & set(target.attrs.keys())
    foreign = target.attrs.get("mtriple") not in (None, codegen.llvm_get_system_triple())
    if target.kind.name != "llvm" or names_one or foreign:
        return target
    return Target({**target.export(), "mcpu": codegen.llvm_get_system_cpu()})


def cuda_target(arch: str) -> Target:
    return Target({"kind": "cuda", "arch": _gpu(arch).arch})


def _gpu(arch: str) -> Gpu:
    """A later architecture gets the limits that all since sm_80 have. An earlier one is planned as sm_75."""
    match = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if match is None or int(match[1]) < 50 or (75 < int(match[1]) < 90 and f"sm_{match[1]}" not in _GPUS):
        raise ValueError(f"unknown CUDA architecture {arch!r}: use one of {', '.join(_GPUS)}")
    if int(match[1]) < 75:
        return replace(_GPUS["sm_75"], arch=arch, shared_bytes=48 * KIB)
    return replace(_GPUS.get(f"sm_{match[1]}", _GPUS["sm_86"]), arch=arch)


def describe(target: Target) -> Hardware:
    """Vector width comes from the target; caches and cores come from this machine."""
    if target.kind.name == "cuda":
        return _gpu(str(target.attrs["arch"]))
    triple = str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))
    x86 = triple.startswith("x86")
    avx512 = x86 and codegen.target_has_features("avx512f", target)
    lanes = 16 if avx512 else 8 if x86 and codegen.target_has_features("avx", target) else 4
    return Cpu(
        lanes=lanes,
        registers=16 if x86 and not avx512 else 32,
        l1_bytes=_cache_bytes(0) or 32 * KIB,
        l2_bytes=_cache_bytes(2) or 512 * KIB,
        cores=core_count(),
        avx512=avx512,
        name=str(target.attrs.get("mcpu", "generic")),
    )


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_count() -> int:
    """Physical cores that this process may use: hyper-threads share the vector units."""
    return min(len(usable_cpus()), psutil.cpu_count(logical=False) or 1)


def _cache_bytes(index: int) -> int | None:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.read_text().strip().removesuffix("K")) * KIB if size.exists() else None
