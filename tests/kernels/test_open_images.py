"""Networks on open images get the plans of fixed ones, and are right down to their smallest sizes."""

import numpy as np
import onnx
import onnxruntime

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
