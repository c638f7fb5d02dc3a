"""A plan as one HTML page: the graph of operators, coloured by kernel, with repeats folded."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from importlib import resources
from string import Template

from apollo_tvm.explaining.folding import Run, fold_repeats
from apollo_tvm.explaining.roofline import Point, plot_roofline
from apollo_tvm.explaining.text import facts, headline, names_functions, slowest, summary
from apollo_tvm.explaining.timings import Profile
from apollo_tvm.runtime.plan import Kernel, Plan

COLUMNS, CELL_WIDTH, CELL_HEIGHT, NODE_WIDTH, NODE_HEIGHT = 10, 94, 42, 80, 22
LEFT, HEADER, GAP = 90, 40, 16
WIDTH = COLUMNS * CELL_WIDTH + 8
GOLDEN_ANGLE = 137.5


def render_page(title: str, plan: Plan, profile: Profile | None, sources: Mapping[str, str]) -> str:
    drawing, first = _Drawing(plan, profile), 0
    for function, kernels in itertools.groupby(plan.kernels, lambda kernel: kernel.function):
        names = [kernel.name for kernel in kernels]
        if names_functions(plan):
            drawing.add_title(function)
        for run in fold_repeats(names):
            drawing.add_run(replace(run, start=first + run.start))
        first += len(names)
    details = (_details(plan.kernels[n], n, drawing, sources) for n in drawing.shown)
    roofline = ""
    if profile:
        points = [
            Point(timing, f"#kernel{n}", drawing.hue(plan.kernels[n]), f"{n + 1}. {plan.kernels[n].name}")
            for n in drawing.shown
            if (timing := profile.timings[n])
        ]
        lines = escape("\n".join(slowest(plan, profile)))
        plot = plot_roofline(points, profile.limits) if profile.limits else ""
        roofline = f'{plot}<pre class="slowest">{lines}</pre>'
    template = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        title=escape(title),
        summary=escape(summary(plan)),
        roofline=roofline,
        graph=drawing.svg(),
        details="".join(details),
    )


class _Drawing:
    def __init__(self, plan: Plan, profile: Profile | None) -> None:
        self.shown: list[int] = []
        self._plan, self.timings = plan, profile.timings if profile else [None] * len(plan.kernels)
        self._names = {name: n for n, name in enumerate(dict.fromkeys(k.name for k in plan.kernels))}
        self._shapes: list[str] = []
        self._y = 4
        self._producer_y: dict[str, int] = {}

    def svg(self) -> str:
        size = f"{LEFT + WIDTH + 12} {self._y}"
        return f'<svg viewBox="0 0 {size}" aria-label="kernels">{"".join(self._shapes)}</svg>'

    def hue(self, kernel: Kernel) -> str:
        return (
            "--s:0%"
            if kernel.fallback
            else f"--h:{(210 + GOLDEN_ANGLE * self._names[kernel.name]) % 360:.0f}"
        )

    def heading(self, number: int) -> str:
        kernel = self._plan.kernels[number]
        return escape(f"{number + 1}. {headline(kernel, self.timings[number])}")

    def add_title(self, function: str) -> None:
        self._shapes.append(f'<text class="function" x="{LEFT}" y="{self._y + 24}">{escape(function)}</text>')
        self._y += 38

    def add_run(self, run: Run) -> None:
        top, end = self._y, run.start + run.length * run.count
        self._y += 30 * (run.count > 1)
        for number in range(run.start, run.start + run.length):
            self._add_kernel(number)
            for repeat in self._plan.kernels[number : end : run.length]:
                self._producer_y |= dict.fromkeys(repeat.outputs, self._y - GAP - 10)
        if run.count > 1:
            self._shapes.append(
                f'<rect class="repeat" x="{LEFT - 8}" y="{top}" width="{WIDTH + 16}" '
                f'height="{self._y - top - 8}" rx="12"/>'
                f'<text class="heading" x="{LEFT + 6}" y="{top + 20}">'
                f"× {run.count}: launches {run.start + 1} to {end}</text>"
            )
            self._y += 8

    def _add_kernel(self, number: int) -> None:
        kernel, top = self._plan.kernels[number], self._y
        height = HEADER + -(-len(kernel.operators) // COLUMNS) * CELL_HEIGHT - 6
        places = {operator.name: _place(n, top) for n, operator in enumerate(kernel.operators)}
        shapes = [
            f'<rect class="box" x="{LEFT}" y="{top}" width="{WIDTH}" height="{height}" rx="8"/>',
            f'<text class="heading" x="{LEFT + 12}" y="{top + 22}">{self.heading(number)}</text>',
        ]
        sources = [(name, operator) for operator in kernel.operators for name in operator.inputs]
        shapes += [_edge(places[name], places[operator.name]) for name, operator in sources if name in places]
        for operator in kernel.operators:
            x, y = places[operator.name]
            label = operator.op if len(operator.op) <= 11 else operator.op[:10] + "…"
            shapes.append(
                f'<g class="node{" output" * (operator.name in kernel.outputs)}">'
                f"<title>{escape(operator.name)} = {escape(operator.op)}"
                f"({escape(', '.join(operator.inputs))})</title>"
                f'<rect x="{x - NODE_WIDTH // 2}" y="{y - NODE_HEIGHT // 2}" '
                f'width="{NODE_WIDTH}" height="{NODE_HEIGHT}" rx="5"/>'
                f'<text x="{x}" y="{y + 4}">{escape(label)}</text></g>'
            )
        for start in sorted(
            {self._producer_y[name] for name, _ in sources if name in self._producer_y and name not in places}
        ):
            bulge = LEFT - min(24 + (top - start) // 8, LEFT)
            shapes.append(
                f'<path class="flow" d="M{LEFT} {start}'
                f'C{bulge} {start} {bulge} {top + 18} {LEFT} {top + 18}"/>'
            )
        self._shapes.append(
            f'<a class="kernel" style="{self.hue(kernel)}" href="#kernel{number}">{"".join(shapes)}</a>'
        )
        self._y += height + GAP
        self.shown.append(number)


def _place(number: int, top: int) -> tuple[int, int]:
    """Rows snake back and forth, so that the next operator is always a neighbour."""
    row, column = divmod(number, COLUMNS)
    column = COLUMNS - 1 - column if row % 2 else column
    return (
        LEFT + 4 + column * CELL_WIDTH + CELL_WIDTH // 2,
        top + HEADER + row * CELL_HEIGHT + NODE_HEIGHT // 2,
    )


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    (x1, y1), (x2, y2) = start, end
    dip = CELL_HEIGHT * 2 // 3 * (y1 == y2 and abs(x2 - x1) > CELL_WIDTH)
    middle = (y1 + y2) // 2 + dip
    return f'<path class="edge" d="M{x1} {y1}C{x1} {middle} {x2} {middle} {x2} {y2}"/>'


def _details(kernel: Kernel, number: int, drawing: _Drawing, sources: Mapping[str, str]) -> str:
    rows = "".join(
        f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in facts(kernel, drawing.timings[number])
    )
    code = (
        f"<details><summary>code</summary><pre>{escape(sources[kernel.name])}</pre></details>"
        if kernel.name in sources
        else ""
    )
    return (
        f'<section id="kernel{number}" class="kernel" style="{drawing.hue(kernel)}">'
        f"<h2>{drawing.heading(number)} <small>{escape(kernel.name)}</small></h2>"
        f"<dl>{rows}</dl>{code}</section>"
    )
