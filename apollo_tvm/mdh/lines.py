"""Work that walks each line of a tensor in order. It carries state along the line, so it is no MDH."""

from __future__ import annotations

from dataclasses import dataclass

from relay_passes.expr.index import Index
from relay_passes.expr.scalar import Buffer


@dataclass(frozen=True)
class Lines:
    """`source` is `[outer, length, inner]`, and each result is `[outer, count, inner]`.

    `largest` and `smallest` give `count` values in order, and their positions. Of equal values the
    earlier comes first, and NaN is the largest. `sum` and `product` give the running total.
    """

    op: str
    source: Buffer
    results: tuple[Buffer, ...]
    outer: Index
    length: Index
    inner: Index
    count: Index
