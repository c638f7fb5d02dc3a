"""Convolutions, and the networks around them, against ONNX Runtime."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.targets.cpu.schedule import body
from devtools.fuzz.trial import older_cpu
from tests.cuda.devices import on_each_back_end
from tests.helpers import (
    as_tuple,
    assert_close,
    normal,
    onnx_model,
    onnx_text,
    relax_module,
    run_stock,
)


def reference(graph, *arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return session.run(None, {f"x{n}": array for n, array in enumerate(arrays)})


def conv(g, x, kernels, channels, *taps, **attributes):
    weight = normal(kernels, channels, *taps) / np.float32(np.sqrt(channels * np.prod(taps)))
    return g.apply("Conv", x, g.constant(weight), g.constant(normal(kernels)), **attributes)


def batch_norm(g, x, channels):
    scale, shift, mean, deviation = (normal(channels, seed=seed) for seed in range(4))
    return g.apply("BatchNormalization", x, *map(g.constant, (scale, shift, mean, deviation**2 + 0.5)))


def operators(plan):
    return [operator.op for kernel in plan.kernels for operator in kernel.operators]


@on_each_back_end
@settings(max_examples=40)
@given(
    rank=st.sampled_from([1, 2, 2]),
    batch=st.integers(1, 2),
    groups=st.sampled_from([1, 1, 2, 20]),
    widths=st.tuples(*[st.sampled_from([1, 3, 8, 20])] * 2),
    taps=st.tuples(*[st.sampled_from([1, 2, 3, 5])] * 2),
    steps=st.tuples(*[st.integers(1, 2)] * 4),
    pads=st.tuples(*[st.integers(0, 2)] * 4),
    side=st.integers(9, 14),
    constant=st.booleans(),
)
def test_every_kind_of_convolution(build, rank, batch, groups, widths, taps, steps, pads, side, constant):
    x, w = (
        normal(batch, groups * widths[0], *[side, side + 3][:rank]),
        normal(groups * widths[1], widths[0], *taps[:rank]),
    )
    attributes = {
        "group": groups,
        "strides": steps[:rank],
        "dilations": steps[2 : 2 + rank],
        "pads": pads[: 2 * rank],
    }
    arrays = [x] if constant else [x, w]

    def network(g, x, given=None):
        return g.apply("Relu", g.apply("Conv", g.apply("Tanh", x), given or g.constant(w), **attributes))

    graph = onnx_model(network, *arrays)
    model = build(graph)
    assert_close(model(*arrays), reference(graph, *arrays))
    assert not model.plan.fallbacks


def small_network(g, x):
    """A stem, a pool, a residual block, a depthwise layer, a concat, an upsampling and a head."""
    x = g.apply("Relu", batch_norm(g, conv(g, x, 24, 3, 3, 3, pads=[1] * 4, strides=[2, 2]), 24))
    x = g.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = g.apply("Relu", batch_norm(g, conv(g, x, 16, 24, 1, 1), 16))
    x = g.apply("Relu", batch_norm(g, conv(g, inner, 24, 16, 3, 3, pads=[1] * 4), 24) + x)
    x = g.apply("Concat", conv(g, x, 24, 1, 3, 3, pads=[1] * 4, group=24), inner, axis=1)
    x = g.apply("AveragePool", g.apply("Pad", x, [0, 0, 1, 0, 0, 0, 0, 1]), kernel_shape=[2, 2])
    return g.apply("GlobalAveragePool", conv(g, x, 10, 40, 1, 1))


@on_each_back_end
def test_one_layout_is_carried_through_a_network(build):
    x = normal(2, 3, 40, 36)
    graph = onnx_model(small_network, x)
    model = build(graph)
    assert_close(model(x), reference(graph, x))
    assert "transpose" not in operators(model.plan)
    assert all(stage.form != "transpose" for kernel in model.plan.kernels for stage in kernel.stages)


def test_a_network_serves_every_batch_and_image_size():
    graph = onnx_model(small_network, normal(2, 3, 40, 36))
    del graph.graph.value_info[:]
    graph.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    for axis, name in ((0, "batch"), (2, "height"), (3, "width")):
        graph.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    model = apollo_tvm.compile(graph)
    for x in (normal(1, 3, 9, 9), normal(3, 3, 33, 50)):
        assert_close(model(x), reference(graph, x))


def test_results_and_fallbacks_get_the_layout_that_they_expect():
    def network(g, x):
        y = conv(g, x, 6, 8, 3, 3)
        return [y, g.apply("CumSum", g.apply("Relu", y), g.constant(np.int64(1))), conv(g, y, 5, 6, 2, 2)]

    x = normal(2, 8, 7, 6)
    graph = onnx_model(network, x)
    assert_close(as_tuple(apollo_tvm.compile(graph)(x)), reference(graph, x))


def test_batch_norm_is_folded_into_the_weights():
    x = normal(1, 8, 6, 6)
    graph = onnx_model(lambda g, x: batch_norm(g, conv(g, x, 12, 8, 1, 1), 12), x)
    model = apollo_tvm.compile(graph)
    assert_close(model(x), reference(graph, x))
    assert not {"multiply", "subtract"} & set(operators(model.plan))


@pytest.mark.parametrize("scale", [np.inf, np.nan, 1e38, 0])
def test_an_extreme_scale_gives_what_it_gave_unfolded(scale):
    x, scales = normal(3, 4) / 100, np.array([scale, 2], np.float32)
    w = normal(4, 2) * 10
    graph = onnx_model(lambda g, x: (x @ g.constant(w)) * g.constant(scales), x)
    np.testing.assert_allclose(apollo_tvm.compile(graph)(x), reference(graph, x)[0], rtol=1e-5)


def test_a_result_that_is_also_used_unscaled_is_not_computed_twice():
    def network(g, x):
        y = conv(g, x, 12, 8, 1, 1)
        return [y, batch_norm(g, y, 12)]

    x = normal(1, 8, 6, 6)
    graph = onnx_model(network, x)
    model = apollo_tvm.compile(graph)
    assert_close(model(x), reference(graph, x))
    assert sum(stage.form == "contraction" for kernel in model.plan.kernels for stage in kernel.stages) == 1


@pytest.mark.parametrize(
    ("shape", "pads", "cpu"),
    [
        ((1, 32, 16, 16), [1] * 4, "host"),
        ((2, 40, 15, 13), [0, 2, 1, 0], "host"),
        ((1, 33, 14, 17), [0] * 4, "haswell"),
    ],
)
def test_winograd_matches_and_keeps_nan_where_it_belongs(shape, pads, cpu):
    x = normal(*shape)
    x[0, 3, 5, 6] = np.nan
    graph = onnx_model(lambda g, x: conv(g, x, 36, shape[1], 3, 3, pads=pads), x)
    model = apollo_tvm.compile(graph, target=older_cpu(cpu))
    assert_close(model(x), reference(graph, x), 2e-6)
    assert "differences" in operators(model.plan)


def test_an_image_may_also_be_read_inside_a_branch():
    body = """x = Tanh(x0)
        c = Conv(x, w)
        b = If <then_branch = t () => (float[1, 8, 4, 4] p) { p = Relu(x) },
                else_branch = e () => (float[1, 8, 4, 4] q) { q = Neg(x) }> (x1)
        y = Add(c, b)"""
    graph = onnx_text("(float[1, 8, 4, 4] x0, bool x1) => (float[1, 8, 4, 4] y)", body)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, 8, 1, 1), "w"))
    model, x = apollo_tvm.compile(graph), normal(1, 8, 4, 4)
    for condition in (np.array(True), np.array(False)):
        assert_close(model(x, condition), reference(graph, x, condition))


def test_a_filter_larger_than_its_image_is_walked_along_the_channels():
    x, w = normal(1, 40, 5, 5), normal(48, 40, 3, 3)
    module = relax_module(lambda _, x: R.nn.conv2d(R.exp(x), relax.const(w), strides=2, padding=1), x)
    with mock.patch.object(body, "pack_weight", wraps=body.pack_weight) as pack:
        got = apollo_tvm.compile(module)(x)
    assert {call.args[0].mdh.reduced[-1].extent.value for call in pack.call_args_list} == {40}
    assert_close(got, run_stock(module, x))
