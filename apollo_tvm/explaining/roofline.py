"""Kernels on a machine's roofline, as SVG: operations a second against operations a byte."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape

from apollo_tvm.cost.limits import Limits
from apollo_tvm.explaining.text import about_bound
from apollo_tvm.explaining.timings import Timing

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 1050, 380, 90, 1030, 10, 335
LARGEST_RADIUS = 13


@dataclass(frozen=True)
class Point:
    timing: Timing
    link: str
    style: str
    label: str


def plot_roofline(points: Sequence[Point], limits: Limits) -> str:
    """A kernel that only copies has no place on it."""
    places = [
        (point, demand.operations / demand.byte_count, demand.operations / point.timing.seconds)
        for point in points
        if point.timing.bound and (demand := point.timing.bound.demand).operations and demand.byte_count
    ]
    peak = limits.operations_per_second
    ridges = [peak / level.bytes_per_second for level in limits.levels]
    across = _decades([min(ridges) / 4, max(ridges) * 2, *(x for _, x, _ in places)])
    slowest_roof = 10 ** across[0] * limits.levels[-1].bytes_per_second
    up = _decades([peak * 1.3, slowest_roof, *(y for *_, y in places)])
    x, y = _scale(across, LEFT, RIGHT), _scale(up, BOTTOM, TOP)
    shapes = list(_grid(across, up, x, y))
    for level, ridge in zip(limits.levels, ridges, strict=True):
        start = y(10 ** across[0] * level.bytes_per_second)
        angle = math.degrees(math.atan2(y(peak) - start, x(ridge) - LEFT))
        shapes.append(
            f'<path class="roof" d="M{LEFT} {start:.0f}L{x(ridge):.0f} {y(peak):.0f}H{RIGHT}"/>'
            f'<text class="tick" x="12" y="-4" transform="translate({LEFT} {start:.0f}) rotate({angle:.1f})">'
            f"{level.name}: {level.bytes_per_second / 1e9:,.0f} GB/s</text>"
        )
    shapes.append(_label(RIGHT - 6, y(peak) - 6, f"{peak / 1e9:,.0f} GFLOP/s", "end"))
    longest = max((point.timing.seconds for point, *_ in places), default=1)
    for point, intensity, rate in sorted(places, key=lambda place: -place[0].timing.seconds):
        radius = max(LARGEST_RADIUS * math.sqrt(point.timing.seconds / longest), 3)
        shapes.append(
            f'<a class="kernel" style="{point.style}" href="{point.link}">'
            f'<circle cx="{x(intensity):.0f}" cy="{y(rate):.0f}" r="{radius:.1f}">'
            f"<title>{escape(f'{point.label}: bound by {about_bound(point.timing)}')}</title></circle></a>"
        )
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" aria-label="roofline">{"".join(shapes)}</svg>'


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)


def _scale(decades: range, start: int, end: int) -> Callable[[float], float]:
    return lambda value: start + (end - start) * (math.log10(value) - decades[0]) / (len(decades) - 1)


def _grid(
    across: range, up: range, x: Callable[[float], float], y: Callable[[float], float]
) -> Iterator[str]:
    for value in (10.0**n for n in across):
        yield f'<path class="grid" d="M{x(value):.0f} {TOP}V{BOTTOM}"/>'
        yield _label(x(value), BOTTOM + 16, f"{value:g}", "middle")
    for value in (10.0**n for n in up):
        yield f'<path class="grid" d="M{LEFT} {y(value):.0f}H{RIGHT}"/>'
        yield _label(LEFT - 6, y(value) + 4, f"{value / 1e9:g}", "end")
    yield _label(
        (LEFT + RIGHT) / 2, HEIGHT - 8, "operations for each byte moved; a dot's area is its time", "middle"
    )
    yield f'<g transform="rotate(-90)">{_label(-(TOP + BOTTOM) / 2, 36, "GFLOP/s", "middle")}</g>'


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text class="tick" x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{text}</text>'
