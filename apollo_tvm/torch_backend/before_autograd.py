"""Rules for Dynamo's graph: functions that torch would expand before any decomposition sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, interpolate

from apollo_tvm.frontend.torch.checks import one_hot
from apollo_tvm.frontend.torch.nearest import repeats_each


def rewrite_before_autograd(module: torch.fx.GraphModule) -> None:
    """Changes the graph in place."""
    for function, rule in RULES.items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            node.target = rule
    module.recompile()


def _adaptive_average(pool: Callable[..., Tensor], rank: int) -> Callable[..., Tensor]:
    """Global pooling is a mean. On a channels-last image torch's own adds an `as_strided`."""

    def adaptive_average(input: Tensor, output_size: Any) -> Tensor:
        sizes = output_size if isinstance(output_size, Sequence) else [output_size]
        if all(isinstance(size, int) and size == 1 for size in sizes):
            return input.mean(tuple(range(-rank, 0)), keepdim=True)
        return pool(input, output_size)

    return adaptive_average


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **options: Any,
) -> Tensor:
    """Nearest upsampling by whole factors is a broadcast, whose gradient is a sum and not a scatter."""
    usual = interpolate(input, size, scale_factor, mode, *rest, **options)  # dropped if it is not used
    pairs = list(zip(input.shape[2:], usual.shape[2:], strict=True))
    factors: Sequence[Any]
    if scale_factor is None:
        factors = [_whole_ratio(old, new) for old, new in pairs]
    else:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(pairs)
    whole = all(isinstance(factor, int | float) and factor >= 1 and factor % 1 == 0 for factor in factors)
    if mode not in ("nearest", "nearest-exact") or not whole:
        return usual
    lengths = (old if isinstance(old, int) else None for old, _ in pairs)
    if not all(map(partial(repeats_each, offset=0.5 * (mode != "nearest")), map(int, factors), lengths)):
        return usual
    spaced = input[(slice(None), slice(None), *(slice(None), None) * len(pairs))]
    repeated = spaced.expand(-1, -1, *(length for factor in factors for length in (-1, int(factor))))
    result = repeated.clone(memory_format=torch.contiguous_format).view(usual.shape)
    return result.to(usual.dtype).contiguous(memory_format=suggest_memory_format(usual))


def _whole_ratio(old: Any, new: Any) -> int | None:
    if isinstance(old, int) and isinstance(new, int):
        return new // old if new % old == 0 else None
    return 2 if statically_known_true(new == 2 * old) else None


_POOLS = adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
RULES = {
    interpolate: _interpolate,
    **{pool: _adaptive_average(pool, rank) for rank, pool in enumerate(_POOLS, 1)},
    torch.nn.functional.one_hot: one_hot,
}
