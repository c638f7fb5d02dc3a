"""Apply the rules to a run of fusible operations, and cut what they make into runs again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tvm import relax

from relay_passes.expr.scalar import Buffer
from relay_passes.needed.demand import narrowed_to_demand
from relay_passes.needed.masks import CannotSkip, Masks
from relay_passes.needed.nests import in_order
from relay_passes.needed.packed import Packed, RowPacking
from relay_passes.needed.padding import Padding, Rewritten
from relay_passes.needed.tokens import Tokens
from relay_passes.operations import Operation, Tensors

SKIPPED = "padded tokens are not computed: the real rows of all samples are packed together"
NOT_SKIPPED = "padded tokens are computed, since"


@dataclass(frozen=True)
class Run:
    operations: Sequence[Operation]
    live: Collection[Buffer]
    packed: Packed | None = None
    notes: Sequence[str] = ()
    """What the rules left out, or why they could not."""


def only_needed(
    operations: Sequence[Operation], live: Collection[Buffer], tensors: Tensors, packs_rows: bool
) -> list[Run | RowPacking]:
    narrowed, notes = narrowed_to_demand(operations, live, tensors)
    refusals = []
    # Skipping padding saves more, so it comes first if a region hides which sample a row is of.
    for each, said in [(narrowed, notes), *[(operations, [])] * bool(notes)]:
        if isinstance(found := _without_padding(each, live, tensors, packs_rows), list):
            return [replace(found[0], notes=[*said, SKIPPED]), *found[1:]]  # type: ignore[type-var, arg-type]
        if found is None:
            break
        refusals.append(f"{NOT_SKIPPED} {found}")
    return [Run(narrowed, live, None, [*notes, *refusals[:1]])]


def _without_padding(
    operations: Sequence[Operation], live: Collection[Buffer], tensors: Tensors, packs_rows: bool
) -> list[Run | RowPacking] | CannotSkip | None:
    """None if there is no mask to speak of."""
    for is_batch_first in (True, False):
        if not (tokens := Tokens(operations, tensors, is_batch_first)).rows:
            break
        masks = Masks(tokens)
        try:
            if not packs_rows:
                raise CannotSkip("only our own CPU schedules pack rows")
            if (padding := Padding(tokens, masks, live)).saves_products:
                return _runs(padding.rewritten(), live, tensors)
        except CannotSkip as why:
            if masks.scores:
                return why
    return None


def _runs(rewritten: Rewritten, live: Collection[Buffer], tensors: Tensors) -> list[Run | RowPacking]:
    """Run 0 finds the kept tokens. Odd runs take all rows at once, and later even ones a sample at a time.

    Buffers of several shapes may lie in one tensor, so tensors are what links the operations.
    """
    packing, tensor = rewritten.packing, tensors.tensor
    writer = {tensor(each.result): each for each in rewritten.operations}
    first = set(_leading_to([tensor(packing.kept)], writer, tensors))
    operations = _leading_to([tensor(packing.kept), *map(tensor, live)], writer, tensors)
    number = dict.fromkeys(map(tensor, packing.tables), 1)
    for operation in operations:
        sources = [number[tensor(each)] for each in operation.inputs if tensor(each) in number]
        is_local = operation.result in rewritten.for_each_sample
        if sources or is_local or packing.rows in operation.result.size.children:
            earliest = max(sources, default=1)
            number[tensor(operation.result)] = earliest + (earliest % 2 == is_local)
    # Control waits for its first reader, since a weight's decoding must be fused with that.
    needed_by: dict[relax.Expr, int] = {}
    runs = defaultdict[int, list[Operation]](list)
    for operation in reversed(operations):
        latest = needed_by.get(tensor(operation.result), 1)
        own = 0 if operation in first else number.get(tensor(operation.result), latest - 1 + latest % 2)
        needed_by |= {x: min(own, needed_by.get(x, own)) for x in map(tensor, operation.inputs)}
        runs[own].insert(0, operation)
    needed, found = {tensor(packing.kept), *map(tensor, live)}, list[Run | RowPacking]()
    for own in sorted(runs, reverse=True):
        read = {buffer for each in runs[own] for buffer in each.inputs}
        whole = frozenset(read.difference(rewritten.for_each_sample)) if own % 2 == 0 else None
        results = {each.result for each in runs[own] if tensor(each.result) in needed}
        found[:0] = (
            [Run(runs[own], results, Packed(packing, whole))] if own else [Run(runs[0], results), packing]
        )
        needed.update(map(tensor, read))
    return found


def _leading_to(
    results: Sequence[relax.Expr], writer: dict[relax.Expr, Operation], tensors: Tensors
) -> list[Operation]:
    def sources(operation: Operation) -> list[relax.Expr]:
        return list(map(tensors.tensor, operation.inputs))

    return in_order(writer, results, sources)
