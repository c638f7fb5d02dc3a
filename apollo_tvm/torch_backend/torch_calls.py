"""What a program calls in place of some of PyTorch's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from apollo_tvm.torch_backend.strides import channels_last, dense_strides

aten = torch.ops.aten


def copy_unless_there(target: torch.Tensor, source: Any, *options: Any) -> torch.Tensor:
    """A kernel may already have written it in place."""
    if source is target:
        return target
    there = isinstance(source, torch.Tensor) and source.layout is target.layout is torch.strided
    return (
        target
        if there and source.dtype is target.dtype and source.is_set_to(target)
        else target.copy_(source, *options)
    )


def with_channels_last(convolution: Callable[..., Any]) -> Callable[..., Any]:
    """The library keeps its image's layout, and reorders least in this one."""
    return _convolve if convolution is aten.convolution.default else _convolve_backward


def _relaid(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.ndim not in (4, 5) or x.stride(1) == 1:
        return x
    return x.new_empty_strided(x.shape, dense_strides(x.shape, channels_last(x.ndim))).copy_(x)


def _convolve(x: Any, *rest: Any) -> Any:
    return aten.convolution.default(_relaid(x), *rest)


def _convolve_backward(gradient: Any, x: Any, weight: Any, *options: Any) -> Any:
    of_image, of_filter, of_bias = aten.convolution_backward.default(
        _relaid(gradient), _relaid(x), weight, *options
    )
    if of_filter is not None and weight.is_contiguous():
        of_filter = of_filter.contiguous()
    return of_image, of_filter, of_bias
