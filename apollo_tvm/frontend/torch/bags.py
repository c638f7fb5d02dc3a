"""`EmbeddingBag`, as a gather and a scatter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.frontend.torch.checks import checked

_MEAN, _MAX = 1, 2


def _embedding_bag(
    weight: Tensor,
    items: Tensor,
    offsets: Tensor,
    _by_use: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    scales: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The other three results serve only the gradient."""
    count, bags, offsets = items.shape[0], offsets.shape[0] - has_end, offsets.long()
    earlier = torch.cat([offsets.new_zeros(1), offsets[:-1]])
    highest = (torch.arange(offsets.shape[0]) > 0) * count
    complaint = "the offsets of EmbeddingBag must rise from 0, and stay within its input"
    offsets = checked(offsets, (offsets >= earlier) & (offsets <= highest), complaint)
    # An item's bag is the last that starts at or before it. A spare one takes the items that do not count.
    bag = offsets.new_zeros(count + 1).index_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:count] - 1
    if padding is not None:
        bag = bag.masked_fill(items == padding % weight.shape[0], bags)
    rows = torch.embedding(weight, items).to(torch.promote_types(weight.dtype, torch.float32))
    rows, result = (
        rows if scales is None else rows * scales[:, None],
        rows.new_zeros(bags + 1, weight.shape[1]),
    )
    if mode == _MAX:
        result = result.scatter_reduce(0, bag[:, None].expand_as(rows), rows, "amax", include_self=False)
    else:
        result = result.index_add(0, bag, rows)
    if mode == _MEAN:
        result = (
            result / offsets.new_zeros(bags + 1).index_add(0, bag, torch.ones_like(bag)).clamp(min=1)[:, None]
        )
    return result[:bags].to(weight.dtype), bag, bag, bag


BAGS: dict[Any, Callable[..., Any]] = dict.fromkeys(
    (torch.ops.aten.embedding_bag.default, torch.ops.aten.embedding_bag.padding_idx), _embedding_bag
)
