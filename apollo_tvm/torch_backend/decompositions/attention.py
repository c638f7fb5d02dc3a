"""The CPU's fused attention as matmuls. As in torch, the backward pass computes the weights again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.torch_backend.decompositions.layouts import stored_in_order, stored_like, widened

aten = torch.ops.aten


def _matrices(x: Tensor, query: Tensor) -> Tensor:
    """One for each sample and head of the queries, several of which may share their keys and values."""
    x, heads = widened(x), query.shape[1]
    if x.shape[1] != heads:
        x = x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1)
    return x.flatten(0, -3)


def _scale(query: Tensor, given: float | None) -> float:
    return int(query.shape[-1]) ** -0.5 if given is None else given


def _up_to_the_diagonal(x: Tensor, beyond: float) -> Tensor:
    rows, columns = (torch.arange(count, device=x.device) for count in x.shape[-2:])
    return torch.where(columns <= rows.unsqueeze(1), x, beyond)


def _finite(x: Tensor) -> Tensor:
    return torch.where(x.abs() < math.inf, x, 0.0)


def _causal_product(weights: Tensor, values: Tensor) -> Tensor:
    """As `relay_passes.compounds.causal_product`: a value past the diagonal counts for nothing, even NaN."""
    rows, keys = (
        torch.arange(n, dtype=torch.int32, device=values.device)[:, None] for n in weights.shape[-2:]
    )
    result = weights.bmm(_finite(values))
    for is_fine, extreme in ((values < math.inf, math.inf), (values > -math.inf, -math.inf)):
        first = torch.where(is_fine, 2**31 - 1, keys).amin(-2, keepdim=True)
        result = result + torch.where(first <= rows, extreme, 0.0)
    return result


def _masked(scores: Tensor, query: Tensor, causal: bool, mask: Tensor | None) -> Tensor:
    if causal:
        scores = _up_to_the_diagonal(scores, -math.inf)
    return scores if mask is None else (_by_head(scores, query) + mask).flatten(0, 1)


def _by_head(matrices: Tensor, query: Tensor) -> Tensor:
    return matrices.unflatten(0, query.shape[:2])


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and the logarithm of what they were divided by."""
    top = scores.amax(-1, keepdim=True)
    weights = (scores - top.clamp(min=torch.finfo(top.dtype).min)).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # less only in a row that is masked throughout
    return weights * total.reciprocal(), torch.where(top == -math.inf, 0.0, top) + total.log()


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    q, k, v = (_matrices(x, query) for x in (query, key, value))
    weights, log_total = _softmax(_masked(q.bmm(k.mT) * _scale(query, scale), query, is_causal, attn_mask))
    result = _causal_product(weights, v) if is_causal else weights.bmm(v)
    result, log_total = _by_head(result, query), _by_head(log_total.squeeze(-1), query)
    return stored_like(result, query), stored_in_order(log_total, (0, 2, 1))


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_total: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p:
        return NotImplemented
    expected = (widened(grad) * widened(result)).sum(-1, keepdim=True).flatten(0, 1)
    q, k, v, grad = (_matrices(x, query) for x in (query, key, value, grad))
    scale = _scale(query, scale)
    # Without the alias, AOTAutograd would reuse the forward scores, and so keep them in memory.
    scores = _masked(aten.alias(q).bmm(k.mT) * scale, query, is_causal, attn_mask)
    weights, _ = _softmax(scores)  # `log_total` cancels only against scores with the very same bits
    of_scores = weights * (grad.bmm(v.mT) - expected) * scale
    if is_causal:  # a key that is not finite has already spoilt the rows that see it
        of_scores, k = _up_to_the_diagonal(of_scores, 0.0), _finite(aten.alias(k))

    def finished(gradient: Tensor, x: Tensor) -> Tensor:
        gradient = _by_head(gradient, query)
        if x.shape[1] != query.shape[1]:
            gradient = gradient.unflatten(1, (x.shape[1], -1)).sum(2)
        return stored_in_order(gradient.to(x.dtype), (0, 2, 1, 3))

    return (
        finished(of_scores.bmm(k), query),
        finished(of_scores.mT.bmm(q), key),
        finished(weights.mT.bmm(grad), value),
    )


ATTENTION: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _backward,
}
