"""Where the contiguous axis is open, kernels keep their wide accesses and their fusion."""

import re

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from devtools.emulator import EmulationError
from tests.cuda.devices import emulated, needs_emulator, on_each_device, sources_and_plan
from tests.helpers import assert_close, codes, normal, relax_module

ROWS, LENGTH = tirx.Var("rows", "int64"), tirx.Var("length", "int64")
SHAPES = [(5, 8), (37, 136), (3, 1), (9, 131), (4, 6), (2, 1040), (0, 8)]


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def centred(_, x):
    return x - R.mean(x, 1, keepdims=True)


def norm(_, x):
    deviation = centred(_, x)
    return deviation / R.sqrt(R.mean(deviation * deviation, 1, keepdims=True) + relax.const(1.0))


def with_its_weights(_, x):
    weights = R.exp(x)
    return weights, weights / R.sum(weights, 1, keepdims=True)


GRAPHS = {
    "square": (lambda _, x: x * x, lambda x: x * x),
    "transpose": (lambda _, x: R.negative(R.permute_dims(x)), lambda x: -x.T),
    "row sums": (lambda _, x: R.sum(x, 1), lambda x: x.sum(1)),
    "column sums": (lambda _, x: R.sum(x, 0), lambda x: x.sum(0)),
    "gram": (lambda _, x: R.matmul(x, R.permute_dims(x)), lambda x: x @ x.T),
    "softmax": (lambda _, x: R.nn.softmax(x + x), lambda x: softmax(2 * x)),
    "norm": (norm, lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1)),
    "kept weights": (with_its_weights, lambda x: (np.exp(x), softmax(x))),
}


@on_each_device
@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float32") for name in GRAPHS), ("softmax", "float16"), ("gram", "float16")],
)
def test_one_kernel_serves_whole_and_ragged_lengths(name, dtype, device):
    graph, reference = GRAPHS[name]
    model = device(relax_module(lambda b, x: graph(b, R.astype(x, dtype)), (ROWS, LENGTH)))
    for shape in SHAPES:
        x = normal(*shape).astype(dtype)
        assert_close(model(x.astype(np.float32)), reference(x.astype(float)), max(2e-5, np.finfo(dtype).eps))
    assert len(model.plan.kernels) == 1


@needs_emulator
@pytest.mark.parametrize("name", ["square", "row sums", "column sums", "gram", "softmax"])
def test_only_whole_lengths_run_the_wide_reads(name):
    """Each wide read of the input is made misaligned, so the emulator stops at the first that runs."""
    module = relax_module(GRAPHS[name][0], (ROWS, LENGTH))
    model = emulated(module, edit=lambda text: re.sub(r"(copy<16>\(.*, )(\(&\(b0_ptr)", r"\g<1>1 + \2", text))
    assert_close(model(x := normal(5, 7)), GRAPHS[name][1](x.astype(float)))
    with pytest.raises(EmulationError, match="misaligned"):
        model(normal(12, 8))


@on_each_device
def test_one_version_may_share_what_the_other_keeps_in_registers(device):
    model = device(relax_module(lambda _, x: R.permute_dims(R.nn.softmax(x), [1, 2, 0]), (20, ROWS, LENGTH)))
    for x in (normal(20, 4, 8), normal(20, 3, 7)):
        assert_close(model(x), softmax(x.astype(float)).transpose(1, 2, 0))
    assert len(model.plan.kernels) == 1


@on_each_device
def test_rows_may_be_empty(device):
    model = device(relax_module(with_its_weights, (ROWS, LENGTH)))
    assert [each.shape for each in model(normal(3, 0))] == [(3, 0)] * 2


def test_an_open_row_of_products_is_not_kept_in_a_block():
    module = relax_module(lambda _, q, k: R.nn.softmax(R.matmul(q, k)), (64, 32), (32, LENGTH))
    assert "footprint" in codes(sources_and_plan(module)[1])
