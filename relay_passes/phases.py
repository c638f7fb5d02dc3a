"""A transposed convolution's phases: the results with one remainder by the stride have taps of their own."""

from __future__ import annotations


def taps_of(remainder: int, taps: int, stride: int, dilation: int = 1) -> list[int]:
    """The taps that reach those results, counted before any are cropped, in the order of their samples."""
    return [tap for tap in reversed(range(taps)) if (remainder - tap * dilation) % stride == 0]
