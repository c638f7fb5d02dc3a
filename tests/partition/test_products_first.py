"""A product is taken before its operand is resized or broadcast, where that saves work."""

import math
import re

import onnx
import pytest

import apollo_tvm
from tests.frontend.test_onnx_operators import assert_as_onnx_runtime
from tests.helpers import normal, onnx_text

NEAREST, LINEAR = (f'Resize<mode = "{mode}">(small, , twice)' for mode in ("nearest", "linear"))
TO_SIZE = 'Resize<mode = "cubic">(small, , , shape)'


def image_model(spread, side="2, 3", large="4, 6", taps=1):
    model = onnx_text(
        f"(float[2, 16, {side}] small, float[2, 16, {large}] large) => (float[] y)",
        f"""
        twice = Constant<value = float[4] {{1, 1, 2, 2}}>()
        shape = Shape(large)
        spread = {spread}
        joined = Concat<axis = 1>(large, spread, large)
        y = Conv(joined, w, b)""",
    )
    weights = {"w": normal(5, 48, taps, taps), "b": normal(5)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def multiplications(compiled):
    spaces = (s.space for k in compiled.plan.kernels for s in k.stages if s.form == "contraction")
    return sum(math.prod(map(int, re.findall(r"< ?(\d+)", each))) for each in spaces)


@pytest.mark.parametrize(
    ("spread", "side"),
    [(NEAREST, (2, 3)), (LINEAR, (2, 3)), (TO_SIZE, (3, 2)), ("Expand(small, shape)", (1, 1))],
)
def test_a_pointwise_convolution_takes_the_small_image(spread, side):
    given = {"small": normal(2, 16, *side), "large": normal(2, 16, 4, 6, seed=1)}
    compiled = assert_as_onnx_runtime(image_model(spread, "{}, {}".format(*side)), **given)
    assert multiplications(compiled) == 2 * 5 * 16 * (2 * 4 * 6 + math.prod(side))


def test_an_image_that_shrinks_is_resized_first():
    given = {"small": normal(2, 16, 8, 9), "large": normal(2, 16, 4, 6, seed=1)}
    compiled = assert_as_onnx_runtime(image_model(TO_SIZE, "8, 9"), **given)
    assert multiplications(compiled) == 2 * 5 * 48 * 4 * 6


def test_a_wider_filter_reads_the_resized_image():
    given = {"small": normal(2, 16, 2, 3), "large": normal(2, 16, 4, 6, seed=1)}
    assert_as_onnx_runtime(image_model(NEAREST, taps=3), **given)


def test_a_row_that_is_repeated_an_open_number_of_times_is_multiplied_once():
    model = onnx_text(
        "(float[b, n, 16] points) => (float[] y)",
        """
        rows = Constant<value = int64[1] {1}>()
        pooled = ReduceMax(points, rows)
        shape = Shape(points)
        spread = Expand(pooled, shape)
        joined = Concat<axis = -1>(spread, points)
        y = MatMul(joined, w)""",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 24), "w"))
    compiled = apollo_tvm.compile(model)
    for shape in ((1, 1, 16), (3, 37, 16)):
        assert_as_onnx_runtime(model, compiled, points=normal(*shape))
    spaces = [s.space for k in compiled.plan.kernels for s in k.stages if s.form == "contraction"]
    assert sorted("n" in each for each in spaces) == [False, True]
