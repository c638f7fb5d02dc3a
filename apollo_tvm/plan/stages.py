"""The planner's input: MDHs, each with the micro-graph that it came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from apollo_tvm.mdh.derive import derive
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.split import split_reduction
from apollo_tvm.plan.hardware import Hardware
from relay_passes.micrograph import MicroGraph


@dataclass(frozen=True, eq=False)
class Stage:
    number: int
    mdh: Mdh
    source: MicroGraph
    """Shared by the steps of a split reduction."""


def stages_of(graphs: Sequence[MicroGraph], hardware: Hardware) -> list[Stage]:
    steps = [
        (mdh, graph)
        for graph in graphs
        for mdh in split_reduction(
            derive(graph.operations, graph.outputs), f"{graph.outputs[0].name}_partial", hardware.split_rule
        )
    ]
    return [Stage(number, mdh, graph) for number, (mdh, graph) in enumerate(steps)]
