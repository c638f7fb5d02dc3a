"""The order in memory of a dense tensor's axes."""

from __future__ import annotations

from collections.abc import Sequence

Order = tuple[int, ...]
"""Axes, outermost first."""


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
