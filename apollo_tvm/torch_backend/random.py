"""Random numbers as a function of a seed and a position, so that dropout fuses like any other operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from apollo_tvm.frontend.ops.random_bits import KEYS, MIXER, RANDOM_BITS

aten = torch.ops.aten
SEED = aten.randint.low  # from torch's generator, so torch.manual_seed decides everything


@torch.library.custom_op("apollo::uniform", mutates_args=())
def uniform(keys: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The numbers that our kernels make, for a shape that they cannot take."""

    def mixed(x: torch.Tensor) -> torch.Tensor:
        for shift, factor in MIXER:
            x = (x ^ x >> shift) * factor & 0xFFFFFFFF
        return x

    positions, bits = torch.arange(torch.Size(shape).numel(), device=keys.device), _bits(dtype)
    state = mixed(mixed((positions ^ keys[0]) & 0xFFFFFFFF) + keys[1] + (positions >> 32) & 0xFFFFFFFF)
    return ((state >> 32 - bits) * 2.0**-bits).to(dtype).reshape(shape)


@uniform.register_fake
def _(keys: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return keys.new_empty(shape, dtype=dtype)


def _bits(dtype: torch.dtype) -> int:
    return RANDOM_BITS.get(str(dtype).removeprefix("torch."), 0)


def _rand(shape: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    return uniform(SEED(0, 1 << 32, [KEYS], device=device), shape, dtype) if _bits(dtype) else NotImplemented


def _rand_like(x: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    made = _rand(x.shape, dtype=dtype or x.dtype, device=device or x.device)
    like = torch.empty_like(x, dtype=dtype, device=device, memory_format=options.get("memory_format"))
    return made if made is NotImplemented or like.is_contiguous() else aten.copy(like, made)


SEEDED: dict[Any, Any] = {aten.rand.default: _rand, aten.rand_like.default: _rand_like}
