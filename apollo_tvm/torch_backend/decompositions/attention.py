"""The CPU's fused attention as matmuls. As in torch, the backward pass computes the weights again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.torch_backend.decompositions.layouts import stored_in_order, stored_like, widened

aten = torch.ops.aten


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1)).unflatten(0, a.shape[:2])


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Several heads of the queries may share one of the keys and values."""
    x, heads = widened(x), query.shape[1]
    if x.shape[1] == heads:
        return x
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _scaled(x: Tensor, query: Tensor, scale: float | None) -> Tensor:
    return x * (int(query.shape[-1]) ** -0.5 if scale is None else scale)


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = _scaled(_product(query, key.mT), query, scale)
    if causal:
        rows, columns = (torch.arange(count, device=query.device) for count in scores.shape[-2:])
        scores = torch.where(columns <= rows.unsqueeze(1), scores, -math.inf)
    return scores if mask is None else scores + mask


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
    scores = _scores(widened(query), _for_each_head(key, query), is_causal, attn_mask, scale)
    top = scores.amax(-1, keepdim=True)
    top = torch.where(top == -math.inf, 0.0, top)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True).clamp(min=1)  # less only in a row that is masked throughout
    result = _product(weights * total.reciprocal(), _for_each_head(value, query))
    return stored_like(result, query), stored_in_order((top + total.log()).squeeze(-1), (0, 2, 1))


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
    # Without the aliases, AOTAutograd would reuse the forward scores, and so keep them in memory.
    q, k, v = (_for_each_head(aten.alias(x), query) for x in (query, key, value))
    grad = widened(grad)
    weights = (_scores(q, k, is_causal, attn_mask, scale) - log_total.unsqueeze(-1)).exp()
    expected = (grad * widened(result)).sum(-1, keepdim=True)
    of_scores = _scaled(weights * (_product(grad, v.mT) - expected), query, scale)

    def finished(gradient: Tensor, x: Tensor) -> Tensor:
        if x.shape[1] != query.shape[1]:
            gradient = gradient.unflatten(1, (x.shape[1], -1)).sum(2)
        return stored_in_order(gradient.to(x.dtype), (0, 2, 1, 3))

    return (
        finished(_product(of_scores, k), query),
        finished(_product(of_scores.mT, q), key),
        finished(_product(weights.mT, grad), value),
    )


ATTENTION: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: _forward,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _backward,
}
