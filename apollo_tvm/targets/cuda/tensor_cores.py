"""The matrix instructions. Each multiplies 16 rows by 8 columns over 32 bytes of depth, across a warp."""

from __future__ import annotations

from dataclasses import dataclass

from apollo_tvm.targets.cuda.hardware import Gpu
from relay_passes.expr.ranges import fits
from relay_passes.expr.scalar import Scalar, bytes_of, is_exact_in

FRAGMENT = 16  # rows
GROUP_ROWS = 4 * FRAGMENT  # of a warp group
LINE_BYTES = 16  # of one of the 8×8 matrices that `ldmatrix` loads
NEAREST_TF32 = "nearest_tf32"  # the operation that rounds a float32 to 10 bits


@dataclass(frozen=True)
class Mma:
    function: str
    """Of the prelude."""
    left: str
    right: str
    since: int
    """The first architecture that has it."""

    @property
    def depth(self) -> int:
        return 2 * LINE_BYTES // bytes_of(self.left)

    @property
    def loads_transposed(self) -> bool:
        """Whether an operand may lie either way in shared memory."""
        return bytes_of(self.left) == 2


_BYTES = ("int8", "uint8")
INSTRUCTIONS = (
    Mma("multiply_float16", "float16", "float16", 75),
    Mma("multiply_bfloat16", "bfloat16", "bfloat16", 80),
    Mma("multiply_tf32", "float32", "float32", 80),
    *(Mma(f"multiply_{left}_{right}", left, right, 80) for left in _BYTES for right in _BYTES),
)


def instruction_for(left: Scalar, right: Scalar, gpu: Gpu) -> Mma | None:
    """The first whose types hold the factors. Only TF32 rounds them."""

    def holds(value: Scalar, dtype: str) -> bool:
        if dtype in _BYTES:
            return value.dtype == "int32" and fits(value, dtype)
        return gpu.tf32 and value.dtype == dtype if dtype == "float32" else is_exact_in(value, dtype)

    able = (each for each in INSTRUCTIONS if each.since <= gpu.number)
    return next((each for each in able if holds(left, each.left) and holds(right, each.right)), None)
