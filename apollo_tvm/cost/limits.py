"""The rates that no kernel can pass on a machine: the roofs of its roofline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    name: str
    capacity: float
    bytes_per_second: float


@dataclass(frozen=True)
class Limits:
    operations_per_second: float
    """In float32, of which an FMA is two."""
    levels: Sequence[Level]
    """Of memory, the nearest first."""
    launch_seconds: float
    gains: Mapping[str, float]
    """How many times as fast it multiplies matrices of other types."""

    def level_for(self, byte_count: float) -> Level:
        return next(level for level in self.levels if byte_count <= level.capacity)
