"""The graphs of a model with state: for any call, for a single step, and for a flag's other branch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm

from apollo_tvm.frontend.sources import OpenSource, checked
from apollo_tvm.frontend.state import Tied, read_ties
from apollo_tvm.runtime.signature import Signature


@dataclass
class Variant:
    module: tvm.IRModule
    signature: Signature
    when: list[tuple[int, int | None, Any]]


def variants_of(
    source: OpenSource, state: Mapping[str, str] | None, narrow: str | None = None
) -> Iterator[Variant]:
    """Import each graph of a model, the one for any call first. Without state that is the only one.

    Each has a copy of the weights, so it is imported only when asked for.
    """
    if not state:
        only = [Variant(*source.to_relax(), [])]
        del source
        yield only.pop()
        return
    flag = None if source.flag is None else (source.flag, True)
    module, whole = source.imported({}, flag)
    ties = read_ties(state, whole)
    if flag and whole.inputs.index(next(e for e in whole.inputs if e.name == flag[0])) in ties:
        module, flag = source.imported({}, None)[0], None
    tied = Tied(module, whole, ties)
    if source.renamed and (names := tied.lengths_that_part()):
        source = source.renamed(names)
        module, whole = source.imported({}, flag)
        tied = Tied(module, whole, ties)
    axes = tied.growing_axes()
    step, inputs = (
        tied.lengths_of_a_step(axes),
        [each for n, each in enumerate(whole.inputs) if n not in ties],
    )
    pending = [tied]
    del module, tied

    def next_variant(when: list[tuple[int, int | None, Any]]) -> Variant:
        module, signature = pending.pop().with_state(axes, narrow)
        return Variant(checked(module), signature, when)

    yield next_variant([])
    if flag:
        pending.append(Tied(*source.imported({}, (flag[0], False)), ties))
        yield next_variant([([each.name for each in inputs].index(flag[0]), None, False)])
    if step:
        places = {
            d: (n, axis)
            for n, each in reversed(list(enumerate(inputs)))
            for axis, d in enumerate(each.shape or ())
        }
        pending.append(Tied(*source.imported(step, flag), ties))
        yield next_variant(sorted((*places[name], 1) for name in step))
