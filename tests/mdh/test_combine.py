"""Combine operators over tuples, against NumPy in float64."""

import numpy as np
import pytest
from tvm import tirx

import apollo_tvm
from apollo_tvm import Combine, md_hom
from tests.helpers import assert_close, normal, relax_module, run_relax


def along_rows(f, operator, results, keeps=False):
    views = [(lambda i, j: (i, j)) if keeps else (lambda i, j: i)] * results
    definition = md_hom(f, ("++", operator), [lambda i, j: (i, j)], views, indices=True)
    return lambda builder, x: builder.emit_te(definition, x)


def awkward_rows():
    x = normal(4, 77)
    x[1, [9, 70]], x[2, :20], x[3] = 5, -np.inf, -np.inf
    return x


def test_argmax_takes_the_first_of_equals_and_nan():
    x = awkward_rows()
    x[0, [30, 50]] = np.nan
    (values, places), plan = run_relax(along_rows(lambda at, v: (v, at[1]), Combine.ARGMAX, 2), x)
    assert_close(values, x.max(1))
    assert list(places) == list(x.argmax(1)) and not plan.fallbacks


def test_welford_keeps_its_digits_under_a_large_mean():
    x = normal(3, 600) + 1000
    got, _ = run_relax(along_rows(lambda _, v: (1.0, v, 0.0), Combine.WELFORD, 2), x)
    assert_close(got, (x.mean(1, float), x.var(1, float)))


def test_online_softmax_passes_masked_beginnings():
    x = awkward_rows()
    got, _ = run_relax(along_rows(lambda _, v: (v, 1.0), Combine.ONLINE_SOFTMAX, 2), x)
    assert_close(got, (x.max(1), np.exp(x - np.nan_to_num(x.max(1, keepdims=True))).sum(1)))


# y[n] = a[n] * y[n - 1] + b[n], as a composition of affine maps, which does not commute.
RECURRENCE = Combine(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (1, 0), lambda _, y: y)


def test_a_prefix_of_an_open_length_keeps_its_order():
    module = relax_module(
        along_rows(lambda _, v: (tirx.tanh(v), v), RECURRENCE.prefix, 1, keeps=True),
        (2, tirx.Var("n", "int64")),
    )
    model = apollo_tvm.compile(module)
    for length in (0, 1, 8, 9, 700):
        x, want = normal(2, length), np.zeros((2, length))
        for n in range(length):
            want[:, n] = np.tanh(x[:, n]) * want[:, n - 1] + x[:, n]
        assert_close(model(x), want)
    assert not model.plan.fallbacks


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (Combine.ARGMAX, "an identity of 2, but is given 1"),
        (Combine(lambda a, b: (a[0], b[0]), [0]), "as many"),
    ],
)
def test_a_combine_that_does_not_fit_is_told(operator, message):
    with pytest.raises(ValueError, match=message):
        relax_module(along_rows(lambda _, v: v, operator, 1), (2, 9))
