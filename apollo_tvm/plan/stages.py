"""The planner's input: MDHs, each with the micro-graph that it came from."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.derive import derive
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.split import split_reduction
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.plan.streaming import Step, with_streams
from relay_passes.expr.scalar import Buffer
from relay_passes.partition import MicroGraph


@dataclass(frozen=True, eq=False)
class Stage:
    number: int
    mdh: Mdh
    source: MicroGraph
    """Shared by the steps of a split reduction, and by those of a stream."""
    is_summary: bool = False
    """Whether it only tells a stream which blocks to skip."""


def stages_of(
    graphs: Sequence[MicroGraph], hardware: Hardware, live: Collection[Buffer] | None = None
) -> list[Stage]:
    """Nothing is streamed unless `live` says which buffers are needed afterwards."""
    whole = [Step(derive(graph.operations, graph.outputs, graph.shared), graph) for graph in graphs]
    steps = [
        (mdh, step)
        for step in (whole if live is None else with_streams(whole, live, hardware))
        for mdh in (
            [step.mdh]
            if step.is_final
            else split_reduction(step.mdh, f"{step.mdh.outputs[0].name}_partial", hardware.split_rule)
        )
    ]
    return [Stage(n, mdh, step.source, step.is_summary) for n, (mdh, step) in enumerate(steps)]
