"""Time a network with open sizes beside the peers and with fixed ones, and find its slow kernels."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

import apollo_tvm
from apollo_tvm.bench.engines import FIXED, OURS, Job
from apollo_tvm.bench.measure import Measurement, Workers
from apollo_tvm.bench.tables import speedup
from devtools.zoo.network import Network, Use
from devtools.zoo.routes import any_onnx_file, expected

ENGINES = OURS, FIXED, "onnxruntime", "openvino"
LEAST_SHARE, FAR = 0.02, 3  # of the time, and times a kernel's bound


@dataclass
class Outcome:
    routes: dict[str, str] = field(default_factory=dict)
    times: dict[str, Measurement] = field(default_factory=dict)
    slow_kernels: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> float | None:
        return speedup(self.times) if self.times else None

    @property
    def open_over_fixed(self) -> float | None:
        seconds = [self.times[name].seconds for name in (OURS, FIXED) if name in self.times]
        return seconds[0] / seconds[1] if len(seconds) == 2 and seconds[0] and seconds[1] else None


def times(network: Network, workers: Workers, rounds: int, seconds: float) -> dict[str, Measurement]:
    job = Job(any_onnx_file(network), network.inputs(Use.TIMED), keep_open=True)
    return workers.measure(job, ENGINES, expected(network, Use.TIMED), rounds, seconds, lambda _: None)


def slow_kernels(network: Network) -> list[str]:
    """Those that take much of the time, far from their bounds. Launches of one kernel count together."""
    explained = apollo_tvm.explain(
        any_onnx_file(network), network.inputs(Use.TIMED), profile=True, keep_open=True
    )
    by_name: dict[str, list[dict]] = {}
    for kernel in json.loads(explained.to_json())["kernels"]:
        by_name.setdefault(kernel["name"], []).append(kernel)
    sums = {
        name: [sum(each[key] or 0 for each in launches) for key in ("measured_seconds", "bound_seconds")]
        for name, launches in by_name.items()
    }
    total, lines = sum(measured for measured, _ in sums.values()), []
    for name, (measured, bound) in sorted(sums.items(), key=lambda each: -each[1][0]):
        if measured > LEAST_SHARE * total and measured > FAR * bound:
            operators = " ".join(dict.fromkeys(each["op"] for each in by_name[name][0]["operators"]))
            distance = f"{measured / bound:.0f}× its bound" if bound else "no bound"
            lines.append(f"{name}, {measured / total:.0%}, {distance}: {operators}")
    return lines
