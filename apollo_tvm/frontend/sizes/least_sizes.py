"""How small an open size can be, given that some lengths which depend on it must not be negative."""

from __future__ import annotations

import bisect

from relay_passes.expr.index import Index, Size, as_index
from relay_passes.expr.term import find, substitute

_LARGEST = 1 << 20


class LeastSizes:
    def __init__(self) -> None:
        self.least: dict[Size, int] = {}

    def learn(self, slack: Index) -> None:
        """`slack` is not negative. That bounds its size from below, if it has one and grows with it."""
        if len(sizes := find([slack], Size)) != 1 or self.imply(slack):
            return

        def at(length: Index | int) -> Index:
            return substitute([slack], {sizes[0]: as_index(length)})[0]

        if (at(sizes[0].index + 1) - slack).never_negative:
            least = bisect.bisect_left(range(_LARGEST), True, key=lambda length: at(length).never_negative)
            self.least[sizes[0]] = max(least, self.least.get(sizes[0], 0))

    def imply(self, length: Index) -> bool:
        """Whether `length` is never negative from the least sizes on."""
        return length.never_negative or substitute([length], self._bounded())[0].never_negative

    def simplified(self, length: Index) -> Index:
        """The same from the least sizes on, without the clamps that only smaller ones need."""
        bounded = self._bounded()
        plain = {find([index], Size)[0]: size.index for size, index in bounded.items()}
        return substitute(substitute([length], bounded), plain)[0]

    def _bounded(self) -> dict[Size, Index]:
        return {size: Size(size.variable, size.typical, least).index for size, least in self.least.items()}
