"""Broadcasting along open axes, any of which may turn out to have length 1.

Relax broadcasts only a fixed 1, so an operand whose length may be either is first stretched by a view.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import Expr

from apollo_tvm.errors import ModelError
from apollo_tvm.frontend.sizes.derived import DerivedSizes
from apollo_tvm.frontend.sizes.lengths import require, require_equal, shape_expr, shape_of
from relay_passes.bindings import known_shape
from relay_passes.expr.evaluate import evaluate_index
from relay_passes.expr.index import ONE, Index, Size, greatest, least
from relay_passes.expr.term import find

_TRIALS = 1 << 14
Shape = Sequence[Index]
Labels = Sequence[Hashable]
_Common = Mapping[Any, tuple[Index, Collection[Index]]]
"""By label: the result's length, and the lengths that may be 1 in its place."""


def aligned(
    builder: relax.BlockBuilder, sizes: DerivedSizes, operands: Sequence[Any], spared: int = 0
) -> list[Expr]:
    """Operands of which each axis but the last `spared` has one length, or a fixed 1."""
    operands = [_normal(builder, x) for x in operands]
    if any(known_shape(x) is None for x in operands):
        return operands
    labels = [
        [back if back < -spared else (n, back) for back in range(-x.ty.ndim, 0)]
        for n, x in enumerate(operands)
    ]
    return aligned_by_label(builder, sizes, operands, labels)


def aligned_by_label(
    builder: relax.BlockBuilder, sizes: DerivedSizes, operands: Sequence[Expr], labels: Sequence[Labels]
) -> list[Expr]:
    """The axes that meet are those with the same label."""
    common = _common_lengths(sizes, list(map(shape_of, operands)), labels)
    return [_fitted(builder, x, own, common) for x, own in zip(operands, labels, strict=True)]


def expanded(builder: relax.BlockBuilder, sizes: DerivedSizes, x: Expr, wanted: Shape) -> Expr:
    """`x` broadcast against a tensor of the shape `wanted`."""
    labels = range(-len(wanted), 0), range(-x.ty.ndim, 0)
    common = _common_lengths(sizes, [wanted, shape_of(x)], labels)
    x = _fitted(builder, x, labels[1], common)
    shapes = _checked_shape(builder, wanted, labels[0], common), shape_of(x)
    pairs = itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE)
    return relax.op.broadcast_to(x, shape_expr([own if new is ONE else new for new, own in pairs][::-1]))


def stretched(builder: relax.BlockBuilder, x: Expr, shape: Shape) -> Expr:
    """`x`, ready to be broadcast to `shape` and no further."""
    x = _normal(builder, x)
    labels, own = range(-x.ty.ndim, 0), shape_of(x)
    if len(own) > len(shape):
        raise ModelError(f"a tensor of {len(own)} axes cannot be broadcast to {len(shape)}")
    return _fitted(builder, x, labels, {a: (shape[a], [own[a]] * (own[a].value is None)) for a in labels})


def equalized(builder: relax.BlockBuilder, x: Expr, shape: Shape, who: str) -> Expr:
    """`x`, whose lengths must equal those of `shape`, with these very lengths."""
    x = _normal(builder, x)
    if len(own := shape_of(x)) != len(shape):
        raise ModelError(f"{who} needs an operand of {len(shape)} axes, not of {len(own)}")
    for have, want in zip(own, shape, strict=True):
        require_equal(builder, have, want, who)
    return x if own == list(shape) else _view(builder, x, shape, ())


def joinable(builder: relax.BlockBuilder, parts: Sequence[Expr], axis: int, who: str) -> list[Expr]:
    """The parts of a concatenation, with the very same lengths along the other axes."""
    common = [min(each, key=lambda n: n.value is None) for each in zip(*map(shape_of, parts), strict=True)]
    axis %= len(common)
    return [
        equalized(builder, x, [*common[:axis], shape_of(x)[axis], *common[axis + 1 :]], who) for x in parts
    ]


def _normal(builder: relax.BlockBuilder, x: Expr) -> Expr:
    return builder.normalize(x) if isinstance(x, relax.Call) else x


def _common_lengths(sizes: DerivedSizes, shapes: Sequence[Shape], labels: Sequence[Labels]) -> _Common:
    met: dict[Hashable, dict[Index, None]] = defaultdict(dict)
    for label, length in zip(itertools.chain(*labels), itertools.chain(*shapes), strict=True):
        if length is not ONE:
            met[label][length] = None
    axes = {label: list(each) for label, each in met.items() if len(each) > 1 and find(each, Size)}
    if not axes:
        return {}
    flags = _may_be_broadcast(tuple(tuple(map(sizes.expanded, lengths)) for lengths in axes.values()))
    common = {}
    for (label, lengths), of_axis in zip(axes.items(), flags, strict=True):
        may_be_one = list(itertools.compress(lengths, of_axis))
        sure = [length for length in lengths if length not in may_be_one]
        sure.sort(key=lambda length: (length.value is None, sizes.expanded(length) is not length))
        common[label] = sure[0] if sure else sizes.broadcast(lengths), may_be_one
    return common


@functools.lru_cache(256)
def _may_be_broadcast(axes: tuple[tuple[Index, ...], ...]) -> list[list[bool]]:
    """Whether each length is 1 beside another, for some sizes at which all the axes fit.

    It tries small sizes, equal ones, and those around the lengths' constants. A miss can only cost an
    `InputError`: lengths that are not stretched are checked to be equal.
    """
    lengths = [length for axis in axes for length in axis]
    constants = sorted({abs(c) for each in find(lengths, Index) for _, c in each.terms})
    near, random = np.add.outer([0, *constants], [0, 0, 1, 2]).ravel(), np.random.default_rng(0)

    def anywhere() -> np.ndarray:
        return random.integers(4 * constants[-1] + 1, size=_TRIALS)

    shared = anywhere()

    def drawn() -> np.ndarray:
        kinds: list[Any] = [1, 1, random.choice(near, _TRIALS), anywhere(), shared]
        return np.choose(random.integers(len(kinds), size=_TRIALS), kinds)

    trials = {size: drawn() for size in sorted(find(lengths, Size), key=str)}
    values = [np.array([np.broadcast_to(evaluate_index(n, trials), _TRIALS) for n in axis]) for axis in axes]
    pairs = [(each, each.max(0) * each.all(0)) for each in values]  # 1 beside 0 gives 0
    fit = np.all([(((each == 1) | (each == common)) & (each >= 0)).all(0) for each, common in pairs], 0)
    return [((each == 1) & (common != 1) & fit).any(1).tolist() for each, common in pairs]


def _checked_shape(builder: relax.BlockBuilder, shape: Shape, labels: Labels, common: _Common) -> list[Index]:
    result = list(shape)
    for axis, (own, label) in enumerate(zip(shape, labels, strict=True)):
        if label in common and own not in (ONE, common[label][0]):
            result[axis], may_be_one = common[label]
            if own in may_be_one:
                gap = least(*(greatest(own - other, other - own) for other in (ONE, result[axis])))
                words = f"{own} to be 1" + f" or {result[axis]}" * (result[axis] is not ONE)
                require(builder, gap, 0, "broadcasting", words)
            else:
                require_equal(builder, own, result[axis], "broadcasting")
    return result


def _fitted(builder: relax.BlockBuilder, x: Expr, labels: Labels, common: _Common) -> Expr:
    own = shape_of(x)
    shape = _checked_shape(builder, own, labels, common)
    changed = [axis for axis in range(len(own)) if own[axis] is not shape[axis]]
    return _view(builder, x, shape, [a for a in changed if own[a] in common[labels[a]][1]]) if changed else x


def _view(builder: relax.BlockBuilder, x: Expr, shape: Shape, stretching: Collection[int]) -> Expr:
    def broadcast(data: te.Tensor, lengths: Any) -> te.Tensor:
        steps = [tirx.min(n - 1, 1) if axis in stretching else 1 for axis, n in enumerate(data.shape)]

        def element(*i: Any) -> Any:
            rows = [at * step for at, step in zip(i[:-1], steps, strict=False)]
            if len(i) - 1 not in stretching:
                return data(*rows, i[-1])
            # A step of unknown size would make every vector a gather.
            return tirx.if_then_else(data.shape[-1] < 2, data(*rows, 0), data(*rows, i[-1]))

        return te.compute(lengths, element, "broadcast")

    return builder.emit_te(broadcast, x, shape_expr(shape))
