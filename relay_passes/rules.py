"""Apollo's aggregation rules. A rule says what is allowed; cost says whether it pays."""

from __future__ import annotations

from dataclasses import dataclass

from relay_passes.classify import FOLDING, Kind
from relay_passes.refusal import Refusal

EW, BC, RED, TR, MM, CONV, VIEW = (
    Kind.ELEMENTWISE, Kind.BROADCAST, Kind.REDUCTION, Kind.TRANSPOSE, Kind.MATMUL, Kind.CONV, Kind.VIEW,
)  # fmt: skip


@dataclass(frozen=True)
class Rule:
    name: str
    producer: tuple[Kind, ...]
    consumer: tuple[Kind, ...]
    """How the consumer reads this producer: a bias add is element-wise in the matmul."""


RULES = (
    Rule("1: element-wise into element-wise", (EW,), (EW,)),
    Rule("2: broadcast into element-wise", (BC,), (EW,)),
    Rule("3: broadcast into broadcast", (BC, EW), (BC,)),
    Rule("4: element-wise into reduction", (EW,), (RED,)),
    Rule("5: broadcast into reduction", (BC,), (RED,)),
    Rule("6-transpose", (EW, BC), (TR,)),
    Rule("6-matmul: epilogue", (MM,), (EW,)),
    Rule("6-matmul: prologue", (EW, BC), (MM,)),
    Rule("6-conv: epilogue", (CONV,), (EW,)),
    Rule("6-conv: prologue", (EW, BC), (CONV,)),
    Rule("epilogue: element-wise in a reduction's result", (RED,), (EW,)),
    Rule("view: composed into its reader", (VIEW, TR), (EW, BC, RED, TR, MM, CONV, VIEW)),
    Rule("view: composed onto its source", (EW, BC), (VIEW,)),
    Rule("view: stored through", (RED, MM, CONV), (TR,)),
)
_PRECEDENCE = (CONV, MM, RED, TR, BC, EW, VIEW)


def rule_for(producer: Kind, consumer: Kind) -> Rule | Refusal:
    for rule in RULES:
        if producer in rule.producer and consumer in rule.consumer:
            return rule
    if consumer in FOLDING:
        return Refusal("two-reductions", f"a {consumer.value} needs the finished {producer.value} before it")
    return Refusal("no-rule", f"the {producer.value}'s result is read through a {consumer.value}")


def merged_kind(first: Kind, second: Kind) -> Kind:
    return min(first, second, key=_PRECEDENCE.index)
