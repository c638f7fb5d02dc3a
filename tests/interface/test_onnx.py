"""The importer, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text


def assert_as_onnx_runtime(model, compiled=None, **inputs):
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_close((compiled or apollo_tvm.compile(model, inputs))(**inputs), want)


GRAPHS = {
    "layer_norm_statistics": (
        "(float[2, 5, 8] y, float[2, 1, 1] m, float[2, 1, 1] s) <float[1] g = {2}>",
        "y, m, s = LayerNormalization<axis = 1>(x, g)",
    ),
    "shape_arithmetic": (
        "(float[a, b] y, int64[3] s) <int64[1] two = {2}, int64[1] rest = {-1}>",
        "s = Shape(x) n = ReduceProd(s) h = Div(n, two) t = Concat<axis = 0>(h, rest) y = Reshape(x, t)",
    ),
    "constant_forms": ("(float[2, 5, 8] y)", "c = Constant<value_float = 1.5>() y = Mul(x, c)"),
    "integer_exponent": ("(float[2, 5, 8] y) <int64 e = {3}>", "y = Pow(x, e)"),
    "variadic": (
        "(float[2, 5, 8] y)",
        "a = Neg(x) b = Exp(x) c = Max(x, a, b) d = Mean(x, c, b) y = Sum(d, a, x)",
    ),
    "split": ("(float[2, 5, 4] y)", "a, b = Split<axis = 2, num_outputs = 2>(x) y = Mul(a, b)"),
    "top_k": (
        "(float[2, 5, 3] y, int64[2, 5, 3] i) <int64[1] k = {3}>",
        "e = Exp(x) v, i = TopK(e, k) y = Neg(v)",
    ),
    "branch": (
        "(float[2, 5, 8] y) <float zero = {0}>",
        "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero) y = If(c) <"
        "then_branch = t () => (float[2, 5, 8] p) { p = Softmax(x) }, "
        "else_branch = e () => (float[2, 5, 8] q) { q = Exp(x) }>",
    ),
    "data_dependent_shape": ("(int64[3, n] y)", "r = Relu(x) i = NonZero(r) y = Add(i, i)"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnx_runtime(name):
    outputs, body = GRAPHS[name]
    model = onnx_text(f"(float[2, 5, 8] x) => {outputs}", body)
    compiled = apollo_tvm.compile(model)
    for sign in (1, -1):
        assert_as_onnx_runtime(model, compiled, x=sign * normal(2, 5, 8))


RUN_TIME_SLICE = onnx_text(
    "(float[4, 9] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step) => (float[a, b] y)",
    "y = Slice(x, start, end, axis, step)",
)
BOUNDS = st.integers(-12, 12) | st.sampled_from([-(2**62), 2**62])


@pytest.fixture(scope="module")
def run_time_slice():
    return apollo_tvm.compile(RUN_TIME_SLICE)


@settings(max_examples=40)
@given(start=BOUNDS, end=BOUNDS, axis=st.integers(-2, 1), step=st.sampled_from([-3, -1, 1, 2]))
def test_slice_bounds_as_constants_and_at_run_time(run_time_slice, start, end, axis, step):
    bounds = {
        name: np.array([value])
        for name, value in {"start": start, "end": end, "axis": axis, "step": step}.items()
    }
    assert_as_onnx_runtime(RUN_TIME_SLICE, run_time_slice, x=normal(4, 9), **bounds)
    fixed = onnx_text("(float[4, 9] x) => (float[a, b] y)", "y = Slice(x, start, end, axis, step)")
    fixed.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in bounds.items()
    )
    assert_as_onnx_runtime(fixed, x=normal(4, 9))


def test_every_unsupported_node_is_listed():
    model = onnx_text("(float[2, 2] x) => (float y)", "a = Det(x) y = my.Relu(a)")
    with pytest.raises(apollo_tvm.ModelError, match=r"opset 21\): Det 'a', Relu 'y'"):
        apollo_tvm.compile(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (RUN_TIME_SLICE.SerializeToString()[:60], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "PyTorch checkpoint"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_no_model_gets_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(apollo_tvm.ModelError, match=cause):
        apollo_tvm.compile(tmp_path / "model.onnx")
