"""A random program as lines of Python. It grows by the lines that run, and shrinks by those not needed."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Shape = Sequence[int | str]
_FIELD = re.compile(r"<([^<> ]+)>")
_VALUE = re.compile(r"\b[xv]\d+\b")


@dataclass(frozen=True)
class Program:
    shapes: Sequence[Shape]
    """Of the inputs `x0`, `x1`, …. A letter is an open dimension."""
    sizes: Sequence[Mapping[str, int]]
    """One for each call."""
    lines: Sequence[str] = ()
    results: Sequence[str] = ()

    @property
    def source(self) -> str:
        inputs = ", ".join(f"x{n}" for n in range(len(self.shapes)))
        return "\n    ".join([f"def program({inputs}):", *self.lines, f"return [{', '.join(self.results)}]"])

    def function(self, names: Mapping[str, Any]) -> Callable[..., list[Any]]:
        scope = dict(names)
        exec(self.source, scope)
        return scope["program"]  # type: ignore[no-any-return]

    def calls(self) -> list[list[list[int]]]:
        """The inputs' shapes in each."""
        return [
            [[n if isinstance(n, int) else at[n] for n in shape] for shape in self.shapes]
            for at in self.sizes
        ]

    def smaller(self) -> Iterator[Program]:
        for count in range(1, len(self.lines)):
            yield replace(self, lines=self.lines[:count], results=_values(self.lines[:count])[-1:] or ["x0"])
        for at, line in enumerate(self.lines):
            rest = [*self.lines[:at], *self.lines[at + 1 :]]
            made, *used = _VALUE.findall(line)
            if not line.startswith(made):
                continue
            for stand_in in used if line.startswith(f"{made} = ") else [made]:
                lines, results = (
                    [re.sub(rf"\b{made}\b", stand_in, each) for each in texts]
                    for texts in (rest, self.results)
                )
                yield replace(self, lines=lines, results=results)
        if len(self.results) > 1:
            yield from (replace(self, results=[name]) for name in self.results)

    def __str__(self) -> str:
        return f"# shapes {self.shapes}, at {self.sizes}\n{self.source}"


def grown(
    draw: random.Random, start: Program, templates: Sequence[str], runs: Callable[[Program], bool]
) -> Program:
    """A template's fields are `<x>` for a recent value, `<y>` for any, `<d>` for an axis, or `<one|other>`.

    `<x>` and `<d>` are the same throughout a line. A line that starts with `=` makes a new value.
    """
    program, wanted = start, draw.choice([2, 4, 6, 9])
    for _ in range(20 * wanted):
        names = [f"x{n}" for n in range(len(start.shapes))] + _values(program.lines)
        fixed = {
            "x": draw.choice([names[-1], names[-1], draw.choice(names)]),
            "d": str(draw.choice([-1, -1, 0, 1])),
        }

        def filled(field: re.Match[str], fixed: dict[str, str] = fixed, names: list[str] = names) -> str:
            return fixed.get(field[1]) or draw.choice(names if field[1] == "y" else field[1].split("|"))

        line = _FIELD.sub(filled, draw.choice(templates))
        lines = [*program.lines, f"v{len(names)} {line}" if line.startswith("=") else line]
        longer = replace(program, lines=lines, results=_values(lines) or ["x0"])
        program = longer if runs(longer) else program
        if len(program.lines) - len(start.lines) == wanted:
            break
    made = _values(program.lines) or ["x0"]
    return replace(program, results=[*(name for name in made[:-1] if draw.random() < 0.25), made[-1]])


def _values(lines: Sequence[str]) -> list[str]:
    return [line.split()[0] for line in lines if re.match(r"v\d+ = ", line)]
