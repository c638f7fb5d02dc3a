"""Products and attention of random shapes, layouts, types and tiles, for each kind of multiplier."""

from unittest import mock

import ml_dtypes
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax import op as R

from apollo_tvm.targets.cuda.schedule import parameters
from apollo_tvm.targets.cuda.target import CudaTarget
from tests.cuda.devices import on_each_hopper
from tests.helpers import assert_close, normal, relax_module
from tests.kernels import test_streams as streams

ARCHES = st.sampled_from(["sm_90a", "sm_90a", "sm_80"]).map(CudaTarget.spec_of)
LENGTHS = st.one_of(st.integers(1, 300), st.integers(1, 40).map(lambda n: 8 * n))


@on_each_hopper
@settings(max_examples=10)
@given(
    st.tuples(LENGTHS, LENGTHS, LENGTHS),
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32]),
    st.sampled_from([(16, 16), (16, 128), (32, 64), (64, 128), (128, 64), (128, 128), (128, 256)]),
    ARCHES,
)
def test_a_product_with_a_bias(device, lengths, choices, dtype, tile, target):
    (m, k, n), (flip_left, flip_right, is_open, negates) = lengths, choices
    a, b, c = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(n, dtype=dtype)
    arrays = [x.T.copy() if flip else x for x, flip in ((a, flip_left), (b, flip_right))]
    rows = [tirx.Var("m", "int64") if is_open else m, k][:: -1 if flip_left else 1]

    def graph(_, x, y, bias):
        x, y = (R.permute_dims(each) if flip else each for each, flip in ((x, flip_left), (y, flip_right)))
        return R.matmul(x, R.negative(y) if negates else y) + bias

    module = relax_module(graph, relax.TensorType(rows, a.dtype.name), arrays[1], c)
    with mock.patch.object(parameters, "panel_shapes", lambda *_: [tile]):
        model = device(module, target=target)
    want = a.astype(float) @ b.astype(float) * (-1) ** negates + c.astype(float)
    assert_close(model(*arrays, c), want, max(float(ml_dtypes.finfo(dtype).eps), 1e-5))


@on_each_hopper
@settings(max_examples=4)
@given(
    st.integers(16, 530),
    st.integers(1, 400),
    st.sampled_from([8, 20, 32, 40, 64, 96]),
    st.sampled_from([streams.causal, streams.added_mask]),
    ARCHES,
)
def test_half_attention_of_any_length(device, rows, keys, depth, spelling, target):
    tensors = [x.half() for x in streams.operands(rows, keys, depth, 1)]
    model = device(streams.Attention(spelling), example_inputs=tensors, target=target)
    assert_close(model(*tensors).double().numpy(), spelling(*(x.double() for x in tensors)).numpy(), 4e-3)
    assert any(rule.startswith("stream") for rule in model.plan.kernels[-1].rules) or keys < 4
