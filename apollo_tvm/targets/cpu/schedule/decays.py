"""Find the calls of exp that cannot overflow, because a maximum was taken off their argument."""

from __future__ import annotations

from collections.abc import Sequence

from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.streaming.form import DECAY
from relay_passes.expr.scalar import Apply, Fold, Scalar, load
from relay_passes.expr.term import Term


def with_decays(stages: Sequence[Mdh]) -> list[Mdh]:
    """Equal expressions are one object, so `v - m[i]` is found wherever `m[i] = max(v)` has the same axes."""
    differences: set[Scalar] = set()

    def mark(term: Term) -> Term:
        if isinstance(term, Apply) and term.op == "exp" and term.operands[0] in differences:
            return Apply(term.dtype, DECAY, term.operands)
        return term

    marked = []
    for mdh in stages:
        marked.append(mdh.rewritten(mark) if differences else mdh)
        for each in mdh.final_stores if mdh.block is None else ():
            if isinstance(fold := each.value, Fold) and fold.op == "max" and each.buffer.dtype == "float32":
                copies = (
                    s for s in mdh.swept_stores if s.value is fold.operand and s.buffer.dtype == "float32"
                )
                values = [fold.operand, *(load(s.buffer, s.offset) for s in copies)]
                differences |= {value - load(each.buffer, each.offset) for value in values}
    return marked
