"""Time a call: on the device alone, and as Python makes it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence

import torch

from devtools.bundle.engines import Prepared

CALLS = 10
"""In a graph or a batch, so that starting it weighs little."""
ROUNDS, ROUND_SECONDS, MOST_REPLAYS = 7, 0.02, 200
COPIED_BYTES = {"cuda": 1 << 30, "cpu": 1 << 26}


def call_seconds(engine: Prepared, device: str) -> float:
    """By the host's clock, over calls made back to back: the larger of Python's time and the device's."""

    def batch() -> float:
        start = time.perf_counter()
        _call_and_wait(engine, device)
        return (time.perf_counter() - start) / CALLS

    batch()
    return statistics.median(batch() for _ in range(3))


def replay_seconds(engine: Prepared) -> tuple[float, Sequence[torch.Tensor]]:
    """By CUDA events around replays of a graph. Also what the replays wrote, over junk."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS - 1):
            engine.call()
        last = engine.call()
    results = engine.tensors(last)
    for result in results:
        result.fill_(unlike_any(result.dtype))
    replays = min(MOST_REPLAYS, math.ceil(ROUND_SECONDS / _replay(graph, 1)))
    return statistics.median(_replay(graph, replays) for _ in range(ROUNDS)) / CALLS, results


def unlike_any(dtype: torch.dtype) -> float:
    """A value that no result holds."""
    return math.nan if dtype.is_floating_point else torch.iinfo(dtype).min


def traced_seconds(engine: Prepared) -> float:
    """The sum of the kernels' own times, from CUPTI. Gaps between them are left out, in its favour."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(ROUNDS):
            _call_and_wait(engine, "cuda")
    on_device = [event for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    if len(on_device) < ROUNDS * CALLS:
        raise RuntimeError(f"the profiler saw {len(on_device)} kernels in {ROUNDS * CALLS} calls")
    return sum(event.time_range.elapsed_us() for event in on_device) * 1e-6 / (ROUNDS * CALLS)


def copy_bytes_per_second(device: str) -> float:
    """Counting those read and those written."""
    source = torch.rand(COPIED_BYTES[device] // 4, device=device)
    copy = torch.empty_like(source)
    engine = Prepared(lambda: [copy.copy_(source)])
    seconds = call_seconds(engine, device)
    return 2 * COPIED_BYTES[device] / seconds


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the device busy while the host records the event
    start.record()
    for _ in range(count):
        graph.replay()
    end.record()
    end.synchronize()
    return max(start.elapsed_time(end) * 1e-3 / count, 1e-9)


def _call_and_wait(engine: Prepared, device: str) -> None:
    for _ in range(CALLS - 1):
        engine.call()
    last = engine.call()
    if engine.wait:
        engine.wait(last)
    elif device == "cuda":
        torch.cuda.synchronize()
