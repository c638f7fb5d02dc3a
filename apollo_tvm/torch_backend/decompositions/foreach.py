"""The optimizers' operators on lists of tensors, one tensor at a time. Layer III packs them again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _each(operator: Callable[..., Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
    """An argument that is no list is shared by all."""
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = [each if isinstance(each, list | tuple) else [each] * count for each in arguments]
    return [operator(*row, **options) for row in zip(*columns, strict=True)]


def _with_value(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, a, b, value=1: operator(x, a, b, value=value)


def _with_values(operator: Callable[..., Tensor], xs: Any, left: Any, right: Any, values: Tensor) -> Any:
    def step(x: Tensor, a: Tensor, b: Tensor, value: Tensor) -> Tensor:
        return operator(x, (a * value).to(a.dtype), b)

    return _each(step, xs, left, right, values.unbind())


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_ALIKE = (
    "abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf exp expm1 floor frac lerp log "
    "log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _ALIKE.split()},
    "maximum": torch.clamp_min,  # which takes a number too
    "minimum": torch.clamp_max,
    "addcmul": _with_value(torch.addcmul),
    "addcdiv": _with_value(torch.addcdiv),
    "norm": _norm,
    "copy": aten.copy,
    "zero": torch.zeros_like,
}
FOREACH: dict[Any, Callable[..., Any]] = {
    **{
        getattr(packet, overload): functools.partial(_each, operator)
        for name, operator in _OPERATORS.items()
        if (packet := getattr(aten, f"_foreach_{name}", None))
        for overload in packet.overloads()
        if not overload.endswith("out")
    },
    aten._foreach_addcmul.Tensor: functools.partial(_with_values, torch.addcmul),
    aten._foreach_addcdiv.Tensor: functools.partial(_with_values, torch.addcdiv),
}
