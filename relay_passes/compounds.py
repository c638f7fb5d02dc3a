"""Compound operators in terms of Relax's primitives, for `Decompose` and for every importer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm import relax, te, tirx
from tvm.relax import Expr
from tvm.relax import op as R

Number = Callable[[float], Expr]
"""Makes a constant of the type that the operator computes in."""
Emit = Callable[[Expr], Expr]
"""Gives a value that is used twice its place in the graph."""


def inverse_rms(x: Expr, mean: Callable[[Expr], Expr], epsilon: Expr) -> Expr:
    return R.rsqrt(R.add(mean(R.multiply(x, x)), epsilon))


def standardized(
    x: Expr, mean: Callable[[Expr], Expr], epsilon: Expr, emit: Emit = lambda value: value
) -> list[Expr]:
    """The result, the mean, and the reciprocal of the standard deviation, which is taken around the mean."""
    centre = emit(mean(x))
    centred = emit(R.subtract(x, centre))
    inverse = emit(inverse_rms(centred, mean, epsilon))
    return [emit(R.multiply(centred, inverse)), centre, inverse]


def expm1(x: Expr, number: Number) -> Expr:
    """Near 0, `exp(x) - 1` cancels; `tanh(x / 2) * (exp(x) + 1)` is equal and does not."""
    result = R.multiply(R.tanh(R.multiply(x, number(0.5))), R.add(R.exp(x), number(1)))
    return R.where(R.less(R.abs(x), number(2**-60)), x, result)


def log1p(x: Expr, number: Number, emit: Emit) -> Expr:
    """The logarithm of the rounded sum, corrected for that rounding."""
    one = number(1)
    total = emit(R.add(x, one))
    kept = emit(R.subtract(total, one))
    corrected = R.multiply(R.log(total), R.where(R.equal(kept, x), one, R.divide(x, kept)))
    return R.where(R.equal(total, one), x, corrected)


def signs_differ(rest: Expr, divisor: Expr, number: Number) -> Expr:
    zero = number(0)
    return R.logical_and(R.not_equal(rest, zero), R.not_equal(R.less(rest, zero), R.less(divisor, zero)))


def floored_remainder(x: Expr, divisor: Expr, number: Number, emit: Emit) -> Expr:
    """It has the divisor's sign. `x - floor(x / y) * y` would lose every digit for a large quotient."""
    rest = emit(R.mod(x, divisor))
    return R.where(signs_differ(rest, divisor, number), R.add(rest, divisor), rest)


def attention_weights(
    scores: Expr,
    scale: Expr,
    number: Number,
    *,
    cap: float = 0,
    biases: Sequence[Expr] = (),
    visible: Expr | None = None,
    softmax: Callable[[Expr], Expr] = R.nn.softmax,
) -> Expr:
    """From the products of queries and keys to the weights of the values. `cap` bounds a score softly."""
    scores = R.multiply(scores, scale)
    if cap > 0:
        scores = R.multiply(R.tanh(R.divide(scores, number(cap))), number(cap))
    scores = functools.reduce(R.add, biases, scores)
    return softmax(scores if visible is None else R.where(visible, scores, number(-math.inf)))


def softmax_or_zeros(scores: Expr, lowest: Expr, number: Number, emit: Emit, axis: int = -1) -> Expr:
    """A row that is -inf throughout gives zeros. Both guards cost one step a row, not an element."""
    scores = emit(scores)
    weights = emit(R.exp(R.subtract(scores, R.maximum(R.max(scores, [axis], True), lowest))))
    one = number(1)  # which the sum of any other row reaches
    return R.multiply(weights, R.divide(one, R.maximum(R.sum(weights, [axis], True), one)))


def causal_product(weights: Expr, values: Expr, keys: Expr, latest: Expr, number: Number, emit: Emit) -> Expr:
    """`weights @ values`, where a value past a row's `latest` key counts for nothing, even if it is NaN.

    The product takes the finite values. Each other one is added to the rows that see it. `keys` and `latest`
    are columns of int32 positions.
    """
    never, infinity = relax.const(2**31 - 1, "int32"), number(math.inf)
    result = R.matmul(weights, R.where(R.less(R.abs(values := emit(values)), infinity), values, number(0)))
    for is_fine, extreme in ((R.less, infinity), (R.greater, number(-math.inf))):
        first = R.min(R.where(is_fine(values, extreme), never, keys), [-2], True)
        result = R.add(result, R.where(R.less_equal(first, latest), extreme, number(0)))
    return result


def adaptive_average(builder: relax.BlockBuilder, x: Expr, counts: Mapping[int, int], emit: Emit) -> Expr:
    """Each axis in `counts` is cut into that many windows, which overlap unless they divide it evenly."""
    if whole := [axis for axis, count in counts.items() if count == 1]:
        x = emit(R.mean(x, whole, True))
    for axis in sorted(counts.keys() - whole):
        shape, count = list(x.ty.shape.values), counts[axis]
        if isinstance(shape[axis], tirx.IntImm) and int(shape[axis]) % count == 0:
            split = R.reshape(x, [*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]])
            x = emit(R.mean(split, [axis + 1]))
        else:
            x = emit(builder.call_te(_window_means, x, axis, count, primfunc_name_hint="adaptive_pool"))
    return x


def _window_means(x: te.Tensor, axis: int, count: int) -> te.Tensor:
    length, shape = x.shape[axis], [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    tap = te.reduce_axis((0, (length + 2 * count - 2) // count), "tap")

    def bounds(i: Sequence[Any]) -> tuple[Any, Any]:
        return i[axis] * length // count, ((i[axis] + 1) * length + count - 1) // count

    def total(*i: Any) -> Any:
        start, end = bounds(i)
        element = x(*i[:axis], start + tap, *i[axis + 1 :])
        return te.sum(tirx.if_then_else(start + tap < end, element, tirx.const(0, x.dtype)), tap)

    sums = te.compute(shape, total, "sums")
    return te.compute(shape, lambda *i: sums(*i) / (bounds(i)[1] - bounds(i)[0]).astype(x.dtype), "means")


def scattered_places(builder: relax.BlockBuilder, x: Expr, indices: Expr, axis: int, wraps: bool) -> Expr:
    """The indices of `scatter_elements`, as `scatter_nd` takes them: each with its own other coordinates.

    With `wraps`, a negative one is counted from the end here, and not by the scatter.
    """

    def places(given: te.Tensor, lengths: Any) -> te.Tensor:
        def element(*i: Any) -> Any:
            at = given(*i[:-1]).astype("int64")
            own = [*i[:axis], tirx.Select(at < 0, at + lengths[axis], at) if wraps else at, *i[axis + 1 : -1]]
            return sum(each.astype("int64") * (i[-1] == n).astype("int64") for n, each in enumerate(own))

        return te.compute([*given.shape, len(given.shape)], element, "places")

    return builder.call_te(places, indices, x.ty.shape)
