"""Clamping, wrapping and the broadcast of an open 1 mean what the source means, at every entry."""

import re

import numpy as np
import onnxruntime
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.frontend.ops.views import clamped_range
from devtools.fuzz.findings import RIGHT
from devtools.fuzz.open_programs import ENTRIES, OpenCase
from relay_passes.expr.evaluate import evaluate_index
from relay_passes.expr.index import Size, as_index
from relay_passes.expr.parse import parse_size
from tests.cuda.devices import emulated, needs_emulator
from tests.helpers import assert_close, normal, onnx_text, relax_module, through_pipeline

N, M = (tirx.Var(name, "int64") for name in "nm")
BOUNDS = st.integers(-9, 9).map(as_index) | st.sampled_from([2**63 - 1, -(2**63)]).map(as_index)
BOUNDS |= st.integers(-9, 3).map(lambda offset: Size(M).index + offset)


@settings(max_examples=300)
@given(BOUNDS, BOUNDS, st.sampled_from([-3, -1, 1, 2]))
def test_a_symbolic_slice_is_pythons_at_every_size(start, end, step):
    first, stride, count = clamped_range(start, end, step, Size(N).index, python=True)
    for n, m in np.ndindex(12, 12):
        at = (int(evaluate_index(each, {Size(N): n, Size(M): m})) for each in (start, end, first, count))
        low, high, begin, taken = at
        assert range(begin, begin + taken * stride, stride) == range(n)[low:high:step]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_match_numpy(entry, seed):
    case = OpenCase.drawn(seed, [entry])
    assert case.attempt() == RIGHT, case


def image(body, constants, shape="1, 2, h, w", opset=19):
    return onnx_text(f"(float[{shape}] x) => (float[] y) <{constants}>", body, opset)


TWICE = "float[4] s = {1, 1, 2, 2}"
IMAGES = {
    "same_pool": image(
        'y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [3, 2], strides = [2, 1]>(x)', TWICE
    ),
    "channels_last": image('y = Resize<mode = "linear">(x, , s)', "float[4] s = {1, 2, 2, 1}", "1, h, w, 2"),
    "fraction": image('y = Resize<mode = "cubic">(x, , s)', "float[4] s = {1, 1, 0.5, 0.7}"),
    "opset_10": image('y = Resize<mode = "linear">(x, s)', TWICE, opset=10),
    "two_axes": image('y = Resize<mode = "linear", axes = [2, 3]>(x, , s)', "float[2] s = {2, 3}"),
    "to_a_size": image(
        's = Shape(x) t = Add(s, more) y = Resize<mode = "linear">(x, , , t)', "int64[4] more = {0, 0, 3, 1}"
    ),
}


@pytest.mark.parametrize("name", IMAGES)
def test_one_compile_serves_every_image_size(name):
    model, session = (
        apollo_tvm.compile(IMAGES[name]),
        onnxruntime.InferenceSession(IMAGES[name].SerializeToString()),
    )
    for sides in ((8, 6), (7, 10)):
        x = normal(1, *sides, 2) if name == "channels_last" else normal(1, 2, *sides)
        assert_close(model(x), session.run(None, {"x": x}))
    assert {kernel.name for kernel in model.plan.fallbacks} <= {"tensor_to_shape"}


def test_a_branch_may_squeeze_an_open_axis_and_its_result_be_used():
    model = apollo_tvm.compile(
        onnx_text(
            "(float[n, 4] x) => (float[] y) <int64[1] one = {1}, int64[1] first = {0}, int64[1] flat = {-1}>",
            "n = Shape<end = 1>(x) single = Equal(n, one) z = If(single) <"
            "then_branch = t () => (float[] a) { a = Squeeze(x, first) }, "
            "else_branch = e () => (float[] b) { b = Reshape(x, flat) }> y = Neg(z)",
        )
    )
    for n in (1, 3):
        assert_close(model(normal(n, 4)), -normal(n, 4).ravel())


def masked_attention(mask="c, 1, u"):
    return onnx_text(
        f"(float[b, s, 16] q, float[b, 16, t] k, float[b, t, 16] v, float[{mask}] mask) => (float[] y)",
        "a = MatMul(q, k) m = Add(a, mask) p = Softmax(m) o = MatMul(p, v) h = Shape(q) y = Reshape(o, h)",
    )


@pytest.mark.parametrize("build", [apollo_tvm.compile, pytest.param(emulated, marks=needs_emulator)])
def test_a_mask_of_other_names_is_broadcast_and_still_fuses(build):
    model = build(masked_attention())
    session = onnxruntime.InferenceSession(masked_attention().SerializeToString())
    for c, u in ((2, 19), (1, 19), (2, 1)):
        inputs = {
            "q": normal(2, 5, 16),
            "k": normal(2, 16, 19),
            "v": normal(2, 19, 16),
            "mask": normal(c, 1, u),
        }
        assert_close(model(**inputs), session.run(None, inputs))
    products = [k for k in model.plan.kernels if any(each.op == "matmul" for each in k.operators)]
    assert len(products) == len(build(masked_attention("b, 1, t")).plan.kernels)


@pytest.mark.parametrize(
    ("graph", "good", "bad", "needs"),
    [
        (lambda _, x: R.reshape(R.exp(x), (2, 2)), 4, 5, "reshape .* needs n == 4"),
        (lambda _, x: R.strided_slice(x, [0], [2], [N - 2], assume_inbound=True), 6, 3, "needs 0 <= n - 4"),
        (lambda _, x: R.add(x, relax.const(normal(3))), 1, 2, "broadcasting needs n to be 1 or 3"),
    ],
)
def test_the_pipeline_checks_what_its_kernels_take_for_granted(graph, good, bad, needs):
    main = through_pipeline(relax_module(graph, (N,)))["main"]
    assert np.isfinite(main(tvm.runtime.tensor(normal(good))).numpy()).all()
    with pytest.raises(apollo_tvm.InputError, match=needs):
        main(tvm.runtime.tensor(normal(bad)))


@pytest.mark.parametrize("assume_inbound", [False, True])
def test_the_pipeline_counts_a_negative_bound_from_the_end(assume_inbound):
    module = relax_module(lambda _, x: R.strided_slice(x, [0], [-8], [-1], None, assume_inbound), (N,))
    main = through_pipeline(module)["main"]
    for x in map(normal, (5, 12)):
        assert_close(main(tvm.runtime.tensor(x)).numpy(), x[-8:-1])


def test_a_length_may_be_divided_by_a_size_that_is_zero():
    model = onnx_text(
        "(float[n] x, float[m] z) => (float[] y) <int64[1] rest = {-1}>",
        "s = Shape(z) t = Concat<axis = 0>(s, rest) y = Reshape<allowzero = 1>(x, t)",
    )
    assert apollo_tvm.compile(model)(normal(0), normal(0)).size == 0


FROM_SHAPES = {
    "a_filter": (
        "(float[1, 1, n] x, float[1, 1, m] z)",
        'y = Conv<auto_pad = "SAME_UPPER", kernel_shape = [3]>(x, z)',
        [(1, 1, 9), (1, 1, 3)],
    ),
    "top_k": ("(float[n] x, float[m] z)", "k = Shape(z) y, i = TopK(x, k)", [(5,), (2,)]),
    "the_rest_takes_up_a_broadcast": (
        "(float[n, 4] x, float[m, 4] z)",
        "a = Add(x, z) s = Shape<end = 1>(x) r = Constant<value = int64[1] {-1}>() "
        "t = Concat<axis = 0>(s, r) y = Reshape(a, t)",
        [(1, 4), (3, 4)],
    ),
}


@pytest.mark.parametrize("name", FROM_SHAPES)
def test_an_open_length_is_never_taken_for_a_typical_one(name):
    inputs, body, shapes = FROM_SHAPES[name]
    model = onnx_text(f"{inputs} => (float[] y)", body)
    feed = {name: normal(*shape) for name, shape in zip("xz", shapes, strict=True)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_close(apollo_tvm.compile(model)(**feed), expected)


@pytest.mark.parametrize("other", ["0", "m"])
def test_an_open_one_is_broadcast_to_an_empty_axis(other):
    model = apollo_tvm.compile(
        onnx_text(f"(float[2, n] x, float[2, {other}] z) => (float[] y)", "y = Add(x, z)")
    )
    assert [model(normal(2, n), normal(2, 0)).shape for n in (0, 1)] == [(2, 0)] * 2
    with pytest.raises(apollo_tvm.InputError, match="broadcasting"):
        model(normal(2, 3), normal(2, 0))


@pytest.mark.parametrize("operator", ["ScatterND", "ScatterElements"])
def test_a_scatter_with_an_unknown_reduction_is_refused_by_name(operator):
    signature = "(float[n, 1] x, int64[n, 1] i) => (float[] y)"
    with pytest.raises(apollo_tvm.ModelError, match=f"{operator} 'y'.*a reduction other than"):
        apollo_tvm.compile(onnx_text(signature, f'y = {operator}<reduction = "mean">(x, i, x)'))


def test_a_length_may_be_divided_by_one_whose_formula_can_be_negative():
    quotient = parse_size(N * 12 // (M // 80 - 3))
    assert evaluate_index(quotient, {Size(N): 5, Size(M): 640}) == 12


@pytest.mark.slow
def test_a_speech_encoder_takes_strides_after_strides_of_an_open_length():
    import torch
    import transformers

    config = transformers.Wav2Vec2Config(num_hidden_layers=1, conv_dim=(32,) * 7, intermediate_size=64)
    encoder = transformers.Wav2Vec2Model(config).eval().requires_grad_(False)
    axes = dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)
    program = torch.export.export(encoder, (torch.zeros(2, 16000),), dynamic_shapes=[axes])
    x = normal(3, 7919)
    assert_close(
        apollo_tvm.compile(program, measure=False)(x)[0], encoder(torch.from_numpy(x))[0].numpy(), 1e-4
    )


@pytest.mark.parametrize("shape", ["n, 3, 7, 5", "n, 3, h, w"])
@pytest.mark.parametrize("pool", ["AveragePool<count_include_pad = 1,", "AveragePool<", "MaxPool<"])
def test_a_window_that_is_larger_than_its_image_visits_only_the_image(pool, shape):
    body = (
        f"y = {pool} kernel_shape = [999, 999], strides = [999, 999], pads = [2, 0, 1, 0], ceil_mode = 1>(x)"
    )
    source, x = onnx_text(f"(float[{shape}] x) => (float[] y)", body), normal(2, 3, 7, 5)
    model = apollo_tvm.compile(source)
    assert_close(model(x), onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x}))
    spaces = [stage.space for kernel in model.plan.kernels for stage in kernel.stages]
    assert not [space for space in spaces if re.search(r"< 99\d\b", space)]
