"""Seeded random ONNX graphs, each with its inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from devtools.fuzz import steps as s
from devtools.fuzz.bounded import magnitude
from devtools.fuzz.draft import Draft, Unfit, Value, elements, require
from devtools.fuzz.graphs import Dim, assemble

ATTEMPTS_PER_STEP = 40


@dataclass(frozen=True)
class Theme:
    """Where a graph starts, and what it is mostly made of."""

    shape: Callable[[Draft], list[int]]
    steps: tuple[s.Step, ...]
    largest: int


def _small(g: Draft) -> list[int]:
    shape = [g.pick(s.SIZES) for _ in range(g.pick([1, 2, 3, 4]))]
    while elements(shape) > 20_000:
        shape.pop()
    return shape


def _empty(g: Draft) -> list[int]:
    return g.random.permutation([0, *_small(g)[:3]]).tolist()


def _image(g: Draft) -> list[int]:
    sides = [g.pick([5, 7, 8, 12, 13, 14, 16, 19, 24]) for _ in range(2)]
    return [
        g.pick([1, 1, 2]),
        g.pick(s.CHANNELS),
        *g.pick([sides] * 6 + [[g.pick(s.SIZES)], [3, 4, sides[0]]]),
    ]


def _long(g: Draft) -> list[int]:
    short = [g.pick(s.SIZES[:13]) for _ in range(g.pick([0, 1, 1, 2, 2, 3]))]
    length = g.pick([g.pick(range(30_000, 500_000)), 2 ** g.pick([16, 17, 18]) + g.pick([0, 0, 1])])
    return g.random.permutation([*short, length // elements(short)]).tolist()


def _matrices(g: Draft) -> list[int]:
    batch = g.pick([[], [], [1], [2], [3], [2, 3]])
    return [
        *batch,
        g.pick(s.SIZES + s.LONG_SIZES[:4]),
        g.pick(s.LONG_SIZES + (16, 33) + (1100,) * (not batch)),
    ]


BASIC = Theme(_small, s.BASIC, 60_000)
THEMES = (
    *[Theme(_small, s.WIDE, 60_000)] * 4,
    Theme(_empty, s.WIDE, 60_000),
    *[Theme(_image, s.WIDE + (s.convolution,) * 18 + (s.batch_norm, s.pool, s.binary) * 3, 150_000)] * 3,
    *[Theme(_long, s.WIDE + (s.reduce, s.reduce, s.sibling_reductions, s.softmax) * 4, 600_000)] * 2,
    *[Theme(_matrices, s.WIDE + (s.matmul,) * 12 + (s.gemm, s.softmax, s.binary) * 3, 400_000)] * 3,
)


class RandomGraph:
    """A `model`, and the inputs of each of its `runs`. `inputs` and `expected` are those of the first.

    By default it is small, float32 and well conditioned. A `wide` one draws on every operator, type and
    theme, and may have NaN, infinities, empty axes and open dimensions.
    """

    def __init__(self, seed: int, steps: int = 10, wide: bool = False) -> None:
        random = np.random.default_rng(seed)
        theme = THEMES[random.integers(len(THEMES))] if wide else BASIC
        g = Draft(random, wide, theme.largest, runs=3 if wide and random.random() < 0.25 else 1)
        g.non_finite = wide and g.chance(0.2)
        dtype = g.pick(s.FLOATS + s.TYPES) if wide and g.chance(0.35) else np.float32
        g.values.append(g.fresh(_opened(g, theme.shape(g)), dtype, constant=False))
        for _ in range(steps * ATTEMPTS_PER_STEP):
            if len(g.values) > steps:
                break
            try:
                made = g.pick(theme.steps)(g, g.values[-1] if g.chance(0.7) else g.pick(g.values))
                require(_is_telling(made) if wide else _is_tame(made))
            except Unfit:
                continue
            g.values.append(made)
        read = {name for node in g.nodes for name in node.input}
        results = [x for x in g.values[1:-1] if g.chance(0.8 if wide and x.name not in read else 0.2)]
        results += g.values[-1:]
        self.model, self.runs = assemble(g.nodes, g.weights, g.feeds, [x.name for x in results])
        self.inputs, self.expected = self.runs[0], [x.runs[0].value for x in results]


def _opened(g: Draft, shape: list[int]) -> list[Dim]:
    """With several runs, an axis or two have another length in each."""
    dims: list[Dim] = list(shape)
    for axis in {g.pick(range(len(shape))) for _ in range(len(g.feeds) - 1)}:
        length = max(shape[axis], 6 if elements(dims) * 6 < g.largest else 0)
        if length > 3 and elements([*dims[:axis], length, *dims[axis + 1 :]]) <= g.largest:
            dims[axis] = (length, g.pick(range(3, length)), g.pick([1, 2]))
            g.open_dims.append(dims[axis])
    return dims


def _is_tame(x: Value) -> bool:
    """Whether one tolerance suits all of its elements."""
    return bool(x.runs[0].value.size and np.abs(x.runs[0].value).max() < 50)


def _is_telling(x: Value) -> bool:
    """Whether a wrong result would show in most elements."""
    first = x.runs[0]
    size = magnitude(first.value).max(initial=0)
    sharp = np.isfinite(first.value) & (first.error <= size / 20)
    return bool(
        size < 1e7 and (2 * sharp.sum() >= sharp.size or (sharp.size < 9 and not first.unknown.any()))
    )
