"""Scalar operations mean the same on every back end."""

import numpy as np
import pytest
from tvm.relax import op as R

from tests.cuda.devices import on_each_back_end
from tests.helpers import normal, relax_module, run_relax


@on_each_back_end
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap(dtype, build):
    limits = np.iinfo(dtype)
    x = np.resize(np.array([limits.max, limits.min, 1, limits.max - 1, 0], dtype), 37)
    y = np.resize(np.array([1, limits.max, 3], dtype), 37)
    model = build(
        relax_module(lambda _, x, y: (R.less(x + y, x), R.less(x, x - y), x * y, R.sum(x * x)), x, y)
    )
    for got, want in zip(model(x, y), (x + y < x, x < x - y, x * y, (x * x).sum(dtype=dtype)), strict=True):
        np.testing.assert_array_equal(got, want)


@on_each_back_end
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rounding_functions(dtype, build):
    x = normal(50, dtype=dtype) * 3
    model = build(relax_module(lambda _, x: (R.ceil(x), R.floor(x), R.trunc(x), R.round(x), R.abs(x)), x))
    for got, function in zip(model(x), (np.ceil, np.floor, np.trunc, np.rint, np.abs), strict=True):
        np.testing.assert_array_equal(got, function(x))


def test_a_product_is_rounded_before_it_is_added():
    a, b = normal(37), normal(37, seed=1)
    got, _ = run_relax(lambda _, a, b, c: a * b - c, a, b, a * b)
    assert not got.any()
