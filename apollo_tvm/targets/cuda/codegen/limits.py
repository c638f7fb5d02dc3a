"""Whether a GPU can run a kernel well. A refusal goes back to the planner."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx

from apollo_tvm.targets.cuda.codegen import nvcc
from apollo_tvm.targets.cuda.codegen.lower import ALL_REGISTERS
from apollo_tvm.targets.cuda.codegen.shared_memory import shared_bytes
from apollo_tvm.targets.cuda.hardware import KIB, Gpu
from relay_passes.refusal import Refusal

Source = Callable[[tirx.PrimFunc], str]


def fit_to_gpu(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> tuple[tirx.PrimFunc, Refusal | None]:
    """The kernel at its best, and the limit that it still passes. Spills are found only with nvcc."""
    if len(function.params) > gpu.argument_bytes // 8:
        return function, Refusal("size", f"a kernel takes at most {gpu.argument_bytes // 8} arguments")
    if (needed := shared_bytes(function.body)) > gpu.shared_bytes:
        detail = f"a tile needs {needed // KIB} KiB; shared memory holds {gpu.shared_bytes // KIB} KiB"
        return function, Refusal("footprint", detail)
    if not nvcc.has_nvcc() or not _spill(function, gpu, source):
        return function, None
    # ptxas spills by choice to fit more blocks on a multiprocessor, unless it is told that one will do.
    function = function.with_attr(ALL_REGISTERS, True)
    return function, _spill(function, gpu, source)


def _spill(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> Refusal | None:
    trial = source(function.with_attr("global_symbol", "trial"))
    for used in nvcc.compile_source(trial, gpu.arch).resources.values():
        if used.spilled_bytes:
            return Refusal(
                "spill", f"a thread would spill {used.spilled_bytes} bytes beyond {used.registers} registers"
            )
    return None
