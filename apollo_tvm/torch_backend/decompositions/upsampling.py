"""Nearest upsampling by whole factors, as a broadcast. Its gradient is then a sum over each window.

torch turns `interpolate` into a gather before it differentiates, which no decomposition can undo, and a
gather's gradient is a scatter. So this rule applies earlier, to Dynamo's graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import interpolate


def upsample_by_repeating(module: torch.fx.GraphModule) -> None:
    """Rewrites Dynamo's graph in place."""
    nodes = module.graph.find_nodes(op="call_function", target=interpolate)
    for node in nodes:
        node.target = _interpolate
    if nodes:
        module.recompile()


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **options: Any,
) -> Tensor:
    usual = interpolate(input, size, scale_factor, mode, *rest, **options)  # dropped if it is not used
    pairs = list(zip(input.shape[2:], usual.shape[2:], strict=True))
    if scale_factor is None:
        factors = [_whole_ratio(old, new) for old, new in pairs]
    else:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(pairs)
    whole = all(isinstance(factor, int | float) and factor >= 1 and factor % 1 == 0 for factor in factors)
    if mode not in ("nearest", "nearest-exact") or not whole:
        return usual
    spaced = input[(slice(None), slice(None), *(slice(None), None) * len(pairs))]
    repeated = spaced.expand(-1, -1, *(length for factor in factors for length in (-1, int(factor))))
    result = repeated.clone(memory_format=torch.contiguous_format).view(usual.shape)
    return result.to(usual.dtype).contiguous(memory_format=suggest_memory_format(usual))


def _whole_ratio(old: Any, new: Any) -> int | None:
    if isinstance(old, int) and isinstance(new, int):
        return new // old if new % old == 0 else None
    return 2 if statically_known_true(new == 2 * old) else None
