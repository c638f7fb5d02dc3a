"""Whether a GPU can run a kernel well. A refusal goes back to the planner."""

from __future__ import annotations

from collections.abc import Callable

import tvm_ffi
from tvm import tirx

from apollo_tvm.targets.cuda.codegen import nvcc
from apollo_tvm.targets.cuda.codegen.shared_memory import shared_bytes
from apollo_tvm.targets.cuda.codegen.writer import CHUNK, THREAD
from apollo_tvm.targets.cuda.hardware import KIB, Gpu
from relay_passes.expr.scalar import bytes_of
from relay_passes.refusal import Refusal

MOST_REGISTERS = 255  # of one thread
Source = Callable[[tirx.PrimFunc], str]


def fit_to_gpu(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> tuple[tirx.PrimFunc, Refusal | None]:
    """The kernel, and the limit that it passes. Spills are found only with nvcc."""
    if len(function.params) > gpu.argument_bytes // 8:
        return function, Refusal("size", f"a kernel takes at most {gpu.argument_bytes // 8} arguments")
    if (needed := shared_bytes(function.body)) > gpu.shared_bytes:
        detail = f"a tile needs {needed // KIB} KiB; shared memory holds {gpu.shared_bytes // KIB} KiB"
        return function, Refusal("footprint", detail)
    return function, _spill(function, gpu, source) if nvcc.has_nvcc() and _may_spill(function, gpu) else None


def _may_spill(function: tirx.PrimFunc, gpu: Gpu) -> bool:
    """Asking ptxas takes a second, and plans wait for it. Half of a thread's registers are surely enough."""
    threads, held = [1], [0]

    def note(loop: tirx.For) -> None:
        if loop.thread_binding is not None and loop.thread_binding.thread_tag == THREAD:
            threads.append(int(loop.extent))

    def add(allocation: tirx.AllocBuffer) -> None:
        if (buffer := allocation.buffer).scope() == "local" and buffer.name != CHUNK:
            held.append(int(buffer.shape[-1]) * -(-bytes_of(str(buffer.dtype)) // 4))

    tvm_ffi.structural_walk(function.body, [(tirx.For, note), (tirx.AllocBuffer, add)])
    return 2 * sum(held) > min(gpu.registers // max(threads), MOST_REGISTERS)


def _spill(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> Refusal | None:
    trial = source(function.with_attr("global_symbol", "trial"))
    for used in nvcc.compile_at_best(trial, gpu.arch).resources.values():
        if used.spilled_bytes:
            return Refusal(
                "spill", f"a thread would spill {used.spilled_bytes} bytes beyond {used.registers} registers"
            )
    return None
