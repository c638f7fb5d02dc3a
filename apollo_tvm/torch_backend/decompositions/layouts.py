"""Strides and precision. A rule's result must allow the same views as the operator's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def widened(x: Tensor) -> Tensor:
    """Half types are computed in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def stored_in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """`order` lists the axes from the outermost. The copy costs nothing in a converted graph."""
    return x.permute(list(order)).contiguous().permute([list(order).index(n) for n in range(x.dim())])


def stored_like(x: Tensor, model: Tensor) -> Tensor:
    """With the strides of `empty_like(model)`."""
    return aten.copy(torch.empty_like(model), x)


def _as_strided(x: Tensor, sizes: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> Any:
    """Global pooling of a channels-last image restrides only axes of length 1, which moves nothing."""
    if len(sizes) != x.dim() or not (offset is None or statically_known_true(offset == x.storage_offset())):
        return NotImplemented
    for size, stride, old_size, old_stride in zip(sizes, strides, x.shape, x.stride(), strict=True):
        stays = statically_known_true(size == 1) or statically_known_true(stride == old_stride)
        if not (stays and statically_known_true(size == old_size)):
            return NotImplemented
    return aten.alias(x)


LAYOUTS: dict[Any, Callable[..., Any]] = {aten.as_strided.default: _as_strided}
