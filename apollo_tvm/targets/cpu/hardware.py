"""What a CPU offers, and every threshold that its schedules and costs take from it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import tvm
from tvm.target import codegen

from apollo_tvm.runtime.host import system_of
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.schedule.layout import Parameters
from apollo_tvm.targets.cpu.dots import BFLOAT16_PAIRS, DOTS, Dot

KIB = 1024

_HALF_RATE = ("znver1", "bdver2", "bdver3", "bdver4", "gracemont", "sierraforest")  # 256 bits in two steps
_DOUBLE_PUMPED = ("znver4",)  # 512 bits in two steps


@dataclass(frozen=True)
class Rates:
    """Of one core while all are at work, per second. `probes.py` measures them."""

    flops: float = 96e9
    l2_bytes: float = 80e9
    l3_bytes: float = 40e9
    memory_bytes: float = 14e9
    launches: float = 7e5


@dataclass(frozen=True)
class Cpu:
    lanes: int
    """float32 values in a vector register."""
    registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    avx512: bool = False
    has_fma: bool = True
    name: str = "generic"
    dots: tuple[Dot, ...] = field(default=tuple(dot for dot in DOTS if dot.feature is None), hash=False)
    parameters: Parameters = Parameters()

    l3_bytes: int = 16 << 20
    """Of all cores together."""
    rates: Rates = Rates()
    call_seconds: float = 0
    """What the caller adds to every launch, if it is slower than TVM's virtual machine."""
    tile_elements: int = 4096
    """Iterations in a tile of a memory-bound kernel."""
    shares_weights: bool = False
    """With the code for other CPUs, so that they are packed the same for every width of vector."""
    brief: bool = False
    """Set for a stage so short that unrolling would cost far more in compiling than it can ever save."""

    @property
    def key(self) -> str:
        caches = f"l1={self.l1_bytes // KIB}K l2={self.l2_bytes // KIB}K"
        return f"{self.name} lanes={self.lanes} {caches} cores={self.cores}"

    @property
    def tile_bytes(self) -> int:
        return self.l2_bytes * 3 // 4


def describe(target: tvm.target.Target) -> Cpu:
    """Vector width comes from the target, and caches and cores from this machine. Rates are typical."""
    triple = str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))
    x86 = triple.startswith("x86")
    avx512 = x86 and codegen.target_has_features("avx512f", target)
    lanes = 16 if avx512 else 8 if x86 and codegen.target_has_features("avx", target) else 4
    has_fma = not x86 or codegen.target_has_features("fma", target)
    name = str(target.attrs.get("mcpu", "generic"))
    features = set(map(str, codegen.llvm_get_cpu_features(target)))
    if not name.startswith("znver"):  # on Intel's it is no faster than two FMAs
        features -= {BFLOAT16_PAIRS.feature}
    is_ours = system_of(triple) == system_of(codegen.llvm_get_system_triple())
    halvings = (name in _HALF_RATE) + (name in _DOUBLE_PUMPED) + (not has_fma)
    return Cpu(
        lanes=lanes,
        registers=16 if x86 and not avx512 else 32,
        l1_bytes=(is_ours and _cache_bytes(0)) or 32 * KIB,
        l2_bytes=(is_ours and _cache_bytes(2)) or 512 * KIB,
        cores=core_count(),
        avx512=avx512,
        has_fma=has_fma,
        name=name,
        dots=tuple(dot for dot in DOTS if dot.feature is None or dot.feature in features),
        l3_bytes=(is_ours and _cache_bytes(3)) or Cpu.l3_bytes,
        rates=Rates(flops=Rates.flops * lanes / 8 / 2**halvings),
    )


def _cache_bytes(index: int) -> int | None:
    size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(size.read_text().strip().removesuffix("K")) * KIB if size.exists() else None
