"""Where ONNX's text is silent, or exporters rely on something else, we give what ONNX Runtime gives."""

import numpy as np
import pytest

import apollo_tvm
from devtools.fuzz import seeded
from devtools.fuzz.contrib_nodes import CONTRIB_NODES
from devtools.fuzz.findings import REFUSED, RIGHT
from devtools.fuzz.half_programs import HalfCase
from devtools.fuzz.node_trial import NodeCase, by_onnx_runtime, difference_of
from devtools.fuzz.onnx_text import model_of
from tests.helpers import as_tuple, normal, onnx_text


def assert_same(model, *calls, slack=0, **options):
    compiled = apollo_tvm.compile(model, **options)
    for call in calls:
        feed = {each.name: np.asarray(x) for each, x in zip(model.graph.input, call, strict=False)}
        assert not difference_of(as_tuple(compiled(**feed)), by_onnx_runtime(model, feed), slack)


@pytest.mark.parametrize("operator", CONTRIB_NODES)
def test_each_operator_of_its_own_with_random_attributes(operator):
    verdicts = (NodeCase(operator, seed).attempt() for seed in range(1, 5))
    assert next(each for each in verdicts if "fixing the open dimensions" not in str(each)) == RIGHT


@pytest.mark.parametrize(("kind", "seed"), [(kind, n) for kind in ("state", "half") for n in range(5)])
def test_random_programs(kind, seed):
    assert seeded.case_of(kind, seed).attempt() == RIGHT


def test_a_mask_may_give_starts_as_well_as_ends():
    body = "y = com.microsoft.Attention<num_heads=2>(x, w, c, m)"
    model = model_of("(float[b,5,8] x, int32[n] m) => (float[] y)", body, w=normal(8, 24), c=normal(24))
    assert_same(model, [normal(2, 5, 8), np.int32([5, 4, 2, 0])], [normal(2, 5, 8), np.int32([5, 3])])
    with pytest.raises(apollo_tvm.InputError, match="one or two numbers for each sample"):
        apollo_tvm.compile(model)(normal(2, 5, 8), np.int32([5, 4, 2]))


def test_causal_attention_of_unequal_lengths():
    body = "y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)"
    model = model_of("(float[1,s,16] q, float[1,t,16] k) => (float[] y)", body)
    assert_same(model, *([normal(1, s, 16), normal(1, t, 16)] for s, t in [(4, 4), (1, 6), (3, 6), (6, 3)]))


def test_grouped_attention_borrows_a_cache_and_skips_its_unused_rows():
    signature = (
        "(float[1,s,32] q, float[1,n,16] k, float[1,2,t,8] old, int32[1] last, int32 all) => (float[] y)"
    )
    body = """y, a, b = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>
        (q, k, k, old, old, last, all)"""
    cache = normal(1, 2, 9, 8)
    cache[:, :, 6:] = np.nan
    calls = (
        [normal(1, s, 32), normal(1, n, 16), cache, np.int32([5]), np.int32(6)]
        for s, n in [(6, 0), (1, 0), (2, 2)]
    )
    assert_same(model_of(signature, body), *calls)


def test_branches_keep_the_lengths_that_they_share():
    sides = """then_branch = a () => (float[] u) { u = Concat<axis=1>(x, x) },
        else_branch = b () => (float[] v) { v = Neg(x) }"""
    body = f"r = If(c) <{sides}> y = com.microsoft.MultiHeadAttention<num_heads=2>(r, r, r)"
    model = model_of("(float[1,2,8] x, bool c) => (float[] y)", body)
    assert_same(model, [normal(1, 2, 8), True], [normal(1, 2, 8), False])


@pytest.mark.parametrize("shape", ["", "[1]"])
@pytest.mark.parametrize("count", ["n", "nine"])
def test_a_loop_ends_at_a_break(shape, count):
    step = f"""f (int64{shape} i, bool{shape} c, float a) => (bool d, float p, int64[] r)
        {{ p = Add(a, a) r = Identity(i) d = Less(p, ten) }}"""
    body = f'y, z = Loop({count}, "", x) <body = {step}>'
    model = model_of("(float x, int64 n) => (float[] y, int64[] z)", body, ten=np.float32(10), nine=9)
    assert_same(model, [np.float32(1), 20], [np.float32(1), 2])


@pytest.mark.parametrize("count", ["n", "three"])
def test_seeded_noise_is_new_in_each_step_and_call_but_the_same_in_each_model(count):
    step = """f (int64 i, bool c) => (bool d, float[8] r)
        { d = Identity(c) r = RandomNormal<shape=[8], seed=1.0>() }"""
    source = model_of("(int64 n) => (float[] y)", f'y = Loop({count}, "") <body = {step}>', three=3)
    first, second = (np.concatenate([model(3), model(3)]) for model in map(apollo_tvm.compile, [source] * 2))
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(first, second)


BOXES = np.float32([[0, -1, -3, 5, 5], [0, 1, 1, 9, 13], [0, 5, 3, 13, 9]])
SMALL = {
    "the mean of nothing": ("float[2,n] x", "y = ReduceMean(x, last)", [normal(2, 0)], [normal(2, 3)]),
    "a length of 0 in a shape": (
        "float[a,3,b] x",
        "n = Shape<start=2>(x) s = Concat<axis=0>(n, last) y = Reshape(x, s)",
        [normal(2, 3, 4)],
        [normal(2, 3, 0)],
    ),
    "a reflected row": (
        "float[1,1,1,4] x, float[1,2,2,2] grid",
        'y = GridSample<padding_mode="reflection", align_corners=1>(x, grid)',
        [normal(1, 1, 1, 4), normal(1, 2, 2, 2)],
    ),
    "corners at a half": (
        "float[1,1,8,8] x, float[3,5] boxes",
        "y = MaxRoiPool<pooled_shape=[2,2], spatial_scale=0.5>(x, boxes)",
        [normal(1, 1, 8, 8), BOXES],
    ),
    "values as they first occur": (
        "float[6] x",
        "y, i, n = com.microsoft.Unique(x)",
        [np.float32([2, 1, 1, 3, 4, 3])],
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_corner(name):
    inputs, body, *calls = SMALL[name]
    assert_same(model_of(f"({inputs}) => (float[] y)", body, last=[-1]), *calls)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("Conv<dilations=[-3,-3]>(x, w)", "dilations must be at least 1"),
        ("com.microsoft.FusedConv<pads=[-3,-3,-3,-3]>(x, w)", "pads must be at least 0"),
        ("ConvTranspose<strides=[1]>(x, w)", "strides has 1 numbers"),
        ("Conv<dilations=[4,4]>(x, w)", "its result would have the shape"),
        ('MaxPool<kernel_shape=[2,2], auto_pad="SAME">(x)', "auto_pad must be one of"),
        ("SimplifiedLayerNormalization<axis=7>(x, w)", "axis 7 lies outside"),
        ("Softmax<axes=[1]>(x)", "no attribute 'axes'"),
        ("LeakyRelu<alpha=[1]>(x)", "alpha must be of type FLOAT"),
        ("com.microsoft.FusedMatMul<transposed=1>(x, x)", "transposed is not supported"),
        ("BiasGelu(x, x)", "operator is not supported"),
        ("com.microsoft.Relu(x)", "operator is not supported"),
    ],
)
def test_a_malformed_node_is_refused_by_name(node, words):
    model = model_of("(float[1,2,5,5] x) => (float[] y)", f"y = {node}", w=normal(2, 2, 3, 3))
    with pytest.raises(apollo_tvm.ModelError, match=f"'y'.*{words}"):
        apollo_tvm.compile(model)


@pytest.mark.parametrize("seed", range(0, 600, 41))
def test_a_spoilt_attribute_is_refused_or_followed(seed):
    assert seeded.case_of("malformed", seed).attempt() in (REFUSED, RIGHT, "untested")


@pytest.mark.parametrize("body", ["y = Div(a, b)", "y = Mod(a, b)", "c = Div(two, zero) y = Add(a, c)"])
def test_an_integer_divided_by_zero_is_an_error(body):
    numbers = {"two": np.int32(2), "zero": np.int32(0)}
    model = apollo_tvm.compile(model_of("(int32[n] a, int32[n] b) => (int32[] y)", body, **numbers))
    with pytest.raises(apollo_tvm.InputError, match="divided by zero"):
        model([7, 8, 9], [1, 0, 2])
    if "zero" not in body:  # the idle lanes of a vector hold zeros
        assert model([7, 8, 9], [2, 4, 5]).tolist() == ([3, 2, 1] if "Div" in body else [1, 0, 4])


@pytest.mark.parametrize("masked", [np.finfo("f").min, -np.inf, np.inf, np.nan])
def test_winograd_gives_what_the_direct_sum_does_beside_huge_values(masked):
    weights, x = np.abs(normal(35, 32, 3, 3)) / 512, normal(2, 32, 13, 15)
    model = model_of("(float[b,32,13,15] x) => (float[] y)", "y = Conv<pads=[1,0,1,2]>(x, w)", w=weights)
    x[1, 3, 2:7, 9:] = masked
    assert_same(model, [x])
    assert any(
        "differences" in op.name
        for kernel in apollo_tvm.compile(model).plan.kernels
        for op in kernel.operators
    )


def test_only_learned_weights_are_narrowed():
    angles = np.float32(np.arange(512)[:, None] * 1e4 ** (-np.arange(32) / 32))
    bank = np.float32(np.maximum(1 - np.abs(np.arange(64)[:, None] - 0.9 * np.arange(70)) / 1.7, 0))
    body = """r = com.microsoft.RotaryEmbedding(x, p, c, s) y = MatMul(r, bank)
        flat = Reshape(x, column) z = STFT(flat, step, window)"""
    tables = {"c": np.cos(angles), "s": np.sin(angles), "bank": bank, "window": np.float32(np.hanning(128))}
    signature = "(float[1,2,5,64] x, int64[1,5] p) => (float[] y, float[] z)"
    model = model_of(signature, body, column=[1, -1, 1], step=64, **tables)
    assert_same(model, [normal(1, 2, 5, 64), [[0, 1, 2, 100, 500]]], weights="int4", slack=1e-3)


@pytest.mark.parametrize(
    ("arithmetic", "way"),
    [
        ("c = ReduceMean(a, last) b = Sub(a, c)", "b = Gather<axis=1>(a, every)"),
        ("b = MatMul(a, w)", "c = Cast<to=1>(a) b = Cast<to=10>(c)"),
    ],
    ids=["repeated in each reader", "widened and narrowed again"],
)
def test_a_half_value_has_one_rounding(arithmetic, way):
    ways = ("c = Transpose(a) b = Transpose(c)",), (way,)
    assert (
        HalfCase((arithmetic,), ways, "m = ReduceMax(q, last) y = Sub(m, p)", 131, False).attempt() == RIGHT
    )


def test_sampling_a_half_image_gives_halves():
    model = onnx_text(
        "(float16[1, 2, 5, 4] x, float16[1, 3, 2, 2] at) => (float16[] y)", "y = GridSample(x, at)"
    )
    assert_same(model, (normal(1, 2, 5, 4, dtype=np.float16), normal(1, 3, 2, 2, dtype=np.float16)))
