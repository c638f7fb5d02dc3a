"""The operators of published decoders, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import apollo_tvm
from tests.helpers import assert_close, normal

onnxruntime = pytest.importorskip("onnxruntime")

HEADS, GROUPS, DEPTH = 4, 2, 32
ANGLES = np.arange(40)[:, None] * 0.5 ** np.arange(DEPTH // 2)
TABLES = {"cos": np.cos(ANGLES).astype("f"), "sin": np.sin(ANGLES).astype("f")}
STATE = {"past_*": "present_*"}


def model_of(header, body, weights):
    text = f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g {header} {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, n) for n, x in weights.items() if n in body
    )
    return model


def attention(operands='x, "", ""', extras="", attributes=""):
    """As ONNX Runtime's model builder writes it, with the depth of the past left open."""
    past = f"float[b, {GROUPS}, p, d]"
    return model_of(
        f"(float[b, s, {(HEADS + 2 * GROUPS) * DEPTH}] x, int64[b, t] mask, {past} past_k, {past} past_v)"
        " => (float[] y, float[] present_k, float[] present_v)",
        f"""one = Constant<value_int = 1>()  axes = Constant<value_ints = [1]>()
        used = ReduceSum<keepdims = 0>(mask, axes)  last = Sub(used, one)  lasts = Cast<to = 6>(last)
        shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        widths = Constant<value_ints = [{HEADS * DEPTH}, {GROUPS * DEPTH}, {GROUPS * DEPTH}]>()
        features = Constant<value_ints = [2]>()  ends = Constant<value_ints = [1, 3]>()
        limit = Constant<value_float = 0.6>()
        reals = Cast<to = 1>(mask)  falling = CumSum(reals, one)  fronts = Constant<value_ints = [1, 2]>()
        rows = Unsqueeze(falling, fronts)  spread = ReduceMean<keepdims = 0>(x, features)
        columns = Unsqueeze(spread, ends)  bias = Mul(rows, columns)
        above = Greater(spread, limit)  places = Cast<to = 7>(above)
        q, k, v = Split<axis = 2>(x, widths)
        y, present_k, present_v = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {GROUPS} {attributes}>
            ({operands}, past_k, past_v, lasts, total {extras})""",
        TABLES | {"sinks": normal(HEADS)},
    )


def conversation(model, counts, batch=1, padding=0):
    """Each call's inputs, its past, and what ONNX Runtime gives. The last sample's prompt is padded."""
    session, total = onnxruntime.InferenceSession(model.SerializeToString()), 0
    past = [np.zeros((batch, GROUPS, 0, DEPTH), "f")] * 2
    for count in counts:
        total += count
        x, mask = normal(batch, count, (HEADS + 2 * GROUPS) * DEPTH) + total / 9, np.ones((batch, total), int)
        mask[-1, total - padding :] = 0
        y, *present = session.run(None, {"x": x, "mask": mask, "past_k": past[0], "past_v": past[1]})
        yield (x, mask), past, [y, *present]
        past = present


@pytest.mark.parametrize(
    "form",
    [
        {"extras": ", cos, sin", "attributes": ", do_rotary = 1, local_window_size = 3, softcap = 2.0"},
        {
            "operands": "q, k, v",
            "extras": ", cos, sin, places, bias, sinks",
            "attributes": ", do_rotary = 1, rotary_interleaved = 1, scale = 0.3",
        },
    ],
)
def test_attention_from_an_empty_past(form):
    model = apollo_tvm.compile(source := attention(**form))
    for inputs, past, expected in conversation(source, [5, 1, 3]):
        assert_close(model(*inputs, *past), expected, 1e-4)


@pytest.fixture(scope="module")
def decoder():
    source = attention(extras=", cos, sin", attributes=", do_rotary = 1")
    return source, apollo_tvm.compile(source, state=STATE)


@pytest.mark.parametrize(
    ("counts", "batch", "padding"), [([5, 1, 1, 3, 1], 1, 0), ([6, 1, 1], 3, 2), ([1, 1], 1, 0)]
)
def test_attention_with_state(decoder, counts, batch, padding):
    state = decoder[1].new_state(11)
    for inputs, _, expected in conversation(decoder[0], counts, batch, padding):
        y, *present = expected
        real = max(y.shape[1] - padding, 1)
        assert_close(state(*inputs)[:, :real], y[:, :real], 1e-4)
    used = slice(sum(counts) - padding)
    assert_close(
        tuple(each[:, :, used] for each in state.tensors().values()),
        [each[:, :, used] for each in present],
        1e-5,
    )


def test_a_step_has_a_plan_of_its_own_that_copies_no_cache(decoder):
    assert list(plans := decoder[1].plans) == ["x.shape[0] is 1 and x.shape[1] is 1", "any call"]
    operators = [each.op for kernel in next(iter(plans.values())).kernels for each in kernel.operators]
    assert operators.count("put") == 2 and not {"write", "copy"} & set(operators)


@pytest.mark.parametrize("mask", [[0] * 6, [1] * 9])
def test_a_mask_that_does_not_suit_the_past_is_refused(decoder, mask):
    state, (first, second) = decoder[1].new_state(), conversation(decoder[0], [5, 1])
    state(*first[0])
    with pytest.raises(
        apollo_tvm.InputError, match="needs seqlens_k to put its new positions after the past"
    ):
        state(second[0][0], [mask])
    assert_close(state(*second[0]), second[2][0], 1e-4)


def test_an_unknown_attribute_is_refused():
    with pytest.raises(apollo_tvm.ModelError, match="its kv_cache_bit_width is not supported"):
        apollo_tvm.compile(attention(attributes=", kv_cache_bit_width = 8"))


@pytest.mark.parametrize(
    ("shape", "places", "attributes"),
    [
        ((2, 3, 64), [[4, 0, 9], [1, 2, 3]], "interleaved = 1"),
        ((2, 2, 3, 48), [7], "num_heads = 2, rotary_embedding_dim = 32"),
    ],
)
def test_rotary_embedding(shape, places, attributes):
    inputs = {"x": normal(*shape), "at": np.array(places)}
    header = f"(float{list(shape)} x, int64{list(inputs['at'].shape)} at) => (float[] y)"
    model = model_of(header, f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)", TABLES)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    assert_close(apollo_tvm.compile(model)(**inputs), expected)


def test_a_step_reads_its_cache_without_a_division_and_needs_no_virtual_machine(decoder):
    step = decoder[1]._program.variants[0]
    assert not step.bytecode
    assert not [stage for kernel in step.plan.kernels for stage in kernel.stages if "//(max" in stage.mdh]


def test_a_cache_in_halves_is_near_and_refuses_what_it_cannot_hold(decoder):
    state = apollo_tvm.compile(decoder[0], state=STATE, state_dtype="float16").new_state(9)
    *calls, ((x, mask), _, last) = conversation(decoder[0], [5, 1, 2, 1])
    for inputs, _, expected in calls:
        assert_close(state(*inputs), expected[0], 2e-3)
    with pytest.raises(apollo_tvm.InputError, match="state_dtype='float16' cannot hold"):
        state(x * 1e6, mask)
    assert_close(state(x, mask), last[0], 2e-3)
    assert_close(tuple(state.tensors().values()), [each.astype("float16") for each in last[1:]], 1e-3)
