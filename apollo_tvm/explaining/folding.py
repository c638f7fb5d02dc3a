"""Find the repeated layers in a sequence of launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

LONGEST_PERIOD = 64


@dataclass(frozen=True)
class Run:
    """`length` launches from `start` on, which then repeat until there are `count` such runs."""

    start: int
    length: int
    count: int


def fold_repeats(names: Sequence[str]) -> list[Run]:
    def repeats(start: int, length: int) -> int:
        count = 1
        while names[start + count * length : start + (count + 1) * length] == names[start : start + length]:
            count += 1
        return count

    runs: list[Run] = []
    start = 0
    while start < len(names):
        lengths = range(1, min(LONGEST_PERIOD, len(names) - start) + 1)
        run = max((Run(start, n, repeats(start, n)) for n in lengths), key=lambda r: r.length * (r.count - 1))
        runs.append(run)
        start += run.length * run.count
    return runs
