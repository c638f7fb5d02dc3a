"""Raise where eager PyTorch refuses an operand's values. Its own decompositions leave those checks out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten


@torch.library.custom_op("apollo::checked", mutates_args=())
def checked(x: Tensor, holds: Tensor, complaint: str) -> Tensor:
    """A copy of `x`, if every element of `holds` is true. Both have one shape."""
    if not holds.all():
        raise RuntimeError(complaint)
    return x.clone()


@checked.register_fake
def _(x: Tensor, holds: Tensor, complaint: str) -> Tensor:
    return x.clone()


def probability(x: Tensor, what: str) -> Tensor:
    return checked(x, (x >= 0) & (x <= 1), f"all elements of {what} should be between 0 and 1")


def position(x: Tensor, length: Any, what: str) -> Tensor:
    return checked(x, (x >= 0) & (x < length), f"{what} is out of range")


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if isinstance(num_classes, int) and num_classes < 0:
        return torch.nn.functional.one_hot(tensor)
    classes = torch.arange(num_classes, device=tensor.device)
    return (position(tensor, num_classes, "a class of one_hot").unsqueeze(-1) == classes).long()


def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any, **options: Any) -> Any:
    rule = decomposition_table[aten.binary_cross_entropy.default]
    return rule(probability(x, "input"), probability(target, "target"), *rest, **options)


def _max_unpool(operator: Any) -> Callable[..., Any]:
    def unpool(x: Tensor, indices: Tensor, size: Any, *rest: Any) -> Any:
        indices = position(indices, torch.Size(size).numel(), "an index of max_unpool")
        return decomposition_table[operator](x, indices, size, *rest)

    return unpool


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    index = position(index, x.shape[dim] if x.ndim else 1, "an index of index_copy")
    return decomposition_table[aten.index_copy.default](x, dim, index, source)


CHECKS: dict[Any, Callable[..., Any]] = {
    aten.binary_cross_entropy.default: _binary_cross_entropy,
    aten.index_copy.default: _index_copy,
    **{each: _max_unpool(each) for each in (aten.max_unpool2d.default, aten.max_unpool3d.default)},
}
