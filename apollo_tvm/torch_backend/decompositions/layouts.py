"""Strides and precision. A rule's result must allow the same views as the operator's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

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


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Eager mode keeps channels last, and torch's own rule does not."""
    rolled = torch._refs.roll(x, shifts, dims)
    return rolled.contiguous(memory_format=suggest_memory_format(x)) if dims else rolled


LAYOUTS: dict[Any, Callable[..., Any]] = {aten.roll.default: _roll}
