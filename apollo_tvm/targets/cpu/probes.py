"""Measure this machine's rates, with two small kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.cost.timer import in_turns, repeating
from apollo_tvm.mdh.form import store
from apollo_tvm.runtime.threads import on_own_pool
from apollo_tvm.schedule.function import write_kernel
from apollo_tvm.targets.cpu.codegen.lanes import lane_axis
from apollo_tvm.targets.cpu.hardware import Cpu, Rates
from apollo_tvm.targets.target import Target
from relay_passes.bindings import aligned_zeros
from relay_passes.expr.index import Index, Size, as_index
from relay_passes.expr.scalar import Buffer, fma, load

CHAINS = 12  # of FMAs, enough to fill two ports
ROUNDS = 24
MOST_BYTES = 256 << 20
GAP = 1024  # elements between two cores' totals


def measure_rates(target: Target, cpu: Cpu) -> Rates:
    """Each is the best of several short turns, since other programs only ever add time."""
    sizes = [Size(tirx.Var(name, "int64")) for name in ("steps", "sweeps")]
    steps, sweeps = (size.index for size in sizes)
    step_bytes = 4 * CHAINS * cpu.lanes
    far = min(max(4 * cpu.l3_bytes, 16 * cpu.l2_bytes * cpu.cores), MOST_BYTES) // cpu.cores
    source = Buffer("source", "float32", steps * CHAINS * cpu.lanes * cpu.cores)
    sink = Buffer("sink", "float32", as_index(GAP * cpu.cores))

    def kernel(reads: bool) -> Any:
        def write(writer: Writer) -> None:
            with writer.loop(cpu.cores, kind=tirx.ForKind.PARALLEL) as core:
                multiply(writer, source if reads else None, sink, core, steps, sweeps, cpu.lanes)

        function = write_kernel(write, target.writer, sizes, [source, sink])
        return target.build_kernel(function.with_attr("global_symbol", "probe"))["probe"]

    computing, reading = kernel(False), kernel(True)
    arrays = [aligned_zeros([size], np.float32) for size in (far * cpu.cores // 4, sink.size.hint)]
    with ThreadPoolExecutor(
        cpu.cores
    ) as threads:  # the first touch of each page takes longer than all probes
        list(threads.map(lambda part: part.fill(1), [*np.array_split(arrays[0], cpu.cores), arrays[1]]))
    tensors = list(map(tvm_ffi.from_dlpack, arrays))

    def streaming(held: int) -> tuple[Callable[[], object], float]:
        count, repeats = min(held, far) // step_bytes, max((32 << 20) // held, 1)
        return lambda: reading(count, repeats, *tensors), count * repeats * step_bytes

    probes = [
        (lambda: computing(1 << 18, 1, *tensors), (1 << 18) * 2 * CHAINS * cpu.lanes),
        streaming(cpu.l2_bytes // 2),
        streaming(max(cpu.l3_bytes // 4 // cpu.cores, 2 * cpu.l2_bytes)),
        streaming(far),
        (lambda: [computing(0, 0, *tensors) for _ in range(200)], 200),
    ]
    best = on_own_pool(lambda: in_turns([repeating(run) for run, _ in probes], ROUNDS), cpu.cores).min(0)
    return Rates(*(_rounded(amount / seconds) for (_, amount), seconds in zip(probes, best, strict=True)))


def multiply(
    writer: Writer, source: Buffer | None, sink: Buffer, core: Index, steps: Index, sweeps: Index, lanes: int
) -> None:
    """Independent chains of FMAs, on a core's own part of `source` or on nothing but registers."""
    totals = writer.scratch("totals", "float32", CHAINS * lanes)
    slots = [lane_axis(lanes).index + n * lanes for n in range(CHAINS)]
    writer.assign([store(totals, at, load(sink, core * GAP + at)) for at in slots])
    with writer.loop(sweeps), writer.loop(steps) as step:
        start = (core * steps + step) * totals.size
        writer.assign(
            [
                store(totals, at, fma(load(totals, at), 0.5, load(source, start + at) if source else 0.25))
                for at in slots
            ]
        )
    writer.assign([store(sink, core * GAP + at, load(totals, at)) for at in slots])


def _rounded(rate: float) -> float:
    """To a quarter of an octave, so that like machines mostly get the same plans."""
    return float(f"{2 ** (round(4 * math.log2(rate)) / 4):.3g}")
