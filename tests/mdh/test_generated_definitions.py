"""Random valid definitions of `md_hom`, against the notation's meaning written as plain loops."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import tirx

import apollo_tvm
from apollo_tvm import md_hom
from tests.helpers import as_tuple, assert_close, normal, relax_module

REDUCE = {"+": np.sum, "*": np.prod, "max": np.max, "min": np.min}


def affine(start, strides):
    return lambda point: start + sum(stride * i for stride, i in zip(strides, point, strict=True) if stride)


def input_coordinate(draw, extents):
    strides = [draw.choice([0, 0, 0, 1, 1, 2, -1]) for _ in extents]
    start = draw.choice([0, 0, 2]) - sum(min(s, 0) * (n - 1) for s, n in zip(strides, extents, strict=True))
    plain, k = affine(start, strides), draw.choice([2, 3])
    return draw.choice([plain, plain, plain, lambda p: plain(p) // k, lambda p: plain(p) % k])


def output_coordinates(draw, extents, kept):
    """No two points meet: each kept dimension is a digit of some coordinate."""
    groups = [[] for _ in range(draw.randint(bool(kept), len(kept) + 1))]
    for d in draw.sample(kept, len(kept)):
        draw.choice(groups).append(d)
    coordinates = []
    for group in groups:
        strides, start, reach = [0] * len(extents), draw.choice([0, 0, 1]), 1
        for d in group:
            step, backwards = reach * draw.choice([1, 1, 2]) + draw.choice([0, 0, 1]), draw.random() < 0.25
            strides[d], start = -step if backwards else step, start + backwards * step * (extents[d] - 1)
            reach += step * (extents[d] - 1)
        coordinates.append(affine(start, strides))
    return coordinates + coordinates[:1] * (draw.random() < 0.15)  # a diagonal


def as_view(coordinates):
    return lambda *point: [each(point) for each in coordinates]


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_valid_definition_is_accepted_and_right(seed):
    draw = random.Random(seed)
    extents = [draw.choice([1, 2, 3, 4, 9]) for _ in range(draw.randint(0, 3))]
    kept = [d for d in range(len(extents)) if draw.random() < 0.6]
    count, points = draw.randint(1, 2), list(itertools.product(*map(range, extents)))
    combine = ["++" if d in kept else tuple(draw.choices(list(REDUCE), k=count)) for d in range(len(extents))]
    reads, arrays = [], []
    for n, rank in enumerate(draw.choices(range(3), k=draw.randint(1, 2))):
        reads.append(
            [
                as_view([input_coordinate(draw, extents) for _ in range(rank)])
                for _ in range(draw.randint(1, 2))
            ]
        )
        shape = np.max([view(*point) for view in reads[-1] for point in points], 0).astype(int) + 1
        arrays.append(np.asarray(normal(*shape, seed=n) / 4))
    writes = [as_view(output_coordinates(draw, extents, kept)) for _ in range(count)]

    def f(point, *values):
        place = sum((d + 1) * i for d, i in enumerate(point))
        place = place.astype("float32") if hasattr(place, "astype") else float(place)
        return (sum(values) + place / 64, values[0] * values[-1] - place / 32)[:count]

    expected = []
    values = [
        f(p, *(float(x[tuple(v(*p))]) for x, views in zip(arrays, reads, strict=True) for v in views))
        for p in points
    ]
    for n, view in enumerate(writes):
        result = np.reshape([each[n] for each in values], extents)
        for d in (d for d in reversed(range(len(extents))) if d not in kept):
            result = REDUCE[combine[d][n]](result, d, keepdims=True)
        places = {tuple(view(*point)): result[point] for point in np.ndindex(result.shape)}
        expected.append(np.zeros(np.max(list(places), 0).astype(int) + 1))
        for place, value in places.items():
            expected[-1][place] = value

    definition = md_hom(f, combine, reads, writes, extents, indices=True)
    model = apollo_tvm.compile(relax_module(lambda builder, *x: builder.emit_te(definition, *x), *arrays))
    assert_close(as_tuple(model(*arrays)), expected)
    assert not model.plan.fallbacks


N = tirx.Var("n", "int64")
OPEN = {
    "stencil": (lambda a, b: b - a, [lambda i: i, lambda i: i + 2], lambda i: i, lambda x: x[2:] - x[:-2]),
    "strided read": (lambda a: a, [lambda i: 2 * i + 1], lambda i: i, lambda x: x[1::2]),
    "reversed": (lambda a: a, [lambda i: i], lambda i: N - 1 - i, lambda x: x[::-1]),
    "diagonal": (lambda a: a, [lambda i: i], lambda i: (i, i), np.diag),
    "clamped": (
        lambda a, b: a * b,
        [lambda i: i, lambda i: tirx.min(i + 1, N - 1)],
        lambda i: i,
        lambda x: x * np.append(x[1:], x[-1]),
    ),
    "wrapped": (
        lambda a, b: a * b,
        [lambda i: i, lambda i: (i + 1) % N],
        lambda i: i,
        lambda x: x * np.roll(x, -1),
    ),
    "spread": (lambda a: a, [lambda i: i], lambda i: 2 * i, lambda x: np.kron(x, [1, 0])[:-1]),
}


@pytest.mark.parametrize("name", OPEN)
def test_extents_follow_an_open_length(name):
    f, reads, write, reference = OPEN[name]

    def graph(builder, x):
        return builder.emit_te(md_hom(f, ["++"], [reads], write), x)

    model = apollo_tvm.compile(relax_module(graph, [N]))
    for x in map(normal, (2, 3, 37)):
        assert_close(model(x), reference(x))


def test_an_input_shorter_than_a_stencil_is_refused():
    stencil = md_hom(lambda a, b: b - a, ["++"], [[lambda i: i, lambda i: i + 4]], lambda i: i)
    model = apollo_tvm.compile(relax_module(lambda builder, x: builder.emit_te(stencil, x), [N]))
    with pytest.raises(apollo_tvm.InputError):
        model(normal(2))
