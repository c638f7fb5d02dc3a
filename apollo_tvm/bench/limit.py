"""This machine's limit for a workload: a kernel that only moves its bytes, or only does its FMAs."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

import numpy as np
import tvm
from tvm import tirx

from apollo_tvm.codegen.buffers import declare
from apollo_tvm.codegen.writer import Storage, Writer
from apollo_tvm.mdh.form import store
from apollo_tvm.runtime.threads import use_all_cores
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.codegen.lanes import lane_axis
from apollo_tvm.targets.cpu.codegen.vector_writer import VectorWriter
from apollo_tvm.targets.cpu.hardware import Cpu
from apollo_tvm.targets.cpu.probes import CHAINS, GAP, multiply
from relay_passes.expr.index import ONE, Index, as_index
from relay_passes.expr.scalar import Buffer, combine, constant, load


def limit_kernel(
    bytes_read: int, bytes_written: int, flops: int, spec: tvm.target.Target
) -> Callable[[], object]:
    """With `flops`, that many at peak rate; otherwise the bytes, streamed from aligned arrays."""
    target = target_of(spec)
    cpu = target.hardware
    sizes = [max(count // 4, GAP * cpu.cores) for count in (bytes_read, bytes_written)]
    source, sink = (Buffer(name, "float32", as_index(n)) for name, n in zip("ab", sizes, strict=True))
    writer = VectorWriter({})
    for buffer in (source, sink):
        writer.storage[buffer] = Storage(declare(buffer.name, "float32", [writer.extent(buffer.size)]))
    with writer.loop(cpu.cores, kind=tirx.ForKind.PARALLEL) as core:
        if flops:
            steps = as_index(flops // (2 * CHAINS * cpu.lanes * cpu.cores))
            multiply(writer, None, sink, core, steps, ONE, cpu.lanes)
        else:
            _stream(writer, source, sink, core, cpu)
    function = tirx.PrimFunc([writer.storage[b].buffer for b in (source, sink)], writer.finish())
    kernel = target.build_kernel(function.with_attr("global_symbol", "limit"))["limit"]
    arrays = [tvm.runtime.tensor(np.ones(size, np.float32)) for size in sizes]
    use_all_cores()
    return lambda: kernel(*arrays)


def _stream(writer: Writer, source: Buffer, sink: Buffer, core: Index, cpu: Cpu) -> None:
    share = Fraction(source.size.hint, source.size.hint + sink.size.hint).limit_denominator(8)
    reads, writes = 4 * share.numerator, 4 * (share.denominator - share.numerator)
    counts = ((source, reads), (sink, writes))
    steps = min(buffer.size.hint // (count * cpu.lanes * cpu.cores) for buffer, count in counts if count)
    lane = lane_axis(cpu.lanes).index
    total = writer.scratch("total", "float32", cpu.lanes)
    writer.assign([store(total, lane, constant(1, "float32"))])
    with writer.loop(steps) as step:
        loads, stores = (
            [((core * steps + step) * n + v) * cpu.lanes + lane for v in range(n)] for _, n in counts
        )
        value = combine("add", [load(total, lane), *(load(source, at) for at in loads)])
        writer.assign([store(total, lane, value), *(store(sink, at, value) for at in stores)])
    writer.assign([store(sink, core * cpu.lanes + lane, load(total, lane))])
