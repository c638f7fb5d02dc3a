"""Tell when PyTorch's nearest upsampling by a whole factor simply repeats each sample."""

from __future__ import annotations

from typing import Any

import numpy as np

_TRIED = 1 << 12  # samples of an open axis; the rounding errors recur from each power of two to the next


def repeats_each(factor: int, length: int | None, offset: float) -> bool:
    """It multiplies each position by the rounded reciprocal of the factor, which for some falls short."""
    places = np.arange((_TRIED if length is None else length) * factor)
    dtypes: list[Any] = [np.float32, np.float64]
    picked = ((places.astype(dtype) + dtype(offset)) * dtype(1 / factor) for dtype in dtypes)
    return all(np.array_equal(np.floor(each.astype(np.float32)), places // factor) for each in picked)
