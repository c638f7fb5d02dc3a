"""Losses. Counts divide tensors, since a fraction of symbolic sizes is not a value that a graph can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.torch_backend.decompositions.layouts import widened

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # torch's numbers for a loss's reduction


def _class_axis(x: Tensor) -> int:
    return min(x.dim() - 1, 1)


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[Tensor, Tensor, Tensor]:
    """Which targets count, their classes and their weights, each with one element along the class axis."""
    target = (target.reshape(1) if x.dim() == 1 else target.unsqueeze(1)).long()
    counted = target != ignored
    classes = torch.where(counted, target, 0)
    if weight is None:
        return counted, classes, counted.to(torch.promote_types(x.dtype, torch.float32))
    return counted, classes, torch.where(counted, widened(weight)[classes], 0)


def _nll(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    counted, classes, weights = _targets(x, target, weight, ignored)
    losses = torch.where(counted, -widened(x.gather(_class_axis(x), classes)) * weights, 0)
    if reduction == _NONE and x.dim() > 1:
        return losses.squeeze(1).to(x.dtype), x.new_zeros(())
    total = weights.sum()
    return (losses.sum() / total if reduction == _MEAN else losses.sum()).to(x.dtype), total.to(x.dtype)


def _nll_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    counted, classes, weights = _targets(x, target, weight, ignored)
    grad, axis = widened(grad), _class_axis(x)
    if reduction == _MEAN:
        grad = grad / total
    elif reduction == _NONE and x.dim() > 1:
        grad = grad.unsqueeze(1)
    of_rows = torch.where(counted, -grad * weights, 0).to(x.dtype)
    every_class = torch.arange(x.shape[axis], device=x.device).view([-1] + [1] * (x.dim() - 1 - axis))
    return torch.where(every_class == classes, of_rows, 0)


def _of_difference(slope: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, *options: float) -> Tensor:
        difference = widened(x) - widened(target)
        scale = widened(grad) / difference.numel() if reduction == _MEAN else grad
        return (slope(difference, *options) * scale).to(x.dtype)

    return backward


LOSSES: dict[Any, Callable[..., Any]] = {
    aten.nll_loss_forward.default: _nll,
    aten.nll_loss2d_forward.default: _nll,
    aten.nll_loss_backward.default: _nll_backward,
    aten.nll_loss2d_backward.default: _nll_backward,
    aten.mse_loss_backward.default: _of_difference(lambda d: 2 * d),
    aten.huber_loss_backward.default: _of_difference(lambda d, delta: d.clamp(-delta, delta)),
    aten.smooth_l1_loss_backward.default: _of_difference(
        lambda d, beta: (d / beta).clamp(-1, 1) if beta else d.sign()
    ),
}
