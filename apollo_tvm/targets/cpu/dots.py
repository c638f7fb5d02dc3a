"""The instructions that multiply and add, as data. One contraction schedule serves them all."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from relay_passes.expr.ranges import fits, value_range
from relay_passes.expr.scalar import Scalar, is_exact_in, is_float


@dataclass(frozen=True)
class Dot:
    """Each lane of a `total` gains the products of `group` neighbouring pairs. None of them saturates."""

    name: str
    left: str
    right: str
    total: str = "int32"
    group: int = 1
    feature: str | None = None
    """As LLVM names it."""
    lanes: int | None = None
    intrinsic: str | None = None
    """Without one it is written as plain arithmetic, for LLVM to make the best of."""
    accumulates: bool = True
    """Otherwise it takes an addition, and a register for the products."""
    slots: float = 1
    """Its time, in FMAs."""
    pairs_first: str | None = None
    """An intrinsic that sums pairs of bytes into 16 bits. Only for operands too small to saturate it."""
    in_halves: bool = False
    """Whether a lane keeps two 16-bit sums of such pairs, which are added only at the end of a block."""
    swapped: bool = False
    """Whether the instruction takes the right operand first."""

    in_lanes: bool = False
    """Whether each member of a group has a lane of its own, so that a vector holds fewer columns."""

    @property
    def spare_registers(self) -> int:
        """For a broadcast, for products, and for a vector of ones."""
        return 1 + (not self.accumulates) + bool(self.pairs_first and not self.in_halves)

    def takes(self, left: Scalar, right: Scalar) -> bool:
        if self.left == "bfloat16":
            return is_exact_in(left, self.left) and is_exact_in(right, self.right)
        if left.dtype != self.total or is_float(self.total):
            return left.dtype == self.total
        return (
            fits(left, self.left)
            and fits(right, self.right)
            and (not self.pairs_first or _fits_halves(2, left, right))
        )

    def for_blocks(self, block: int, left: Scalar, right: Scalar) -> Dot:
        halves = self.pairs_first and _fits_halves(block // 2, left, right)
        return replace(self, in_halves=True, slots=1.25) if halves else self


def _fits_halves(products: int, left: Scalar, right: Scalar) -> bool:
    return products * math.prod(max(map(abs, value_range(each))) for each in (left, right)) < 2**15


def _pairs(feature: str | None, lanes: int | None, intrinsic: str | None, slots: float = 1.25) -> Dot:
    return Dot("vpmaddwd", "int16", "int16", "int32", 2, feature, lanes, intrinsic, False, slots)


def _small_bytes(pairs: Dot, intrinsic: str) -> Dot:
    return replace(
        pairs, name="vpmaddubsw", left="uint8", right="int8", group=4, slots=2, pairs_first=intrinsic
    )


_PAIRS_512 = _pairs("avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512")
_PAIRS_256 = _pairs("avx2", 8, "llvm.x86.avx2.pmadd.wd")
BFLOAT16_PAIRS = Dot(
    "vdpbf16ps", "bfloat16", "bfloat16", "float32", 2, "avx512bf16", 16, "llvm.x86.avx512bf16.dpbf16ps.512"
)
# The fastest first.
DOTS = (
    BFLOAT16_PAIRS,
    Dot("fma", "float32", "float32", "float32"),
    Dot("fma", "float64", "float64", "float64"),
    Dot("vpdpbusd", "uint8", "int8", "int32", 4, "avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512"),
    Dot("vpdpbusd", "uint8", "int8", "int32", 4, "avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256"),
    Dot("sdot", "int8", "int8", "int32", 4, "dotprod", 4, "llvm.aarch64.neon.sdot"),
    _small_bytes(_PAIRS_512, "llvm.x86.avx512.pmaddubs.w.512"),
    _small_bytes(_PAIRS_256, "llvm.x86.avx2.pmadd.ub.sw"),
    Dot("vpdpwssd", "int16", "int16", "int32", 2, "avx512vnni", 16, "llvm.x86.avx512.vpdpwssd.512"),
    Dot("vpdpwssd", "int16", "int16", "int32", 2, "avxvnni", 8, "llvm.x86.avx512.vpdpwssd.256"),
    _PAIRS_512,
    _PAIRS_256,
    _pairs("sse2", 4, "llvm.x86.sse2.pmadd.wd"),
    _pairs(None, None, None, slots=3),
    Dot("multiply", "int32", "int32", accumulates=False, slots=2),
)


def fastest(dots: Iterable[Dot], lanes: int, left: Scalar, right: Scalar) -> Dot:
    usable = (dot for dot in dots if dot.lanes in (None, lanes))
    both_ways = (
        each for dot in usable for each in (dot, replace(dot, left=dot.right, right=dot.left, swapped=True))
    )
    return next(dot for dot in both_ways if dot.takes(left, right))
