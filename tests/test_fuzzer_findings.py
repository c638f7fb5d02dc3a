"""Graphs that the fuzzer once found fault with."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import apollo_tvm
from tests.cuda.devices import emulated, needs_emulator, on_each_back_end
from tests.helpers import assert_close, normal, onnx_model

OPEN_END = -(2**63)


def with_open_axis(function, x, axis):
    model = onnx_model(function, x)
    model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "n"
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def test_tile_may_give_an_empty_tensor():
    inputs = normal(0, 2), normal(3, 2)
    graph = onnx_model(lambda g, x, z: [g.apply("Tile", x, [2, 3]), g.apply("Tile", z, [2, 0])], *inputs)
    assert [y.shape for y in apollo_tvm.compile(graph)(*inputs)] == [(0, 6), (6, 0)]


def test_an_open_axis_is_sliced_backward():
    bounds = [
        (-1, OPEN_END, -2),
        (-2, OPEN_END, -1),
        (3, OPEN_END, -1),
        (-1, 0, -1),
        (4, 1, -2),
        (-1, -4, -1),
    ]

    def function(g, x):
        flipped = g.apply("Slice", x, [-1], [OPEN_END], [1], [-1])
        slices = [g.apply("Slice", x, [start], [end], [1], [step]) for start, end, step in bounds]
        return [g.apply("Tile", x - flipped, [3, 1]), *slices]

    model = apollo_tvm.compile(with_open_axis(function, normal(2, 9), 1))
    assert not model.plan.fallbacks
    for x in (normal(2, 0), normal(2, 2), normal(2, 5), normal(2, 37)):
        assert_close(model(x), (np.tile(x - x[:, ::-1], (3, 1)), *(x[:, slice(*each)] for each in bounds)))


@on_each_back_end
def test_a_constant_may_be_empty_along_a_later_axis(build):
    def function(g, x, rows):
        return g.apply("ScatterND", g.constant(normal(5, 0)), rows, x, reduction="add")

    inputs = normal(2, 0), np.array([[1], [4]])
    assert build(onnx_model(function, *inputs))(*inputs).shape == (5, 0)


@on_each_back_end
@pytest.mark.parametrize(("dtype", "layers"), [(np.float16, 3), (ml_dtypes.bfloat16, 1)])
def test_all_readers_of_a_half_tensor_see_one_rounding(dtype, layers, build):
    def function(g, x, y):
        difference, turned = y - x, g.apply("Transpose", x * y, perm=[1, 0])
        largest = g.apply("ReduceMax", difference, [1])
        positions = g.apply("ArgMax", x + y, axis=1), g.apply("ArgMin", turned, axis=0)
        return [*positions, g.apply("Equal", difference, largest), g.apply("Softmax", x * x, axis=1)]

    x, y = (np.asarray(normal(5, 40, seed=seed) * 60, dtype) for seed in (0, 1))
    *found, weights = build(onnx_model(function, x, y), layers=layers)(x, y)
    np.testing.assert_array_equal(found[0], (x + y).argmax(1, keepdims=True))
    np.testing.assert_array_equal(found[1], (x * y).T.argmin(0, keepdims=True))
    np.testing.assert_array_equal(found[2], y - x == (y - x).max(1, keepdims=True))
    assert_close(weights.astype(float).sum(1), np.ones(5), 0.01)


def test_a_convolution_may_have_an_empty_batch():
    x, w = normal(0, 2, 5), normal(3, 2, 1)
    model = apollo_tvm.compile(onnx_model(lambda g, x: g.apply("Conv", x, g.constant(w)), x))
    assert model(x).shape == (0, 3, 5)
    assert not model.plan.fallbacks


def test_a_long_sum_over_an_open_axis_keeps_its_digits():
    rows = with_open_axis(lambda g, x: g.apply("ReduceSum", x, [1]), normal(3, 9), 1)
    columns = with_open_axis(lambda g, x: g.apply("ReduceSum", x, [0]), normal(9, 19), 0)
    rows, columns = apollo_tvm.compile(rows), apollo_tvm.compile(columns)
    for length in (0, 5, 1023, 1024, 1027, 16384, 16385, 1_000_003):
        x = np.full((length, 19), 0.1, np.float32)
        x[-1:] = 7
        assert_close(columns(x), x.sum(0, float, keepdims=True))
        assert_close(rows(x.T[:3]), x.T[:3].sum(1, float, keepdims=True))


@needs_emulator
def test_a_long_chain_of_values_used_twice_compiles_for_cuda():
    def function(g, x):
        for _ in range(40):
            x = x - x * x
        return x

    x = np.linspace(0, 1, 50, dtype=np.float32)
    assert_close(emulated(onnx_model(function, x))(x), function(None, x.astype(float)))


def test_an_empty_reduction_may_share_a_launch():
    def function(g, x, mask):
        whole = g.apply("Cast", x, to=onnx.TensorProto.INT32)
        rows = g.apply("ReduceMax", whole, [1])
        return [g.apply("ReduceMax", rows, [0]), g.apply("Where", mask, whole, g.constant(np.int32(1)))]

    inputs = normal(0, 8), np.ones(8, bool)
    largest, chosen = apollo_tvm.compile(onnx_model(function, *inputs))(*inputs)
    assert (largest.tolist(), chosen.shape) == ([[-(2**31)]], (0, 8))


def test_means_over_an_open_axis_that_is_flattened_or_meets_an_empty_one():
    def function(g, x):
        empty = g.apply("Slice", x, [0], [0], [0])
        return [g.apply("ReduceMean", x.reshape([-1]), [0]), g.apply("ReduceMean", empty, [0, 1])]

    x = normal(3, 11)
    model = apollo_tvm.compile(with_open_axis(function, x, 1))
    assert_close(model(x), (np.array([x.mean(dtype=float)]), np.zeros((1, 1))))  # as in ONNX Runtime
