"""Networks on open images get the plans of fixed ones, and are right down to their smallest sizes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text


def network(channels, body, **weights):
    model = onnx_text(f"(float[b, {channels}, h, w] x) => (float[] y)", body)
    for name, shape in weights.items():
        drawn = normal(*shape) * np.prod(shape[1:], dtype="float32") ** -0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(drawn.astype("float32"), name))
    return apollo_tvm.compile(model), onnxruntime.InferenceSession(model.SerializeToString())


def assert_right(ours, theirs, channels, *sizes):
    for batch, *image in sizes:
        x = normal(batch, channels, *image)
        assert_close(ours(x), theirs.run(None, {"x": x}), 1e-4)


def test_winograd_serves_odd_and_tiny_images():
    ours, theirs = network(32, "y = Conv<pads = [1, 1, 1, 1]>(x, f)", f=(32, 32, 3, 3))
    assert any("products" in each.name for kernel in ours.plan.kernels for each in kernel.operators)
    assert_right(ours, theirs, 32, (1, 1, 1), (2, 2, 5), (1, 7, 4), (1, 23, 31))


def test_padding_and_joining_between_strided_convolutions():
    body = """a = Conv<strides = [2, 2]>(x, f)
        widths = Constant<value_ints = [0, 0, 1, 0, 0, 0, 1, 2]>() padded = Pad(a, widths)
        d = Conv<group = 16>(padded, g) both = Concat<axis = 1>(a, d) y = Conv<strides = [2, 2]>(both, k)"""
    ours, theirs = network(3, body, f=(16, 3, 3, 3), g=(16, 1, 3, 3), k=(8, 32, 2, 2))
    assert not ours.plan.fallbacks
    assert not [stage.mdh for kernel in ours.plan.kernels for stage in kernel.stages if "%" in stage.mdh]
    assert_right(ours, theirs, 3, (1, 5, 5), (2, 6, 9), (1, 20, 33))


def test_a_depthwise_convolution_pads_as_it_reads():
    body = "a = Conv(x, f) d = Conv<group = 48, pads = [1, 1, 1, 1]>(a, g) y = Conv(d, k)"
    ours, theirs = network(3, body, f=(48, 3, 1, 1), g=(48, 1, 3, 3), k=(16, 48, 1, 1))
    assert [stage.form for kernel in ours.plan.kernels for stage in kernel.stages].count("element-wise") == 0
    assert_right(ours, theirs, 3, (1, 1, 1), (2, 3, 17), (1, 30, 41))


def test_winograd_sums_an_infinity_directly_and_stores_nothing_past_an_odd_side():
    body = """a = Conv<pads = [1, 1, 1, 1]>(x, f) r = Relu(a)
        y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(r, g)"""
    ours, theirs = network(32, body, f=(32, 32, 3, 3), g=(16, 32, 3, 3))
    assert_right(ours, theirs, 32, (2, 1, 2), (3, 5, 7), (1, 16, 70))
    x = normal(2, 32, 9, 11)
    x[1, 3, 8, 10] = np.inf
    np.testing.assert_array_equal(np.isfinite(ours(x)), np.isfinite(theirs.run(None, {"x": x})[0]))


def test_a_slice_that_a_reshape_pins_down_is_a_plain_view():
    body = """n = Shape<start = 1>(x) one = Constant<value_ints = [1]>() zero = Constant<value_ints = [0]>()
        part = Slice(table, zero, n) shape = Concat<axis = 0>(one, n)
        row = Reshape(part, shape) y = Add(x, row)"""
    model = apollo_tvm.compile(onnx_text("(float[b, n] x, float[9] table) => (float[] y)", body))
    assert "min" not in str([kernel.stages for kernel in model.plan.kernels])
    assert_close(model(normal(2, 7), normal(9)), normal(2, 7) + normal(9)[:7])
    with pytest.raises(apollo_tvm.InputError, match="reshape"):
        model(normal(2, 10), normal(9))


def test_a_mirrored_border_is_stored_once_for_a_convolution():
    body = """widths = Constant<value_ints = [0, 0, 3, 3, 0, 0, 3, 3]>()
        padded = Pad<mode = "reflect">(x, widths) y = Conv(padded, f)"""
    ours, theirs = network(3, body, f=(16, 3, 7, 7))
    stages = [stage for kernel in ours.plan.kernels for stage in kernel.stages]
    assert ["min" in stage.mdh for stage in stages if stage.form == "contraction"] == [False]
    assert_right(ours, theirs, 3, (1, 4, 4), (2, 9, 33))


def test_a_last_resize_has_its_channels_first_while_it_is_small():
    body = """a = Conv(x, f) scales = Constant<value_floats = [1.0, 1.0, 4.0, 4.0]>()
        y = Resize<mode = "linear">(a, "", scales)"""
    ours, theirs = network(8, body, f=(21, 8, 1, 1))
    assert ours.plan.kernels[-1].stages[-1].form == "broadcast"
    assert_right(ours, theirs, 8, (1, 1, 1), (2, 5, 9))
