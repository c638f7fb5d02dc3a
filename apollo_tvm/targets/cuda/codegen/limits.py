"""Whether a GPU can run a kernel well. A refusal goes back to the planner."""

from __future__ import annotations

from collections.abc import Callable

import tvm_ffi
from tvm import tirx

from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.codegen.shared_memory import shared_bytes
from apollo_tvm.targets.cuda.codegen.writer import CHUNK, THREAD
from apollo_tvm.targets.cuda.hardware import KIB, Gpu, describe
from relay_passes.expr.scalar import bytes_of
from relay_passes.refusal import Refusal

MOST_REGISTERS = 255  # of one thread
Source = Callable[[tirx.PrimFunc], str]


def fit_to_gpu(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> tuple[tirx.PrimFunc, Refusal | None]:
    """The kernel, and the limit that it passes. Spills are found only with NVRTC."""
    if len(function.params) > gpu.argument_bytes // 8:
        return function, Refusal("size", f"a kernel takes at most {gpu.argument_bytes // 8} arguments")
    if (needed := shared_bytes(function.body)) > gpu.shared_bytes:
        detail = f"a tile needs {needed // KIB} KiB; shared memory holds {gpu.shared_bytes // KIB} KiB"
        return function, Refusal("footprint", detail)
    return function, _spill(function, gpu, source) if nvrtc.is_installed() and _may_spill(
        function, gpu
    ) else None


def planned_blocks(body: tirx.Stmt, gpu: Gpu) -> int | None:
    """How many blocks a multiprocessor is to hold, for a kernel that ptxas might leave with a lone one."""
    threads, held = _threads_and_registers(body)
    room = (describe(gpu.arch).shared_bytes + KIB) // (
        shared_bytes(body) + KIB
    )  # the driver takes 1 KiB for each block
    is_heavy = 2 * held >= gpu.registers // (2 * threads)
    return 2 if is_heavy and room > 1 and threads <= 256 else None


def _may_spill(function: tirx.PrimFunc, gpu: Gpu) -> bool:
    """Plans wait for ptxas. Half of a thread's registers are surely enough."""
    threads, held = _threads_and_registers(function.body)
    return 2 * held > min(gpu.registers // threads, MOST_REGISTERS)


def _threads_and_registers(body: tirx.Stmt) -> tuple[int, int]:
    """The size of a block, and the registers that one thread's arrays take."""
    threads, held = [1], [0]

    def note(loop: tirx.For) -> None:
        if loop.thread_binding is not None and loop.thread_binding.thread_tag == THREAD:
            threads.append(int(loop.extent))

    def add(allocation: tirx.AllocBuffer) -> None:
        if (buffer := allocation.buffer).scope() == "local" and buffer.name != CHUNK:
            held.append(int(buffer.shape[-1]) * -(-bytes_of(str(buffer.dtype)) // 4))

    tvm_ffi.structural_walk(body, [(tirx.For, note), (tirx.AllocBuffer, add)])
    return max(threads), sum(held)


def _spill(function: tirx.PrimFunc, gpu: Gpu, source: Source) -> Refusal | None:
    trial = source(function.with_attr("global_symbol", "trial"))
    for used in nvrtc.compile_at_best(trial, gpu.arch).resources.values():
        if used.spills:
            return Refusal(
                "spill", f"a thread would spill {used.spilled_bytes} bytes beyond {used.registers} registers"
            )
    return None
