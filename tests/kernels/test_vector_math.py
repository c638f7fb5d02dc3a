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
}
EVERY_EXPONENT = np.arange(0, 2**32, 4099, dtype=np.uint32).view(np.float32)
EDGES = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.72283, 88.72284, -87.4, -103.9, -104.1, 1e-45, 3.4e38]
POINTS = np.concatenate(
    [EVERY_EXPONENT, np.linspace(-6, 6, 500_001), np.linspace(-110, 90, 100_001), EDGES], dtype=np.float32
)


@pytest.mark.parametrize("cpu", ["host", "haswell", "x86-64-v2"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulp_and_right_at_the_edges(name, cpu):
    got, _ = run_relax(lambda _, x: getattr(R, name)(x), POINTS, target=older_cpu(cpu))
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](POINTS.astype(float))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4
    assert np.array_equal(np.signbit(got[rounded == 0]), np.signbit(rounded[rounded == 0]))


def test_vectors_of_every_width_give_the_same_bits():
    x = np.linspace(-4, 4, 96, dtype=np.float32)

    def functions(_, rows):
        short = R.strided_slice(rows, [1], [0], [3])
        return relax.Tuple([f(each) for f in (R.erf, R.exp, R.tanh) for each in (rows, short)])

    results, _ = run_relax(functions, x.reshape(6, 16))
    for whole, short in zip(results[::2], results[1::2], strict=True):
        np.testing.assert_array_equal(whole[:, :3], short)
