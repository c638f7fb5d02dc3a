"""Random masks as comparisons with uniform numbers. Those are float32 at least: half types are too coarse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from apollo_tvm.frontend.torch.checks import probability
from apollo_tvm.torch_backend.decompositions.layouts import widened

aten = torch.ops.aten


def _with_chance(like: Tensor, chance: Tensor | float) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32) < chance


def _masked(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (widened(x) * mask * scale).to(torch.result_type(x, 1.0))


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _with_chance(x, 1 - p)
    return _masked(x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


def _bernoulli(x: Tensor, p: Tensor | float | None = None, *, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    chance = x if p is None else p
    return _with_chance(x, probability(chance, "p") if isinstance(chance, Tensor) else chance).to(x.dtype)


DROPOUT: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.native_dropout_backward.default: _masked,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
    aten.bernoulli.Tensor: _bernoulli,
}
