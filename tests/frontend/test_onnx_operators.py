"""Functions, loops, recurrent layers, old opsets and shapes given at run time, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import apollo_tvm
from apollo_tvm.frontend.sources import to_relax
from tests.helpers import assert_close, normal, onnx_text


def assert_as_onnx_runtime(model, compiled=None, **inputs):
    compiled = compiled or apollo_tvm.compile(model, inputs)
    assert_close(
        compiled(**inputs), onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    )
    return compiled


def untyped(names, dtype="float"):
    return ", ".join(f"{dtype}[] {name}" for name in names.split())


def with_functions(graph, *functions):
    header = '<domain: "my", opset_import: ["" : 21, "my" : 1]> '
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, "my" : 1]> g {graph}'
        + "".join(header + f for f in functions)
    )


def test_causal_attention_with_shared_heads_is_one_kernel():
    model = onnx_text(
        "(float[2, 4, 40, 16] q, float[2, 2, 40, 16] k, float[2, 2, 40, 16] v) => (float[] y)",
        "y = Attention<is_causal = 1>(q, k, v)",
        opset=23,
    )
    inputs = {"q": normal(2, 4, 40, 16), "k": normal(2, 2, 40, 16), "v": normal(2, 2, 40, 16, seed=1)}
    plan = assert_as_onnx_runtime(model, **inputs).plan
    assert len(plan.kernels) == 1 and not plan.fallbacks


def test_attention_with_a_mask_and_past_keys_serves_every_length():
    model = onnx_text(
        "(float[b, s, 32] q, float[b, s, 16] k, bool[s, t] mask, float[b, 2, p, 8] past) "
        f"=> ({untyped('y keys values')})",
        "y, keys, values = Attention<q_num_heads = 4, kv_num_heads = 2>(q, k, k, mask, past, past)",
        opset=23,
    )
    compiled = apollo_tvm.compile(model)
    for b, s, p in ((2, 5, 3), (1, 1, 20)):
        inputs = {"q": normal(b, s, 32), "k": normal(b, s, 16), "past": normal(b, 2, p, 8)}
        assert_as_onnx_runtime(model, compiled, **inputs, mask=normal(s, s + p) > -1)
    for wrong in (20, 22):
        with pytest.raises(apollo_tvm.InputError, match=f"broadcasting.* t is {wrong}"):
            compiled(**inputs, mask=np.ones((1, wrong), bool))


def test_operators_that_onnx_defines_by_functions():
    model = onnx_text(
        f"(float[4, 5] x, int64[4] t, int64[4] u, float[5] w) => ({untyped('loss log nll')})",
        'loss, log = SoftmaxCrossEntropyLoss<reduction = "mean", ignore_index = -100>(x, t, w) '
        "nll = NegativeLogLikelihoodLoss(x, u)",
    )
    assert_as_onnx_runtime(
        model, x=normal(4, 5), t=np.array([4, -100, 0, 2]), u=np.arange(4), w=np.abs(normal(5))
    )


def test_a_models_own_functions_take_attributes_and_optional_inputs():
    model = with_functions(
        "(float[9] x, float top) => (float[9] y) { a = my.Twice<slope = 0.5>(x, top) y = my.Leak(a) }",
        "Leak <slope: float = 0.25> (x, top) => (y) "
        "{ a = LeakyRelu<alpha: float = @slope>(x) y = Clip(a, , top) }",
        "Twice <slope> (x, top) => (y) { a = my.Leak<slope: float = @slope>(x, top) y = Add(a, a) }",
    )
    x = normal(9)
    doubled = 2 * np.minimum(np.where(x < 0, x / 2, x), 0.3)
    compiled = apollo_tvm.compile(model)
    assert_close(compiled(x, np.float32(0.3)), np.where(doubled < 0, doubled / 4, doubled))
    assert len(compiled.plan.kernels) == 1


def test_short_loops_are_unrolled():
    model = onnx_text(
        f"(float[2] h, float[2, 3] x) => ({untyped('last all sum steps')}) "
        "<int64 n = {3}, bool go = {1}>",
        "last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], "
        "scan_output_axes = [-1], body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) "
        "{ p = Mul(s, h) t = Add(p, e) o = Neg(t) }>(h, x) "
        "sum, steps = Loop<body = l (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] o) "
        "{ d = Identity(c) e = Gather<axis = 1>(x, i) t = Add(s, e) o = Mul(t, t) }>(n, go, h)",
    )
    assert_as_onnx_runtime(model, h=normal(2), x=normal(2, 3))


def test_a_branch_that_is_not_taken_does_not_run():
    model = onnx_text(
        "(float[3] x, int64 i) => (float y) <int64 n = {3}>",
        "c = Less(i, n) y = If(c) <then_branch = t () => (float p) { g = Gather(x, i) p = Celu(g) }, "
        "else_branch = e () => (float q) { q = ReduceSum<keepdims = 0>(x) }>",
    )
    compiled = apollo_tvm.compile(model)
    for i in (1, 7):
        assert_as_onnx_runtime(model, compiled, x=normal(3), i=np.array(i))


@pytest.mark.parametrize(
    ("gates", "outputs", "call"),
    [
        (1, "y last", 'RNN<hidden_size = 3, direction = "reverse", activations = ["Relu"]>(x, w, r)'),
        (3, "y last", "GRU<hidden_size = 3, linear_before_reset = 1>(x, w, r, b, n, h)"),
        (4, "y last cell", 'LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b, n, h, h, p)'),
    ],
    ids=["RNN", "GRU", "LSTM"],
)
def test_recurrent_layers(gates, outputs, call):
    ways = 1 + ("bidirectional" in call)
    model = onnx_text(
        f"(float[2, 2, 4] x, int32[2] n) => ({untyped(outputs)})", f"{', '.join(outputs.split())} = {call}"
    )
    shapes = {"w": (3 * gates, 4), "r": (3 * gates, 3), "b": (6 * gates,), "h": (2, 3), "p": (9,)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(ways, *shape), name) for name, shape in shapes.items()
    )
    assert_as_onnx_runtime(model, x=normal(2, 2, 4), n=np.array([2, 1], np.int32))


def test_operators_that_tvm_lacks():
    outputs = "lp lrn sum hot eye low back rows none"
    model = onnx_text(
        f"(float[2, 3, 2, 4] x, int64[2] n, int64[2, 1] i) => ({untyped(outputs)}) "
        "<int64 last = {-1}, int64 depth = {3}, float[2] values = {2, 5}, "
        "int64[4] times = {1, 0, 2, 1}>",
        "lp = LpNormalization<p = 1, axis = 1>(x) lrn = LRN<size = 3, alpha = 0.5>(x) "
        "sum = CumSum<exclusive = 1, reverse = 1>(x, last) hot = OneHot<axis = 0>(i, depth, values) "
        "eye = EyeLike<dtype = 1, k = -1>(i) low = Trilu<upper = 0>(x, last) "
        "back = ReverseSequence<batch_axis = 0, time_axis = 1>(x, n) rows = GatherND<batch_dims = 1>(x, i) "
        "none = Tile(x, times)",
    )
    assert_as_onnx_runtime(model, x=normal(2, 3, 2, 4), n=np.array([3, 2]), i=np.array([[-1], [1]]))


def test_max_pool_returns_the_first_index_in_either_order():
    window = "kernel_shape = [2, 3], strides = [2, 1], pads = [1, 0, 0, 1], dilations = [1, 2]"
    model = onnx_text(
        f"(float[2, 2, 5, 6] x) => (float[] y, {untyped('rows columns', 'int64')})",
        f"y, rows = MaxPool<{window}>(x) same, columns = MaxPool<{window}, storage_order = 1>(x)",
    )
    assert_as_onnx_runtime(model, x=normal(2, 2, 5, 6).round())


@pytest.mark.skipif(not onnx.defs.has("Log1p"), reason="this onnx lacks opset 29")
def test_logarithms_and_exponentials_keep_their_digits():
    model = onnx_text(
        f"(float[7] x) => ({untyped('l e c')})", "l = Log1p(x) e = Expm1(x) c = LogCumSumExp(x)", opset=29
    )
    x = np.array([-1, -1e-5, 1e-30, 3e-8, 0.5, 80, np.inf], np.float32)
    with np.errstate(divide="ignore"):
        want = np.log1p(x.astype(float)), np.expm1(x.astype(float)), np.logaddexp.accumulate(x.astype(float))
    np.testing.assert_allclose(apollo_tvm.compile(model)(x), want, rtol=1e-6)


OLD_FORMS = {
    7: 'a = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x) b = Softmax(x) '
    "c = Clip<min = -0.5>(x) d = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x) "
    "e = Slice<starts = [1], ends = [-1], axes = [3]>(x) f, unused = TopK<k = 2>(x)",
    9: "a = Upsample(x, scales) b = LogSoftmax<axis = 2>(x) c, d = Split<axis = 3, split = [1, 3]>(x) "
    "u = Unsqueeze<axes = [0, 5]>(x) e = Squeeze<axes = [0]>(u) f, unused = Dropout<ratio = 0.3>(x)",
    11: "a = Hardmax(x) b = Softmax<axis = -2>(x) c = ReduceSum<axes = [-1, 1], keepdims = 0>(x) "
    "d = ReduceL2<axes = [2]>(x) e = Flatten<axis = -1>(x) f = Clip(x, , top)",
}


@pytest.mark.parametrize("opset", OLD_FORMS)
def test_old_opsets_keep_their_own_rules(opset):
    constants = "<float[4] scales = {1, 1, 2, 3}, float top = {0.5}>"
    model = onnx_text(
        f"(float[2, 2, 3, 4] x) => ({untyped('a b c d e f')}) {constants}", OLD_FORMS[opset], opset
    )
    assert_as_onnx_runtime(model, x=normal(2, 2, 3, 4))


AT_RUN_TIME = {
    "reduce": ("y = ReduceMean<keepdims = 0>(x, s)", [[0, 2], [-1, 1]], [[0, 3], [2, -1]]),
    "reshape": ("y = Reshape(x, s)", [[0, -1], [24, 1]], [[5, -1], [-1, -1], [2**32 + 24, 2**32]]),
    "split": ("y, z = Split<axis = 2>(x, s)", [[1, 3], [4, 0]], [[2, 3], [-1, 5]]),
    "pad": ('y = Pad<mode = "edge">(x, s, , last)', [[2, 1], [-1, 3]], [[-3, -2]]),
    "constant": ("y = ConstantOfShape<value = float[1] {3}>(s)", [[2, 5], [0, 1]], [[-1, 2], [2**32, 2**32]]),
    "matmul": ("r = Reshape(x, s) y = MatMul(r, w)", [[12, 2]], [[6, 4], [24, 1]]),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_an_input_may_decide_a_shape_and_is_checked(name):
    body, good, bad = AT_RUN_TIME[name]
    constants = "<int64[1] last = {-1}, float[2, 2] w = {1, 2, 3, 4}>"
    model = onnx_text(f"(float[2, 3, 4] x, int64[2] s) => (float[] y) {constants}", body)
    compiled, x = apollo_tvm.compile(model), normal(2, 3, 4)
    for s in good:
        assert_as_onnx_runtime(model, compiled, x=x, s=np.array(s))
    for s in bad:
        with pytest.raises(apollo_tvm.InputError, match=r"^\w+ 'y' needs .*; input 's' holds"):
            compiled(x, np.array(s))


def test_an_axis_a_count_and_a_range_given_at_run_time():
    model = onnx_text(
        f"(float[2, 3] x, int64 axis, int64[1] k, float step) => ({untyped('sum top range')}) "
        "<float start = {0.5}, float stop = {3}>",
        "sum = CumSum(x, axis) top, at = TopK(x, k) range = Range(start, stop, step)",
    )
    compiled = apollo_tvm.compile(model)
    for axis, k, step in ((0, 2, 0.75), (-1, 3, -1)):
        inputs = {"axis": np.array(axis), "k": np.array([k]), "step": np.array(step, np.float32)}
        assert_as_onnx_runtime(model, compiled, x=normal(2, 3), **inputs)


def test_enormous_constants_stay_unfolded():
    model = onnx_text(
        f"(int64[2] i) => ({untyped('a b c d')}) "
        "<float zero = {0}, float one = {1}, float far = {1e10}, "
        "int64[1] long = {10000000000}, float[2] pair = {3, 4}>",
        "r = Range(zero, far, one) a = Gather(r, i) f = ConstantOfShape<value = float[1] {7}>(long) "
        "b = Gather(f, i) e = Expand(one, long) c = Gather(e, i) t = Tile(pair, long) d = Gather(t, i)",
    )
    want = [[2, 5], [7, 7], [1, 1], [3, 4]]
    assert_close(apollo_tvm.compile(model)(np.array([2, 5])), want)


def test_every_refused_node_is_listed_with_its_place_and_reason():
    model = with_functions(
        "(float[2, 2] x, bool c) => (float[] y, float[] z) { a = Det(x) b = my.Own(a) h = Cast<to = 17>(x) "
        "y = my.Relu(b) z = If(c) <then_branch = t () => (float p) { p = Det(x) }, "
        "else_branch = e () => (float q) { q = StringNormalizer(x) }> }",
        "Own (x) => (y) { y = Det(x) }",
    )
    with pytest.raises(apollo_tvm.ModelError) as refusal:
        to_relax(model)
    assert str(refusal.value).removeprefix("cannot import ").split("; ") == [
        "Det 'a' (opset 21): the operator is not supported",
        "Det 'y' in Own 'b' (opset 21): the operator is not supported",
        "Cast 'h' (opset 21): float8_e4m3fn is not supported",
        "Relu 'y' (opset 1 of my): the operator is not supported",
        "Det 'p' in If 'z' (opset 21): the operator is not supported",
        "StringNormalizer 'q' in If 'z' (opset 21): the operator is not supported",
    ]


def test_refusals_for_attributes_are_listed_behind_other_refusals():
    model = onnx_text(
        "(float[2, 2] x) => (float[] y)",
        'a = Det(x) b = RoiAlign<mode = "max">(a, a, a) y = ScatterND<reduction = "mean">(b, b, b)',
    )
    with pytest.raises(apollo_tvm.ModelError, match="Det.*; RoiAlign.*; ScatterND"):
        to_relax(model)


@pytest.mark.parametrize(
    ("call", "blamed"),
    [
        ("ScatterElements(x, i, u)", "ScatterElements 'y' needs its indices"),
        ("CumSum(x, i)", "needs an axis"),
    ],
)
def test_a_bad_index_is_blamed_on_its_operator(call, blamed):
    model = onnx_text("(float[3] x, int64[1] i) => (float[] y) <float[1] u = {7}>", f"y = {call}")
    compiled = assert_as_onnx_runtime(model, x=normal(3), i=np.array([-1]))
    with pytest.raises(apollo_tvm.InputError, match=f"{blamed} .*; input 'i' holds 3"):
        compiled(normal(3), np.array([3]))


def test_shifting_past_the_width_loses_every_bit():
    model = onnx_text(
        "(uint32[5] x, uint32[5] n) => (uint32[5] l, uint32[5] r)",
        'l = BitShift<direction = "LEFT">(x, n) r = BitShift<direction = "RIGHT">(x, n)',
    )
    x, places = np.full(5, 2**31 + 1, np.uint32), np.array([0, 31, 32, 33, 2**32 - 1], np.uint32)
    np.testing.assert_array_equal(apollo_tvm.compile(model)(x, places), [x << places, x >> places])


def test_functions_without_end_are_refused():
    recursive = with_functions("(float x) => (float y) { y = my.F(x) }", "F (x) => (y) { y = my.F(x) }")
    with pytest.raises(apollo_tvm.ModelError, match="call themselves"):
        to_relax(recursive)
