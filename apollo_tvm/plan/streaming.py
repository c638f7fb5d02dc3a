"""Replace the stages from one product to another by a stream, where that is possible and pays."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.chain import CannotStream, Stages
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.mdh.streaming.parts import in_parts
from apollo_tvm.mdh.streaming.rescale import streamed
from apollo_tvm.mdh.streaming.skipping import Summaries, can_skip, with_skipping
from apollo_tvm.plan.hardware import Hardware
from relay_passes.expr.scalar import Buffer
from relay_passes.partition import MicroGraph

FEW_ROWS = 32
_STREAMS = "stream: one sweep over the keys, with sums that follow a running maximum"
_SKIPS = "stream: blocks whose weights are all 0 are skipped"
_PARTS = "stream: long rows are taken in parts"


@dataclass(frozen=True, eq=False)
class Step:
    mdh: Mdh
    source: MicroGraph
    is_summary: bool = False

    @property
    def is_final(self) -> bool:
        return self.is_summary or isinstance(self.mdh, Streamed)


def with_streams(steps: Sequence[Step], live: Collection[Buffer], hardware: Hardware) -> list[Step]:
    stages = Stages([step.mdh for step in steps], live)
    changed: dict[int, list[Step]] = {}
    copied: set[int] = set()
    summaries = Summaries(f"{steps[0].mdh.outputs[0].name}_blocks")
    for chain in stages.chains():
        source = steps[chain.sink].source
        try:
            nested = stages.nested(chain)
            if not changed.keys().isdisjoint(nested.replaced):
                raise CannotStream("its first product is the second of another stream")
            stream = streamed(nested.mdh, FEW_ROWS)
        except CannotStream as error:
            noted = replace(source, rules=[*source.rules, f"not streamed: {error.refusal.detail}"])
            changed.setdefault(chain.sink, [replace(steps[chain.sink], source=noted)])
            continue
        if shape := hardware.stream_shape(stream):
            sources = [steps[n].source for n in sorted(nested.replaced | nested.copied)]
            changed |= {n: [] for n in nested.replaced}
            changed[chain.sink] = _steps(replace(stream, sides=shape.sides), shape.part, sources, summaries)
            copied |= nested.copied
    if not changed:
        return list(steps)
    result = [each for n, step in enumerate(steps) for each in changed.get(n, [step])]
    return _in_order(_without_unread(result, {steps[n] for n in copied}, live))


def _steps(
    stream: Streamed, part: int | None, sources: Sequence[MicroGraph], summaries: Summaries
) -> list[Step]:
    known = len(summaries.stages)
    if can_skip(stream, stream.sides):
        stream = with_skipping(stream, summaries)
    source = MicroGraph(
        sources[-1].kind,
        [operation for each in sources for operation in each.operations],
        stream.outputs,
        [*(rule for each in sources for rule in each.rules), _STREAMS]
        + [_SKIPS] * stream.decay.skips
        + [_PARTS] * bool(part),
        {buffer: why for each in sources for buffer, why in each.refusals.items()},
    )
    mdhs = in_parts(stream, part, f"{stream.outputs[0].name}_partial") if part else [stream]
    looks = replace(source, operations=source.operations[-1:], rules=[_SKIPS])
    return [
        *(Step(mdh, looks, True) for mdh in summaries.stages[known:]),
        *(Step(mdh, source) for mdh in mdhs),
    ]


def _without_unread(
    steps: Sequence[Step], optional: Collection[Step], live: Collection[Buffer]
) -> list[Step]:
    needed, kept = set(live), []
    for step in sorted(steps, key=lambda step: step not in optional)[::-1]:
        if not (step in optional or step.is_summary) or not needed.isdisjoint(step.mdh.outputs):
            needed.update(step.mdh.inputs)
            kept.append(step)
    return sorted(kept, key={step: n for n, step in enumerate(steps)}.__getitem__)


def _in_order(steps: Sequence[Step]) -> list[Step]:
    """A stream stands where its last stage stood, so readers of its other results may have to wait."""
    writer = {buffer: step for step in steps for buffer in step.mdh.outputs}
    done: dict[Step, None] = {}
    stack = list(reversed(steps))
    while stack:
        sources = (writer[buffer] for buffer in stack[-1].mdh.inputs if buffer in writer)
        if waiting := [each for each in sources if each not in done]:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)
