"""Strides and precision. A rule's result must allow the same views as the operator's own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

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
