"""Top-k and scans down columns, against NumPy."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from tests.helpers import assert_close, normal, relax_module, run_relax

SPECIAL = {"float32": [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], "int32": [2**31 - 1, -(2**31), 0]}


def ranked(x, k, axis, largest):
    """Of equal values the earlier comes first, and NaN is the largest."""
    keys = (np.isnan(x) * 1.0, np.nan_to_num(x.astype(float)))[::-1]
    positions = np.take(np.lexsort([-key if largest else key for key in keys], axis), range(k), axis)
    return np.take_along_axis(x, positions, axis), positions


def assert_ranked(got, x, k, axis, largest):
    values, positions = ranked(x, k, axis, largest)
    np.testing.assert_array_equal(got[1], positions)
    np.testing.assert_array_equal(got[0], values)


@settings(max_examples=15)
@given(
    shape=st.tuples(
        st.integers(1, 5), st.sampled_from([1, 2, 15, 16, 17, 100, 1030]), st.sampled_from([1, 1, 3])
    ),
    share=st.floats(0, 1),
    dtype=st.sampled_from(list(SPECIAL)),
    largest=st.booleans(),
)
@example(shape=(3, 100, 1), share=0.37, dtype="float32", largest=False)  # a few of many start from a bar
@example(shape=(3, 1030, 1), share=0.2, dtype="float32", largest=True)
@example(shape=(2, 100, 1), share=0.5, dtype="int32", largest=False)
def test_top_k_is_a_stable_sort(shape, share, dtype, largest):
    k, random = max(round(share**3 * shape[1]), 1), np.random.default_rng(shape)
    x = (normal(*shape) * 20).round().astype(dtype)
    model = apollo_tvm.compile(relax_module(lambda _, x: R.topk(x, k, 1, "both", largest, "int64"), x))
    assert [kernel.stages[0].form for kernel in model.plan.kernels] == ["lines"]
    odd = np.where(random.random(shape) < 0.4, random.choice(SPECIAL[dtype], shape), x).astype(dtype)
    for each in (x, odd, np.sort(x, 1), -np.sort(x, 1), np.full_like(x, SPECIAL[dtype][0])):
        assert_ranked(model(each), each, k, 1, largest)


@pytest.mark.parametrize("k", [0, 3], ids=["all", "three"])
def test_top_k_of_open_lengths(k):
    shape = [tirx.Var(name, "int64") for name in "mn"]
    model = apollo_tvm.compile(relax_module(lambda _, x: R.topk(x, k, dtype="int64"), shape))
    for x in (normal(2, 3), normal(0, 5), normal(5, 3001), *[normal(2, 0)] * (not k)):
        assert_ranked(model(x), x, k or x.shape[1], 1, True)
    if k:
        with pytest.raises(apollo_tvm.InputError):
            model(normal(2, 2))


def test_top_k_gives_only_what_is_asked_for():
    x = normal(4, 40)
    (values, positions), _ = run_relax(
        lambda _, x: relax.Tuple([R.topk(x, 2, ret_type=each) for each in ("values", "indices")]), x
    )
    assert positions.dtype == np.int32
    assert_ranked((values, positions), x, 2, 1, True)


@pytest.mark.parametrize("shape", [(7, 2), (3, 9, 37), (5, 4100), (3, 11, 1)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_scans(shape, dtype):
    x = (normal(*shape) * 3).astype(dtype)
    got, plan = run_relax(lambda _, x: relax.Tuple([R.cumsum(x, -2), R.cumprod(x, -2)]), x)
    assert [kernel.fallback for kernel in plan.kernels] == [None, None]
    assert_close(got, [np.cumsum(x, -2, float), np.cumprod(x, -2, float)])


def test_a_scan_of_open_lengths():
    model = apollo_tvm.compile(
        relax_module(lambda _, x: R.cumsum(x, 0), [tirx.Var(name, "int64") for name in "mn"])
    )
    for x in (normal(1, 1), normal(0, 3), normal(3, 0), normal(40, 301)):
        assert_close(model(x), np.cumsum(x, 0, float))


def test_a_long_running_sum_keeps_its_small_terms():
    x = np.full((1, 1 << 20), 0.1, np.float32)
    assert_close(run_relax(lambda _, x: R.cumsum(x, 1), x)[0], x.cumsum(1, float), 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_relax_sorts_nan_last(dtype):
    x = np.array([3, np.nan, 1, -2, 2, np.nan, 0, -5], dtype)
    (values, order), _ = run_relax(lambda _, x: relax.Tuple([R.sort(x), R.argsort(x)]), x)
    np.testing.assert_array_equal(values, np.sort(x))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))
