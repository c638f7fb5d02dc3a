"""Einstein summation as one primitive, with NumPy's broadcasting."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tvm import relax, te
from tvm.relax import Expr

from apollo_tvm.frontend.ops.broadcasting import aligned_by_label
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_expr, shape_of
from relay_passes.expr.index import ONE


def einsum(
    builder: relax.BlockBuilder, sizes: DerivedSizes, equation: str, inputs: Sequence[Expr], who: str
) -> Expr:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")

    def labelled(term: str, rank: int) -> list[Any]:
        """The axes that an ellipsis stands for are numbered from the back."""
        before, dots, after = term.partition("...")
        if (hidden := rank - len(before + after)) < 0 or (hidden and not dots):
            raise ValueError(f"the term {term!r} does not name {rank} axes")
        return [*before, *range(-hidden, 0), *after]

    labels = [labelled(term, x.ty.ndim) for term, x in zip(terms, inputs, strict=True)]
    uses = Counter(label for own in labels for label in own)
    once = "".join(sorted(label for label, count in uses.items() if count == 1 and isinstance(label, str)))
    result = right if arrow else "..." + once
    hidden = sum(isinstance(label, int) for label in uses) * ("..." in result)
    kept = labelled(result, len(result.replace("...", "")) + hidden)
    for x, own in zip(inputs, labels, strict=True):  # a diagonal is not broadcast
        for length, label in zip(shape_of(x), own, strict=True):
            require_equal(builder, length, shape_of(x)[own.index(label)], who)
    operands, lengths = (
        aligned_by_label(builder, sizes, inputs, labels),
        dict.fromkeys(uses, ONE),
    )
    for x, own in zip(operands, labels, strict=True):
        for length, label in zip(shape_of(x), own, strict=True):
            if length is not ONE and lengths[label] is not ONE:
                require_equal(builder, length, lengths[label], who)
            lengths[label] = lengths[label] if length is ONE else length

    def contraction(extents: Any, *tensors: te.Tensor) -> te.Tensor:
        extent = dict(zip(lengths, extents, strict=False))
        summed = {label: te.reduce_axis((0, extent[label]), "k") for label in lengths if label not in kept}

        def element(*i: Any) -> Any:
            at = dict(zip(kept, i, strict=True)) | summed
            reads = (
                tensor(*(0 if n is ONE else at[label] for n, label in zip(shape_of(x), own, strict=True)))
                for tensor, x, own in zip(tensors, operands, labels, strict=True)
            )
            term = functools.reduce(operator.mul, reads)
            return te.sum(term, axis=list(summed.values())) if summed else term

        return te.compute([extent[label] for label in kept], element, "einsum")

    return builder.call_te(
        contraction, shape_expr([*lengths.values(), 0]), *operands, primfunc_name_hint="einsum"
    )
