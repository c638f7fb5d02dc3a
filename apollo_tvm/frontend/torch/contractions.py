"""Matmul and attention. Half types are multiplied as stored and summed in float32."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tvm.relax import Expr
from tvm.relax import op as R

from apollo_tvm.frontend.ops import views
from apollo_tvm.frontend.sizes.lengths import shape_of
from apollo_tvm.frontend.torch.call import Call, Converter
from apollo_tvm.frontend.torch.reductions import softmax_or_zeros
from relay_passes import compounds
from relay_passes.bindings import array_of, as_constant, is_constant
from relay_passes.expr.parse import dtype_of
from relay_passes.expr.scalar import value_type


def _matmul(c: Call, a: Expr, b: Expr) -> Expr:
    return R.matmul(a, b, out_dtype=value_type(c.dtype))


def _linear(c: Call, x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    transposed = as_constant(array_of(weight).T) if is_constant(weight) else R.permute_dims(weight)
    result = _matmul(c, x, transposed)
    return result if bias is None else R.add(result, c.operand(bias))


def _addmm(c: Call, bias: Expr, a: Expr, b: Expr, beta: float, alpha: float) -> Expr:
    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else R.multiply(x, c.operand(factor))

    result = scaled(_matmul(c, a, b), alpha)
    return result if beta == 0 else R.add(result, scaled(c.operand(bias), beta))  # 0 ignores even NaN


def _attention(c: Call, q: Expr, k: Expr, v: Expr, mask: Expr | None, *options: Any) -> Expr:
    dropout, causal, scale, grouped = options
    if dropout:
        raise NotImplementedError("dropout is random; call .eval() on the module")
    if grouped and any(shape_of(x)[-3].value is None for x in (q, k, v)):
        raise NotImplementedError("the numbers of grouped heads must be fixed")
    if grouped:
        k, v = (c.emit(R.repeat(x, shape_of(q)[-3].hint // shape_of(x)[-3].hint, -3)) for x in (k, v))
    (*_, queries, depth), (*leading, keys, _) = shape_of(q), shape_of(k)
    if scale is None:
        scale = R.rsqrt(c.operand(depth)) if depth.value is None else depth.value**-0.5
    swapped = [*range(len(leading)), len(leading) + 1, len(leading)]
    weigh = partial(
        compounds.attention_weights, _matmul(c, q, R.permute_dims(k, swapped)), c.operand(scale), c.operand
    )
    if mask is not None:
        bias = (
            R.where(mask, c.operand(0), c.operand(-math.inf)) if dtype_of(mask) == "bool" else c.operand(mask)
        )
        weigh = partial(weigh, biases=[bias], softmax=partial(softmax_or_zeros, c))
    if not causal:
        return _matmul(c, weigh(), c.operand(v))
    query, key = (c.emit(views.arange(c.builder, 0, 1, count)) for count in (queries, keys))
    weights = weigh(visible=R.less_equal(key, R.expand_dims(query, 1)))
    columns = (R.expand_dims(R.astype(each, "int32"), 1) for each in (key, query))
    return compounds.causal_product(weights, c.operand(v), next(columns), next(columns), c.operand, c.emit)


CONTRACTIONS: dict[str, Converter] = {
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    "linear": _linear,
    "addmm": _addmm,
    "scaled_dot_product_attention": _attention,
}
