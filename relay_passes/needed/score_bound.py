"""Bound a product of queries and keys closely enough for a mask as shallow as -10,000.

Each factor is an affine function `z @ A + c` of a norm's row `z`, whose length is known. So its own length is
at most that of `z` times the largest singular value of `A`, plus the length of `c`. `A` and `c` are found by
running the operations in between on a row of zeros and on each unit row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from relay_passes.bindings import array_of
from relay_passes.classify import factors
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import Axis, Size, as_index
from relay_passes.expr.scalar import Apply, Buffer, Fold, Load, Scalar, Weight, is_float, load
from relay_passes.expr.term import Term, find, rewrite, walk
from relay_passes.needed.intervals import SLACK
from relay_passes.needed.magnitudes import Magnitudes
from relay_passes.needed.nests import axes_in, nest_of
from relay_passes.needed.tokens import Tokens


class _NotAffine(Exception):
    pass


def score_bound(scores: Buffer, tokens: Tokens, magnitudes: Magnitudes) -> float:
    """Infinite unless both factors are affine functions of a norm's result."""
    rows = tokens.rows.get(scores)
    fold = rows.nest.value if rows else None
    sides = factors(fold.operand) if isinstance(fold, Fold) and fold.op == "add" else None
    if not rows or not sides:
        return math.inf
    lengths = []
    for side in sides:
        probe = _Probe(tokens, magnitudes)
        try:
            values = probe.values(side, rows.nest.axes, [*rows.others, *rows.nest.reduced], ())
        except _NotAffine:
            return math.inf
        depth = math.prod(axis.extent.hint for axis in rows.nest.reduced)
        values = np.moveaxis(values.reshape(len(values), -1, depth), 0, 1).astype(float)
        slopes = values[:, 1:] - values[:, :1]
        largest = np.sqrt(np.linalg.eigvalsh(slopes.mT @ slopes)[:, -1].clip(0))
        lengths.append(probe.length * largest + np.linalg.norm(values[:, 0], axis=-1))
    return float(np.max(lengths[0] * lengths[1])) * SLACK


class _Probe:
    def __init__(self, tokens: Tokens, magnitudes: Magnitudes) -> None:
        self._tokens, self._magnitudes = tokens, magnitudes
        self._arrays: dict[Buffer, np.ndarray] = {}
        self._row: Axis | None = None
        self.length = 0.0
        """Of a row of the norm that has been found."""

    def values(
        self, value: Scalar, axes: Sequence[Axis], own: Sequence[Axis], reduced: Sequence[Axis]
    ) -> np.ndarray:
        """For each probing row, the value at each point of the `own` axes."""
        if not self._is_affine(value):
            raise _NotAffine
        for buffer in find([value], Buffer):
            self._arrays[buffer] = self._arrays[buffer] if buffer in self._arrays else self._array(buffer)

        def in_probe(term: Term) -> Term:
            if not isinstance(term, Load) or term.buffer not in self._tokens.content or not self._row:
                return term
            start = self._row.index * self._tokens.width(term.buffer)
            return load(term.buffer, start + self._tokens.place_of(term, axes).within, term.guard)

        if not self._row:
            raise _NotAffine
        return self._evaluated(rewrite([value], in_probe)[0], [self._row, *own], reduced)

    def _array(self, buffer: Buffer) -> np.ndarray:
        tokens, producer = self._tokens, self._tokens.producers.get(buffer)
        if type(buffer) is Weight:
            return array_of(tokens.tensors.tensor(buffer))
        if producer is None or (buffer in tokens.content and tokens.token_count(buffer) != 1):
            raise _NotAffine
        if buffer not in tokens.content:
            nest = nest_of(producer, tokens.tensors)
            self._arrays |= {each: self._array(each) for each in producer.inputs}
            return self._evaluated(nest.value, nest.kept, nest.reduced)
        if buffer in self._magnitudes.lengths:
            length, row = self._magnitudes.lengths[buffer]
            if self._row or row.value is None or row is not tokens.width(buffer):
                raise _NotAffine
            self.length, self._row = length, Axis("probe", as_index(row.value + 1))
            return np.eye(row.value + 1, row.value, -1, np.float32)
        rows = tokens.rows[buffer]
        if not rows.is_aligned or rows.folded_tokens or buffer in tokens.starts:
            raise _NotAffine
        return self.values(rows.nest.value, rows.nest.axes, rows.others, rows.nest.reduced)

    def _evaluated(self, value: Scalar, kept: Sequence[Axis], reduced: Sequence[Axis]) -> np.ndarray:
        """What varies with a token's position, or with an open size, has no one value."""
        axes = [*kept, *reduced]
        if find([value, *(axis.extent for axis in axes)], Size) or not set(axes).issuperset(axes_in(value)):
            raise _NotAffine
        if reduced and not (isinstance(value, Fold) and value.op == "add"):
            raise _NotAffine
        if not isinstance(value, Fold):
            return np.ascontiguousarray(evaluate(value, kept, [], self._arrays))
        numbers, operands = {axis: n for n, axis in enumerate(axes)}, list[object]()
        for side in factors(value.operand) or ():
            own = [axis for axis in numbers if axis in side.varies_with]
            operands += evaluate(side, own, [], self._arrays), [numbers[axis] for axis in own]
        if not operands or not value.varies_with.issuperset(axes):
            raise _NotAffine
        return np.ascontiguousarray(np.einsum(*operands, list(range(len(kept))), optimize=True))  # type: ignore[call-overload]

    def _is_affine(self, value: Scalar) -> bool:
        is_control = self._tokens.is_control
        for term in walk([value], lambda term: not is_control(term) and not isinstance(term, Load)):
            if is_control(term) or (isinstance(term, Load) and is_control(term.offset)):
                continue
            op, varying = getattr(term, "op", ""), [not is_control(each) for each in term.children]
            is_scaled = (op == "mul" and sum(varying) == 1 < len(varying)) or (op == "div" and not varying[1])
            is_linear = op in ("add", "sub", "cast") or op.startswith("round_") or is_scaled
            if not (is_linear and isinstance(term, Apply | Fold) and is_float(term.dtype)):
                return False
        return True
