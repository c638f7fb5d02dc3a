"""What a model needs of its inputs' sizes, as formulas. `description.py` generates the checks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Shapes = Sequence[Sequence[int]]
Formula = list[list[Any]]
"""Terms `[coefficient, *atoms]`. An atom is `["size", number]`, `["//", a, b]` or `["min", a, b]`."""


@dataclass(frozen=True)
class Condition:
    """`low <= high`, or `low == high` if `exact`."""

    low: Formula
    high: Formula
    exact: bool
    why: str
    words: str = ""
    """Stand in for the inequality in messages."""


@dataclass(frozen=True)
class Requirements:
    input_shapes: Sequence[Sequence[Formula]]
    conditions: Sequence[Condition]
    indices: Sequence[tuple[int, Formula, Formula, Formula]]
    """An input's number, the range of its elements, and how many elements are gathered by them."""
    sizes: Sequence[str]
    """Their names, which may repeat."""

    def in_words(self, condition: Condition) -> str:
        sign = " == " if condition.exact else " <= "
        inequality = sign.join(map(self.spelled, (condition.low, condition.high)))
        return f"{condition.why} {condition.words or inequality}"

    @staticmethod
    def is_known(formula: Formula, sizes: Iterable[int]) -> bool:
        return value_of(formula, dict.fromkeys(sizes, 1)) is not None

    def index_bounds(self, shapes: Shapes) -> list[tuple[int, int, int]]:
        """An input's number, and the least and the greatest value that it may hold."""
        sizes, bounds = self.sizes_in(shapes), []
        for number, *formulas in self.indices:
            low, high, gathered = (value_of(formula, sizes) for formula in formulas)
            if low is not None and high is not None and gathered:
                bounds.append((number, low, high - 1))
        return bounds

    def sizes_in(self, shapes: Sequence[Sequence[Any]]) -> dict[int, Any]:
        """Each open size by its number, taken from the first input that has it as a length."""
        sizes: dict[int, Any] = {}
        for wanted, shape in zip(self.input_shapes, shapes, strict=False):
            for extent, length in zip(wanted, shape, strict=True):
                match extent:
                    case [[1, ["size", number]]]:
                        sizes.setdefault(number, length)
        return sizes

    def spelled(self, formula: Formula) -> str:
        def atom(kind: str, *operands: Any) -> str:
            if kind == "size":
                return self.sizes[operands[0]]
            texts = list(map(self.spelled, operands))
            grouped = (f"({text})" if " " in text or "*" in text else text for text in texts)
            return f"min({', '.join(texts)})" if kind == "min" else f"({'//'.join(grouped)})"

        text = ""
        for coefficient, *atoms in sorted(formula, key=lambda term: (len(term) == 1, -abs(term[0]))):
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not atoms)
            sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
            text += sign + "*".join(factors + sorted(atom(*each) for each in atoms))
        return text or "0"


def value_of(formula: Formula, sizes: Mapping[int, int]) -> int | None:
    """None if it holds a size that is no input's length."""

    def total(terms: Formula) -> int:
        return sum(math.prod((atom(*each) for each in atoms), start=factor) for factor, *atoms in terms)

    def atom(kind: str, *operands: Any) -> int:
        if kind == "size":
            return sizes[operands[0]]
        first, second = map(total, operands)
        return min(first, second) if kind == "min" else first // second if second else 0

    try:
        return total(formula)
    except KeyError:
        return None
