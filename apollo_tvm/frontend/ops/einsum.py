"""Einstein summation with NumPy's broadcasting, as products of two operands each."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

from tvm import relax, te
from tvm.relax import Expr

from apollo_tvm.frontend.ops.broadcasting import aligned_by_label
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import require_equal, shape_expr, shape_of
from relay_passes.expr.index import ONE, Index, product

Factor = tuple[Expr, Sequence[Any]]
"""A tensor, and a label for each of its axes."""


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

    factors = list(zip(operands, labels, strict=True))
    while factors[2:]:
        pair = min(itertools.combinations(range(len(factors)), 2), key=partial(_work, factors, lengths))
        rest = [each for n, each in enumerate(factors) if n not in pair]
        needed = {*kept, *(label for _, own in rest for label in own)}
        two = [factors[n] for n in pair]
        passed = [label for label in _labels_of(two) if label in needed]
        factors = [*rest, (builder.emit(_summed(builder, two, passed)), passed)]
    return _summed(builder, factors, kept)


def _labels_of(factors: Sequence[Factor]) -> list[Any]:
    return list(dict.fromkeys(label for _, own in factors for label in own))


def _work(factors: Sequence[Factor], lengths: Mapping[Any, Index], pair: Sequence[int]) -> int:
    return product(lengths[label] for label in _labels_of([factors[n] for n in pair])).hint


def _summed(builder: relax.BlockBuilder, factors: Sequence[Factor], kept: Sequence[Any]) -> Expr:
    """The product of the factors, summed over the labels that are not kept."""
    lengths = dict.fromkeys(_labels_of(factors), ONE)
    for x, own in factors:
        lengths |= {label: n for label, n in zip(own, shape_of(x), strict=True) if n is not ONE}

    def contraction(extents: Any, *tensors: te.Tensor) -> te.Tensor:
        extent = dict(zip(lengths, extents, strict=False))
        summed = {label: te.reduce_axis((0, extent[label]), "k") for label in lengths if label not in kept}

        def element(*i: Any) -> Any:
            at = dict(zip(kept, i, strict=True)) | summed
            reads = (
                tensor(*(0 if n is ONE else at[label] for n, label in zip(shape_of(x), own, strict=True)))
                for tensor, (x, own) in zip(tensors, factors, strict=True)
            )
            term = reduce(operator.mul, reads)
            return te.sum(term, axis=list(summed.values())) if summed else term

        return te.compute([extent[label] for label in kept], element, "einsum")

    return builder.call_te(
        contraction, shape_expr([*lengths.values(), 0]), *(x for x, _ in factors), primfunc_name_hint="einsum"
    )
