"""Faults of TVM that we work around. When one of these fails, its workaround can go."""

import numpy as np
from tvm import relax, tirx
from tvm.relax import op as R

from tests.helpers import relax_module, run_stock


def stock(graph, x):
    x = np.array(x, np.float32)
    return run_stock(relax_module(lambda _, x: graph(x), x), x)


def test_it_folds_a_product_with_zero():
    """See `relay_passes.legalize._hide_scalars`."""
    assert stock(lambda x: x * relax.const(0.0), [np.nan]) == 0


def test_its_maximum_starts_from_a_finite_number():
    """See `relay_passes.primitive.is_extreme`."""
    assert np.isfinite(stock(R.max, [-np.inf, -np.inf]))


def test_it_accepts_a_symbolic_reshape_of_another_size():
    """See `apollo_tvm.frontend.sizes.conditions`."""
    module = relax_module(lambda _, x: R.reshape(x, (2, 2)), (tirx.Var("n", "int64"),))
    assert run_stock(module, np.zeros(5, np.float32)).shape == (2, 2)
