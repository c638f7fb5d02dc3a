"""Plan Layer III: which independent tile loops share a launch."""

from __future__ import annotations

from collections.abc import Sequence

from apollo_tvm.cost.model import CostModel
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.plan.stitching import Group
from relay_passes.expr.scalar import Buffer

LEAST_GAIN = 0.01  # apart, equal branches share their code and free their inputs sooner
MAX_ARGUMENTS = 512
MAX_STAGES = 64  # LLVM's time grows faster than a function's length


def pack(groups: Sequence[Group], hardware: Hardware, cost: CostModel) -> list[list[Group]]:
    """Launches, in an order in which they can run."""
    launches = [launch for level in levels_of(groups, hardware) for launch in _launches(level, cost)]
    return _on_demand(launches, groups)


def levels_of(groups: Sequence[Group], hardware: Hardware) -> list[list[Group]]:
    """Those that may share a launch. Groups of equal depth are independent."""
    depth_of: dict[Buffer, int] = {}
    levels: dict[tuple[int, int], list[Group]] = {}
    for group in groups:
        depth = 1 + max((depth_of.get(buffer, 0) for buffer in group.tiling.inputs), default=0)
        depth_of |= dict.fromkeys(group.tiling.outputs, depth)
        kind = -1 - group.rank if group.tiling.is_stream else hardware.tile_threads(group.tiling)
        levels.setdefault((depth, kind), []).append(group)
    return [levels[level] for level in sorted(levels)]


def _on_demand(launches: Sequence[list[Group]], groups: Sequence[Group]) -> list[list[Group]]:
    """As near to the groups' own order as can be: level by level, far more tensors would be alive at once."""
    maker = {b: n for n, launch in enumerate(launches) for group in launch for b in group.tiling.outputs}
    number = {group: n for n, launch in enumerate(launches) for group in launch}
    done: dict[int, None] = {}
    stack = [number[group] for group in reversed(groups)]
    while stack:
        inputs = (b for group in launches[stack[-1]] for b in group.tiling.inputs if stack[-1] not in done)
        if waiting := [maker[b] for b in inputs if b in maker and maker[b] not in done]:
            stack += waiting
        else:
            done[stack.pop()] = None
    return [launches[n] for n in done]


def _launches(groups: list[Group], cost: CostModel) -> list[list[Group]]:
    """All in one launch if that gains; otherwise the short ones and the long ones, separately."""
    if len(groups) == 1:
        return [groups]
    alone = {group: cost.seconds([group.tiling]) for group in groups}
    arguments = {buffer for group in groups for buffer in (*group.tiling.inputs, *group.tiling.outputs)}
    fits = len(arguments) <= MAX_ARGUMENTS and sum(len(group.stages) for group in groups) <= MAX_STAGES
    if fits and all(stage.is_summary for group in groups for stage in group.stages):
        return [groups]
    if fits and cost.seconds([group.tiling for group in groups]) < (1 - LEAST_GAIN) * sum(alone.values()):
        return [groups]
    ordered, half = sorted(groups, key=alone.__getitem__), len(groups) // 2
    return _launches(ordered[:half], cost) + _launches(ordered[half:], cost)
