"""Simplified index expressions against brute force."""

import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import tirx

from relay_passes.expr.axes import inverse, split_axes
from relay_passes.expr.evaluate import evaluate
from relay_passes.expr.index import Axis, Size, as_index, flatten, least, product, unflatten
from relay_passes.expr.scalar import index_value

AXES = [Axis(name, as_index(extent)) for name, extent in zip("ijk", (6, 4, 9), strict=True)]
NUMBERS = st.sampled_from([1, 2, 3, 4, 6, 8, 9, 12, 24, 36, 35, 73])
TREES = st.recursive(
    st.sampled_from(AXES),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.sub, min]), tree, tree | NUMBERS)
        | st.tuples(st.sampled_from([operator.mul, operator.floordiv, operator.mod]), tree, NUMBERS)
    ),
    max_leaves=8,
)


def interpret(tree, leaf, minimum):
    if not isinstance(tree, tuple):
        return tree if isinstance(tree, int) else leaf(tree)
    return (minimum if tree[0] is min else tree[0])(*(interpret(part, leaf, minimum) for part in tree[1:]))


def values(index, axes):
    return evaluate(index_value(index), axes, (), {})


@settings(max_examples=1500)
@given(TREES)
def test_simplification_keeps_values_and_bounds_hold(tree):
    grid = dict(zip(AXES, np.indices((6, 4, 9)), strict=True))
    want = interpret(tree, grid.get, np.minimum)
    index = interpret(tree, as_index, least)
    np.testing.assert_array_equal(values(index, AXES), want)
    assert index.interval[0] <= want.min() <= want.max() <= index.interval[1]
    parts, (split,) = split_axes(AXES, [index])
    np.testing.assert_array_equal(values(split, list(itertools.chain(*parts.values()))).ravel(), want.ravel())


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms())
def test_a_transpose_is_inverted(extents, random):
    order = random.sample(range(len(extents)), len(extents))
    shape, position = list(map(as_index, extents)), Axis("p", as_index(math.prod(extents)))
    coordinates = unflatten(position.index, shape)
    offset = flatten([coordinates[n] for n in order], [shape[n] for n in order])
    element, back = inverse(offset, (position,), position.extent)
    np.testing.assert_array_equal(
        values(back, [element])[values(offset, [position])], range(math.prod(extents))
    )


def test_a_symbolic_reshape_cancels():
    batch, length = (Size(tirx.Var(name, "int64")).index for name in "bn")
    shape = [batch, length + 2, as_index(12), as_index(64)]
    position = Axis("p", product(shape))
    assert flatten(unflatten(position.index, shape), shape) is position.index
    parts, coordinates = split_axes([position], unflatten(position.index, shape))
    assert coordinates == [axis.index for axis in parts[position]]


@given(st.lists(st.integers(2, 40), min_size=2, max_size=4), st.randoms())
def test_the_coordinates_of_a_transposed_offset_are_plain_axes(extents, random):
    order = random.sample(range(len(extents)), len(extents))
    shape, position = list(map(as_index, extents)), Axis("p", as_index(math.prod(extents)))
    coordinates, stored = unflatten(position.index, shape), [shape[n] for n in order]
    read = unflatten(flatten([coordinates[n] for n in order], stored), stored)
    parts, read = split_axes([position], read)
    assert read == [parts[position][n].index for n in order]


def test_an_offset_below_a_factor_of_an_open_stride_has_no_share_of_it():
    length = Size(tirx.Var("n", "int64")).index // 320 - 1
    assert AXES[2].index // (9 * length) is as_index(0)
    assert AXES[2].index // (8 * length) is not as_index(0)
