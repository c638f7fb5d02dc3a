import math

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op as R

from devtools.fuzz.trial import older_cpu
from tests.helpers import run_relax

FUNCTIONS = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    **{name: getattr(np, name) for name in ("sin", "cos", "tan")},
    **{name: getattr(np, name.replace("a", "arc", 1)) for name in ("asin", "acos", "atan")},
}
EVERY_EXPONENT = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
EDGES = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.72283, 88.72284, -87.4, -103.9, -104.1, 1e-45, 3.4e38]
POINTS = np.concatenate(
    [EVERY_EXPONENT, np.linspace(-6, 6, 500_001), np.linspace(-110, 90, 100_001), EDGES], dtype=np.float32
)


def assert_within_four_ulp(got, exact):
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4
    assert np.array_equal(np.signbit(got[rounded == 0]), np.signbit(rounded[rounded == 0]))


@pytest.mark.parametrize("cpu", ["host", "haswell", "x86-64-v2"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp_and_right_at_the_edges(name, cpu):
    near_zeros = (np.arange(170_000) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([POINTS, near_zeros])
    got, _ = run_relax(lambda _, x: getattr(R, name)(x), x, target=older_cpu(cpu))
    with np.errstate(all="ignore"):
        assert_within_four_ulp(got, FUNCTIONS[name](x.astype(float)))


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="the reference needs a wider type")
@pytest.mark.parametrize("cpu", ["host", "x86-64-v2"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid"])
def test_float64_is_within_four_ulp(name, cpu):
    every_exponent = np.random.default_rng(0).integers(0, 2**64, 50_000, np.uint64).view(float)
    x = np.concatenate(
        [every_exponent, np.linspace(-3, 3, 50_001), np.linspace(-760, 720, 50_001), EDGES, [5e-324]]
    )
    got, _ = run_relax(lambda _, x: getattr(R, name)(x), x, target=older_cpu(cpu))
    with np.errstate(all="ignore"):
        assert_within_four_ulp(got, FUNCTIONS[name](x.astype(np.longdouble)))


@pytest.mark.parametrize("cpu", ["host", "x86-64-v2"])
def test_powers_are_within_four_ulp_and_remainders_are_exact(cpu):
    random = np.random.default_rng(0)
    values = [
        EDGES,
        EVERY_EXPONENT[::9973],
        random.normal(0, 10, 150),
        1 + random.normal(0, 1e-5, 20),
        [2, -3, 1e7],
    ]
    x, y = (each.ravel() for each in np.meshgrid(*[np.concatenate(values, dtype=np.float32)] * 2))
    x, y = (
        np.where(np.isnan(each), np.float32("nan"), each) for each in (x, y)
    )  # C's pow minds a signalling one
    (power, rest), _ = run_relax(
        lambda _, x, y: relax.Tuple([R.power(x, y), R.mod(x, y)]), x, y, target=older_cpu(cpu)
    )
    with np.errstate(all="ignore"):
        assert_within_four_ulp(power, x.astype(float) ** y.astype(float))
        np.testing.assert_array_equal(rest, np.fmod(x, y))


def test_vectors_of_every_width_give_the_same_bits():
    x = np.linspace(-4, 4, 96, dtype=np.float32)

    def functions(_, rows):
        short = R.strided_slice(rows, [1], [0], [3])
        return relax.Tuple([f(each) for f in (R.erf, R.exp, R.tanh, R.sin) for each in (rows, short)])

    results, _ = run_relax(functions, x.reshape(6, 16))
    for whole, short in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(whole[:, :3], short)
