"""Fusion is composition: a micro-graph becomes one MDH."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from apollo_tvm.mdh.canonical import canonical
from apollo_tvm.mdh.form import Mdh, Store, store
from relay_passes.classify import factors
from relay_passes.expr.guards import within_guard
from relay_passes.expr.parse import PUT
from relay_passes.expr.scalar import HALF_TYPES, TRUE, Apply, Buffer, Load, cast, guarded, is_exact_in
from relay_passes.expr.term import Term, expand, find, substitute
from relay_passes.operations import Operation
from relay_passes.placement import place
from relay_passes.refusal import Refusal


def derive(operations: Sequence[Operation], outputs: Sequence[Buffer], shared: Collection[Buffer]) -> Mdh:
    """Compose operations, given in topological order, into one canonical MDH.

    `shared` has the tensors that several operations read, here or elsewhere.
    """
    placement = place(operations, outputs)
    if isinstance(placement, Refusal):
        raise ValueError(f"these operations are no micro-graph: {placement}")
    primitives = {operation.result: operation.primitive for operation in operations}
    # A matmul's half operands are rounded even if they are never stored, so that tensor cores can take them.
    multiplied = {
        factor.buffer
        for primitive in primitives.values()
        for fold in primitive.folds
        for factor in factors(fold.operand) or ()
        if isinstance(factor, Load)
    }
    rounded = multiplied | _seen_rounded(operations, [*outputs, *(b for b in primitives if b in shared)])

    def producer(term: Term) -> Term | None:
        if not isinstance(term, Load) or term.buffer not in primitives:
            return None
        if term.buffer in placement.pushed:
            value = primitives[term.buffer].at(placement.pushed[term.buffer].offset)
        else:
            value = guarded(primitives[term.buffer].at(term.offset), term.guard)
        return cast(value, term.buffer.dtype) if term.buffer in rounded else value

    for result, primitive in primitives.items():
        composed = {
            read: within_guard(read, primitive.position, lambda plain: expand([plain], producer)[0])
            for read in primitive.loads
            if read.guard is not TRUE and read.buffer in primitives
        }
        primitives[result] = replace(primitive, value=substitute([primitive.value], composed)[0])
    offsets = {buffer: placement.stores[buffer].offset for buffer in outputs}
    stores = [store(buffer, offset, primitives[buffer].at(offset)) for buffer, offset in offsets.items()]
    stores = list(map(_in_place, expand(stores, producer)))
    return canonical(Mdh((placement.position,), placement.reduced, tuple(stores)))


def _in_place(each: Store) -> Store:
    """An update's result stands for the part that it writes, and is given the memory of the whole tensor."""
    if not isinstance(each.value, Apply) or each.value.op != PUT:
        return each
    old, new = each.value.operands
    return store(each.buffer, old.offset if isinstance(old, Load) else each.offset, new)  # or both are empty


def _seen_rounded(operations: Sequence[Operation], shown: Sequence[Buffer]) -> set[Buffer]:
    """The half tensors that must have the same value here as in other kernels.

    They are those that are stored, shared or compared, and those that such a one only moves. Otherwise a
    row's maximum might equal none of its elements.
    """
    seen = set(shown)
    for operation in reversed(operations):
        result, primitive = operation.result, operation.primitive
        if not any(load.buffer.dtype in HALF_TYPES for load in primitive.loads):
            continue
        if result in seen and result.dtype in HALF_TYPES and is_exact_in(primitive.value, result.dtype):
            seen.update(load.buffer for load in primitive.loads)
        for test in find([primitive.value], Apply):
            if test.op in ("lt", "le", "eq"):
                seen.update(side.buffer for side in test.operands if isinstance(side, Load))
    return {buffer for buffer in seen if buffer.dtype in HALF_TYPES}
