"""Layers that once fell off a cliff, mostly at open sizes: their results, and the plans that mend them."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm

import apollo_tvm
from apollo_tvm.errors import InputError
from tests.frontend.test_onnx_operators import assert_as_onnx_runtime
from tests.helpers import normal, onnx_text


def layer(shape, body, **weights):
    """Weights are given as shapes, or as arrays of their own."""
    model = onnx_text(f"(float[{shape}] x) => (float[] y)", body)
    for n, (name, each) in enumerate(weights.items()):
        array = each if isinstance(each, np.ndarray) else normal(*each, seed=n + 1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def checked(model, *shapes):
    compiled = apollo_tvm.compile(model)
    for shape in shapes:
        assert_as_onnx_runtime(model, compiled, x=normal(*shape))
    return compiled


def stages(compiled):
    return [stage for kernel in compiled.plan.kernels for stage in kernel.stages]


def test_an_einsum_of_three_operands_is_two_products():
    model = layer("b, t, 8", 'y = Einsum<equation = "bxi,oij,byj->bxyo">(x, w, x)', w=(3, 8, 8))
    assert [each.space.count("<") for each in stages(checked(model, (1, 1, 8), (2, 7, 8)))] == [5, 5]


def test_a_convolution_with_one_output_channel_is_not_split():
    body = "h = Conv(x, a) r = Relu(h) y = Conv<pads = [1, 1, 1, 1]>(r, b)"
    model = layer("n, 3, h, w", body, a=(24, 3, 1, 1), b=(1, 24, 3, 3))
    compiled = checked(model, (1, 3, 1, 1), (2, 3, 5, 37))
    (last,) = (each for each in stages(compiled) if each.form == "x-reduce")
    assert "partial" not in last.mdh
    assert re.search(r"constant: \([^)]*\) ↦ \(0, i4, i5, i6\)", last.mdh)


@pytest.mark.parametrize("filters", [(8, 1, 3, 3), (12, 2, 3, 3), (8, 16, 3, 3)], ids=str)
def test_groups_on_an_image_of_open_size(filters):
    model = layer(f"n, {4 * filters[1]}, h, w", "y = Conv<pads = [1, 1, 1, 1], group = 4>(x, f)", f=filters)
    checked(model, (1, 4 * filters[1], 1, 1), (2, 4 * filters[1], 5, 37))


@pytest.mark.parametrize(
    "window",
    [
        "Conv<pads = [5, 4, 5, 4], group = 20>(r, b)",
        "MaxPool<kernel_shape = [13, 9], pads = [6, 4, 6, 4]>(r)",
        "AveragePool<kernel_shape = [1, 25], pads = [0, 12, 0, 12]>(r)",
    ],
)
def test_large_windows_have_a_fixed_number_of_taps(window):
    body = f"h = Conv(x, a) r = Relu(h) y = {window}"
    compiled = checked(
        layer("n, 3, h, w", body, a=(20, 3, 1, 1), b=(20, 1, 11, 9)), (1, 3, 1, 2), (2, 3, 14, 31)
    )
    assert not any("min(" in each.space for each in stages(compiled))


def test_an_open_batch_shares_one_reading_of_a_large_weight():
    body = "m = ReduceMean<keepdims = 0>(x, axes) y = MatMul(m, w)"
    model = layer("b, t, 200", body, axes=np.array([1]), w=(200, 170))
    compiled = checked(model, *((batch, 2, 200) for batch in (1, 2, 5, 10, 53)))
    assert any("24 of b" in kernel.tile for kernel in compiled.plan.kernels)


UNSHUFFLE = """
    h = Conv(x, a)
    rows = Shape<start = 3>(h)
    split = Concat<axis = 0>(front, rows)
    parts = Reshape(h, split)
    y = Transpose<perm = [0, 1, 3, 2, 4]>(parts)"""


def test_a_length_that_is_cut_into_whole_parts_needs_no_division():
    compiled = checked(
        layer("n, 3, h, w", UNSHUFFLE, a=(16, 3, 1, 1), front=np.array([0, 0, -1, 4])), (2, 3, 8, 5)
    )
    assert not any(re.search(r"\bi\d+[^(),]*\)?//", each.mdh) for each in stages(compiled))
    with pytest.raises(InputError, match="Reshape .* needs"):
        compiled(normal(2, 3, 9, 5))


def test_a_traced_length_in_a_reshape_fixes_that_dimension():
    body = "r = Reshape(x, traced) y = MatMul(r, w)"
    compiled = checked(layer("t, 8", body, traced=np.array([6, 2, 4]), w=(4, 3)), (6, 8))
    assert not any("t" in re.findall(r"[a-z]+", each.space) for each in stages(compiled))


def test_rows_that_are_shifted_by_their_position():
    body = """
        s = MatMul(x, x)
        padded = Pad(s, pads)
        t = Shape<start = 1>(x)
        turned = Concat<axis = 0>(rest, t)
        tall = Reshape(padded, turned)
        cut = Slice(tall, one, end)
        y = Softmax(cut)"""
    numbers = {"pads": [0, 1, 0, 0], "rest": [-1], "one": [1], "end": [2**62]}
    model = layer("t, t", body, **{name: np.array(each) for name, each in numbers.items()})
    (padding,) = (each for each in stages(checked(model, (1, 1), (19, 19))) if "select" in each.mdh)
    assert padding.space == "i1 < t, i2 < t + 1"


@pytest.mark.parametrize(
    ("image", "attributes"),
    [
        ((1, 1), "strides = [1, 1]"),
        ((1, 1), "strides = [2, 5], pads = [1, 0, 1, 1], output_padding = [1, 3]"),
        ((1, 5), "strides = [2, 1], pads = [0, 1, 2, 2], group = 2"),
        ((4, 5), "pads = [3, 0, 1, 1]"),
    ],
)
def test_a_transposed_convolution_of_one_position_or_without_a_stride(image, attributes):
    model = layer("n, 6, {}, {}".format(*image), f"y = ConvTranspose<{attributes}>(x, f)", f=(6, 5, 4, 3))
    checked(model, (3, 6, *image))


@pytest.mark.parametrize(
    "cpu", ["cpu", tvm.target.Target({"kind": "llvm", "mcpu": "x86-64-v2"})], ids=["native", "older"]
)
def test_sorting_lines_of_every_length(cpu):
    body = "k = Shape<start = 1>(x) values, places = TopK(x, k) y = Cast<to = 1>(places)"
    compiled = apollo_tvm.compile(layer("n, t", body), target=cpu)
    for length in (*range(1, 70), 255, 256, 257, 1000, 4099):
        x = normal(3, length, seed=length).round(1)
        np.testing.assert_array_equal(compiled(x), np.argsort(-x, stable=True))


def test_a_quantization_is_finished_before_its_product():
    body = """
        r = Tanh(x)
        q, scale, zero = DynamicQuantizeLinear(r)
        sums = MatMulInteger(q, w, zero)
        y = Cast<to = 1>(sums)"""
    compiled = apollo_tvm.compile(layer("t, 64", body, w=(normal(64, 48) * 20).astype(np.int8)))
    (product,) = (each for each in stages(compiled) if each.form == "contraction")
    assert "nearbyint" not in product.mdh


def test_an_open_batch_shares_one_reading_of_an_integer_weight():
    body = """m = ReduceMean<keepdims = 0>(x, axes) q, s, z = DynamicQuantizeLinear(m)
        p = MatMulInteger(q, w, z) y = Cast<to = 1>(p)"""
    model = layer("b, 1, 200", body, axes=np.array([1]), w=(normal(200, 170) * 15).astype("int8"))
    compiled = checked(model, *((batch, 1, 200) for batch in (1, 2, 5, 53)))
    assert any("24 of b" in kernel.tile for kernel in compiled.plan.kernels)


@pytest.mark.parametrize(
    ("axis", "groups", "taps", "in_integers"),
    [(None, 1, 4, True), (1, 1, 3, True), (1, 2, 2, True), (0, 1, 3, False), (0, 2, 4, False)],
)
def test_a_quantized_transposed_convolution_multiplies_no_stuffed_zero(axis, groups, taps, in_integers):
    body = f"""q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = {axis or 0}>(levels, scales)
        y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], group = {groups}>(d, w)"""
    levels = (normal(6, 5, taps, taps) * 15).astype("int8")
    scales = np.float32(0.5) ** np.arange(1, levels.shape[axis or 0] + 1, dtype="float32")
    numbers = {"step": np.array(1 / 32, "float32"), "zero": np.array(100, "uint8"), "levels": levels}
    model = layer("n, 6, h, w", body, scales=np.array(scales[0]) if axis is None else scales, **numbers)
    compiled = checked(model, (1, 6, 1, 2), (2, 6, 5, 19))
    operators = {each.op for kernel in compiled.plan.kernels for each in kernel.operators}
    assert any("interleave" in each for each in operators)
    products = [each.mdh for each in stages(compiled) if each.form == "contraction"]
    assert products and all("int32(x1) * int32(" in each for each in products) == in_integers


@pytest.mark.parametrize("step", [2, 3])
def test_interleaved_slices_are_joined_without_a_division(step):
    cuts = [f"s{n} = Slice(x, from{n}, end, axis, step)" for n in range(step)]
    body = " ".join(cuts) + f" all = Concat<axis = 1>({', '.join(f's{n}' for n in range(step))})"
    numbers = {"end": 2**62, "axis": 3, "step": step} | {f"from{n}": n for n in range(step)}
    numbers = {name: np.array([each]) for name, each in numbers.items()}
    model = layer("n, 3, h, w", body + " y = Conv(all, a)", a=(8, 3 * step, 1, 3), **numbers)
    compiled = checked(model, (1, 3, 1, 3 * step), (2, 3, 5, 37 * step))
    assert not any(re.search(r"\bi\d+[^(),]*\)?//", each.mdh) for each in stages(compiled))
    with pytest.raises(InputError, match="Concat 'all' needs"):
        compiled(normal(1, 3, 5, 13))


def test_a_half_precision_lstm_has_no_ragged_runs_of_gates():
    body = "h = Cast<to = 10>(x) all = LSTM<hidden_size = 256>(h, w, r) y = Cast<to = 1>(all)"
    w, r = ((normal(1, 1024, depth) / 16).astype("float16") for depth in (8, 256))
    model = layer("t, b, 8", body, w=w, r=r)
    compiled, x = apollo_tvm.compile(model), normal(3, 7, 8)
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(compiled(x), want, atol=2e-3)
    (loop,) = (kernel for kernel in compiled.plan.kernels if kernel.name.startswith("loop"))
    assert all(256 % int(length) == 0 for length in re.findall(r"(\d+) of 256", loop.tile))
