"""Batch and group norm in training. Every sum is taken around the mean, so a large mean cancels nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.torch_backend.decompositions.layouts import widened

aten = torch.ops.aten


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return widened(vector).reshape([-1] + [1] * (x.dim() - 2))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, ...]:
    if not training:
        running = running_mean, running_variance
        results = aten._native_batch_norm_legit_no_training(x, weight, bias, *running, momentum, epsilon)
        return *results, running_mean.clone(), running_variance.clone()
    variance, mean = torch.var_mean(widened(x), _other_axes(x), correction=0)
    inverse = (variance + epsilon).rsqrt()
    scale = inverse if weight is None else inverse * weight
    result = (widened(x) - _by_channel(mean, x)) * _by_channel(scale, x)
    result = result if bias is None else result + _by_channel(bias, x)

    def updated(running: Tensor, now: Tensor) -> Tensor:
        return (widened(running) * (1 - momentum) + now * momentum).to(running.dtype)

    count = x.numel() // x.shape[1]
    unbiased = variance * count / (count - 1)
    saved = (each.to(running_mean.dtype) if x.is_cpu else each for each in (mean, inverse))
    return result.to(x.dtype), *saved, updated(running_mean, mean), updated(running_variance, unbiased)


def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Any,
    running_variance: Any,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if not training:
        mean, inverse = running_mean, (widened(running_variance) + epsilon).rsqrt()
    grad, inverse, centred = widened(grad), widened(inverse), widened(x) - _by_channel(mean, x)
    of_bias, of_weight = grad.sum(_other_axes(x)), (grad * centred).sum(_other_axes(x)) * inverse
    if training:
        count = x.numel() // x.shape[1]
        grad = grad - _by_channel(of_bias / count, x) - centred * _by_channel(of_weight * inverse / count, x)
    of_x = grad * _by_channel(inverse if weight is None else inverse * weight, x)
    return _only(wanted, x, weight, of_x, of_weight, of_bias)


def _group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    batch, channels, area, groups, wanted = rest
    shape = batch, groups, channels // groups, area
    grad, mean, inverse = widened(grad).reshape(shape), widened(mean), widened(inverse)
    inverse = inverse.reshape(batch, groups, 1, 1)
    normal = (widened(x).reshape(shape) - mean.reshape(inverse.shape)) * inverse
    of_bias, of_weight = grad.sum(3, keepdim=True), (grad * normal).sum(3, keepdim=True)
    scale = 1 if weight is None else widened(weight).reshape(groups, -1, 1)
    shift, slope = ((each * scale).mean(2, keepdim=True) / area for each in (of_bias, of_weight))
    of_x = ((grad * scale - shift - normal * slope) * inverse).reshape(x.shape)
    return _only(wanted, x, weight, of_x, of_weight.sum(0).flatten(), of_bias.sum(0).flatten())


def _only(wanted: Sequence[bool], x: Tensor, weight: Tensor | None, *gradients: Tensor) -> tuple[Any, ...]:
    """The gradients of the input, the weight and the bias. Autograd gives a lone bias its own type."""
    dtypes = x.dtype, *[gradients[-1].dtype if weight is None else weight.dtype] * 2
    return tuple(
        gradient.to(dtype) if needed else None
        for gradient, dtype, needed in zip(gradients, dtypes, wanted, strict=True)
    )


NORMS: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_functional.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_group_norm_backward.default: _group_norm_backward,
}
