"""Resizing, padding, indexing and arithmetic on sizes arrive as operators that fuse."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import apollo_tvm
from tests.helpers import assert_close, normal, onnx_text
from tests.interface.test_onnx import assert_as_onnx_runtime


def many(inputs, constants, expressions, before="", opset=19):
    """One graph with a result for each expression."""
    outputs = ", ".join(f"float[] y{n}" for n in range(len(expressions)))
    body = " ".join(f"y{n} = {expression}" for n, expression in enumerate(expressions))
    return onnx_text(f"({inputs}) => ({outputs}) <{constants}>", f"{before} {body}", opset)


def check(model, *shapes):
    compiled = apollo_tvm.compile(model)
    assert [kernel.name for kernel in compiled.plan.fallbacks] == []
    for shape in shapes:
        assert_as_onnx_runtime(model, compiled, x=normal(*shape))
    return compiled


MAPPINGS = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
ROUNDINGS = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
RESIZES = {
    "nearest": [f'nearest_mode = "{r}", coordinate_transformation_mode = "asymmetric"' for r in ROUNDINGS],
    "linear": [*(f'coordinate_transformation_mode = "{m}"' for m in MAPPINGS), "antialias = 1"],
    "cubic": ["cubic_coeff_a = -0.75", "cubic_coeff_a = -0.5, exclude_outside = 1"],
}


@pytest.mark.parametrize("mode", RESIZES)
def test_resize_by_scales_and_to_sizes(mode):
    cases = itertools.product(RESIZES[mode], ("scales", '"", sizes'))
    resizes = [f'Resize<mode = "{mode}", {attrs}>(x, "", {target})' for attrs, target in cases]
    constants = "float[4] scales = {1, 1, 2, 0.7}, int64[4] sizes = {1, 2, 3, 13}"
    check(many("float[1, 2, 5, 8] x", constants, resizes), (1, 2, 5, 8))


def test_doubling_an_image_of_any_size():
    check(many("float[n, 2, h, w] x", "float[4] s = {1, 1, 2, 3}", ['Resize(x, "", s)']), (2, 2, 3, 5))


@pytest.mark.parametrize("shape", ["4, 6", "n, m"])
def test_every_padding_mode(shape):
    pads = [f'Pad<mode = "{mode}">(x, widths)' for mode in ("constant", "edge", "reflect", "wrap")]
    constants = "int64[4] widths = {1, 3, 2, 0}, int64[2] cut = {-1, 2}, float v = {7}, int64[1] last = {-1}"
    check(many(f"float[{shape}] x", constants, [*pads, "Pad(x, cut, v, last)"]), (4, 6))


def test_indexing_and_splitting():
    constants = "int64[3, 2] i = {0, 1, -1, 2, 1, -3}, int64[2] parts = {1, 5}, int64 one = {1}"
    results = [
        "GatherND(x, i)",
        "Tile(a, parts)",
        "CumSum(b, one)",
        "Neg(d)",
        "GatherElements<axis = 1>(x, i)",
    ]
    splits = "a, b = Split<axis = 1>(x, parts) c, d = Split<num_outputs = 2>(x)"
    check(many("float[3, 6] x", constants, results, splits), (3, 6))


def test_arithmetic_on_symbolic_sizes_leaves_nothing_to_run():
    constants = (
        "int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] two = {2}, int64[1] rest = {-1}"
    )
    sizes = """
        s = Shape(x) b = Gather(s, zero) n = Gather(s, one) b1 = Unsqueeze(b, first) n1 = Unsqueeze(n, first)
        heads = Concat<axis = 0>(b1, rest, two) half = Div(n1, two) end = Add(n, one)
        wanted = Concat<axis = 0>(b1, rest) open = Equal(wanted, rest) size = Shape(wanted)
        ones = ConstantOfShape<value = int64[1] {1}>(size) full = Where(open, ones, wanted)
        r = Range(one, end, one) positions = Cast<to = 1>(r)
        count = Cast<to = 1>(n) axis = Unsqueeze(one, first)
    """
    results = ["Reshape(x, heads)", "Expand(positions, full)", "Slice(x, half, n1, axis)", "Div(x, count)"]
    model = many("float[b, n, 4] x", constants, [*results, "ConstantOfShape(s)"], sizes)
    compiled = check(model, (1, 1, 4), (3, 7, 4))
    assert len(compiled.plan.kernels) <= 5


def test_a_branch_on_a_fixed_length_is_decided_at_once():
    test = "s = Shape(x) n = Gather(s, one) c = Equal(n, one)"
    branches = (
        "If(c) <then_branch = t () => (float[] p) <int64[1] axes = {1}> { p = Squeeze(x, axes) }, "
        "else_branch = e () => (float[] q) { q = Exp(x) }>"
    )
    for length in (1, 3):
        model = many(f"float[n, {length}] x", "int64 one = {1}", [branches], test)
        compiled, x = check(model), normal(2, length)
        assert len(compiled.plan.kernels) == 1
        assert_close(compiled(x), x[:, 0] if length == 1 else np.exp(x))


def test_parts_longer_than_the_whole_are_refused():
    model = many("float[3] x", "int64[2] parts = {5, 1}", ["Neg(a)"], "a, b = Split(x, parts)")
    with pytest.raises(apollo_tvm.ModelError, match="Split 'a' needs 6 == 3"):
        apollo_tvm.compile(model)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    name = np.dtype(dtype).name
    model = onnx_text(
        f"({name}[1, 1, 4096] x, {name}[1, 1, 4096] w) => ({name}[] m, {name}[] c, {name}[] a, {name}[] s)",
        "t = Transpose<perm = [0, 2, 1]>(w) m = MatMul(x, t) c = Conv(x, w) a = GlobalAveragePool(x) "
        "s = Softmax(x)",
        opset=22,
    )
    ones = np.ones((1, 1, 4096), dtype)
    results = apollo_tvm.compile(model)(ones, ones)
    assert {result.dtype for result in results} == {ones.dtype}
    assert_close(results, [[[[4096]]], [[[4096]]], [[[1]]], np.full(ones.shape, 2.0**-12)], 1e-6)


def test_functions_of_bfloat16():
    x = np.array([1.5, -2, np.nan, np.inf], ml_dtypes.bfloat16)
    functions = {"IsNaN": np.isnan, "IsInf": np.isinf, "Ceil": np.ceil, "Abs": np.abs, "Tanh": np.tanh}
    results = [*(f"{name}(x)" for name in functions), "Pow(x, three)"]
    model, wide = many("bfloat16[4] x", "int64 three = {3}", results, opset=22), x.astype(float)
    assert_close(
        apollo_tvm.compile(model)(x), [*(f(wide).astype(x.dtype) for f in functions.values()), wide**3]
    )
