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
    "expand_keeps_longer_axes": ("(float[3, 2, 5, 8] y) <int64[4] s = {3, 1, 1, 8}>", "y = Expand(x, s)"),
    "same_lower_pool": (
        "(float[2, 5, 3] y)",
        'y = MaxPool<kernel_shape = [3], strides = [3], auto_pad = "SAME_LOWER">(x)',
    ),
    "dropout_mask": ("(float[2, 5, 8] y, bool[2, 5, 8] m)", "y, m = Dropout(x)"),
    "not_finite": (
        "(bool[2, 5, 8] i, float[2, 5, 8] s, float[2, 5, 8] t)",
        "f = Floor(x) l = Log(f) i = IsInf<detect_negative = 0>(l) s = Sign(l) t = ThresholdedRelu(l)",
    ),
    "any_of_bools": (
        "(bool[2, 5, 1] y) <float one = {1}, int64[1] last = {-1}>",
        "g = Greater(x, one) y = ReduceMax(g, last)",
    ),
    "running_statistics": (
        "(float[2, 5, 8] y, float[5] m, float[5] v) <float[5] c = {1, 2, 3, 4, 5}>",
        "y, m, v = BatchNormalization<training_mode = 1, momentum = 0.8>(x, c, c, c, c)",
    ),
    "dynamic_quantization": ("(uint8[2, 5, 8] y, float s, uint8 z)", "y, s, z = DynamicQuantizeLinear(x)"),
    "split": ("(float[2, 5, 4] y)", "a, b = Split<axis = 2, num_outputs = 2>(x) y = Mul(a, b)"),
    "top_k": (
        "(float[2, 5, 3] y, int64[2, 5, 3] i) <int64[1] k = {3}>",
        "e = Exp(x) v, i = TopK(e, k) y = Neg(v)",
    ),
    "top_k_of_halves": (
        "(float16[2, 5, 3] y, int64[2, 5, 3] i) <int64[1] k = {3}>",
        "h = Cast<to = 10>(x) y, i = TopK(h, k)",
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


def test_expand_to_a_shape_given_at_run_time():
    model = onnx_text("(float[3, 1] x, int64[3] shape) => (float[] y)", "y = Expand(x, shape)")
    assert_as_onnx_runtime(model, x=normal(3, 1), shape=np.array([2, 1, 6]))


def test_edges_that_onnx_runtime_does_not_cover():
    x = np.array([[-np.inf, -np.inf], [1e10, -3]], np.float32)
    model = onnx_text(
        "(float[2, 2] x) => (float[2] l, float[2, 2] m) <float d = {7}>",
        "l = ReduceLogSumExp<axes = [1], keepdims = 0>(x) m = Mod(x, d)",
        opset=13,
    )
    with np.errstate(invalid="ignore"):
        assert_close(apollo_tvm.compile(model)(x), [np.logaddexp.reduce(x, 1), np.mod(x, 7)])


def test_half_precision_instance_norm_survives_a_large_variance():
    x, one = normal(1, 1, 50, dtype=np.float16) * np.float16(400), np.ones(1, np.float16)
    model = onnx_text(
        "(float16[1, 1, 50] x, float16[1] g) => (float16[1, 1, 50] y)", "y = InstanceNormalization(x, g, g)"
    )
    assert_close(
        apollo_tvm.compile(model)(x, one), (x - x.astype(float).mean()) / x.astype(float).std() + 1, 1e-3
    )


def test_independent_branches_and_ranges_with_open_dimensions():
    model = onnx_text(
        "(float[n, m] x, float[n, 3] z) => (float[n, m] e, float[n, 3] r, int64[n] p) "
        "<int64 zero = {0}, int64 one = {1}>",
        "e = Exp(x) r = Relu(z) s = Shape(x) n = Gather(s, zero) p = Range(zero, n, one)",
    )
    compiled = apollo_tvm.compile(model)
    for n in (1, 301):
        assert_as_onnx_runtime(model, compiled, x=normal(n, 19), z=normal(n, 3))


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("s = Shape(x) t = Slice(table, zero, s) y = Add(t, x)", 4, 5, r"needs min\(.*\) == n, but n is 5"),
        ("y = Squeeze(x, zero)", 1, 3, "Squeeze 'y' needs n == 1, but n is 3"),
        ("y = Reshape(x, pairs)", 6, 7, "Reshape 'y' needs n == .*, but n is 7"),
        ("y = MatMul(x, table)", 4, 3, "matmul 'y' needs n == 4, but n is 3"),
    ],
)
def test_sizes_that_break_the_graphs_shapes_are_refused(body, good, bad, message):
    constants = "float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}"
    model = onnx_text(f"(float[n] x) => (float[] y) <{constants}, int64[2] pairs = {{-1, 2}}>", body)
    compiled = apollo_tvm.compile(model)
    assert_as_onnx_runtime(model, compiled, x=normal(good))
    with pytest.raises(apollo_tvm.InputError, match=message):
        compiled(normal(bad))


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[n] x", "y = Squeeze(x)", "rank depends on the open dimensions; fixing the open dimensions"),
        (
            "float[2] x, float[3] z",
            "y = Add(x, z)",
            r"cannot import Add 'y' \(opset 21\): In relax.add, the first",
        ),
        ("float[2] x", "h = Cast<to = 17>(x) y = Cast<to = 1>(h)", "float8_e4m3fn is not supported"),
    ],
)
def test_what_cannot_be_compiled_right_is_refused(inputs, body, message):
    with pytest.raises(apollo_tvm.ModelError, match=message):
        apollo_tvm.compile(onnx_text(f"({inputs}) => (float[] y)", body))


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


def test_a_shape_that_depends_on_the_data_of_an_open_input():
    model = apollo_tvm.compile(onnx_text("(float[n] x) => (int64[1, m] y)", "y = NonZero(x)"))
    assert model(np.array([0, 3, 0, 5], np.float32)).tolist() == [[1, 3]]
