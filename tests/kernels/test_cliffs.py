"""Graphs that need a schedule of their own to be fast: each is right, and has the plan for it."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.targets import target_of
from apollo_tvm.tuning.tuner import sites_of
from devtools.fuzz.trial import older_cpu
from devtools.sweep import ROWS, Row
from tests.helpers import assert_close, tiny_tiles

SMALL = [
    Row("weaves", "t = Transpose <perm = [0,2,1]> (x) y = Add(t, B)", "x:2x3x45 B:3"),
    Row("shuffles", 'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x)', "x:1x8x5x19"),
    Row("bytes", "y = Add(a, b)", "a:i8:3x77 b:i8:77"),
    Row("divides", "y = Div(a, b) y2 = Mod(a, b)", "a:i32:3x77 b:i32:77"),
    Row("strides", "y = MaxPool <kernel_shape = [2,3], strides = [2,3]> (x)", "x:1x2x6x50"),
    Row("many taps", "y = Conv <pads = [2,3,2,3], group = 3> (x, W)", "x:2x3x9x21 W:3x1x5x7"),
    Row("many maxima", "y = MaxPool <kernel_shape = [5,5], pads = [2,2,2,2]> (x)", "x:1x3x6x19"),
    Row("short runs", "y = Conv <strides = [2,2]> (x, W)", "x:1x3x21x21 W:20x3x7x7"),
    Row("runs in passes", "y = Conv(x, W)", "x:1x80x5x5 W:35x80x3x3"),
    Row("streams", "y = MatMul(a, b)", "a:3x70 b:70x1100"),
    Row("doubles", "y = MatMul(a, W) y2 = MatMul(a, b)", "a:f64:50x30 W:f64:30x21 b:f64:30x21"),
    Row("blocks", "m = Gemm <transA = 1> (a, b) y = Softplus(m)", "a:600x70 b:600x150"),
    Row("keeps", "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)", "q:3x200x16 k:3x16x150 v:3x150x20"),
]


def expected(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


@pytest.mark.parametrize("row", SMALL, ids=lambda row: row.name)
def test_is_right_with_sixteen_registers_and_on_ragged_tiles(row):
    model, inputs = row.made()
    want = expected(model, inputs)
    assert_close(apollo_tvm.compile(model, target=older_cpu("haswell"))(**inputs), want)
    with tiny_tiles():
        assert_close(apollo_tvm.compile(model)(**inputs), want)


def test_every_row_of_the_sweep_is_a_valid_model():
    assert len({row.name for row in ROWS if row.made()[0].graph.output}) == len(ROWS) > 100


@settings(max_examples=20)
@given(
    axes=st.lists(
        st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2), st.integers(0, 2)),
        min_size=1,
        max_size=2,
    ),
    groups=st.integers(1, 2),
    longer=st.booleans(),
)
def test_a_transposed_convolution_multiplies_no_stuffed_zero(axes, groups, longer):
    taps, strides, before, after = map(list, zip(*axes, strict=True))
    extra = [(stride - 1) * longer for stride in strides]
    attributes = f"strides = {strides}, pads = {before + after}, output_padding = {extra}, group = {groups}"
    image, window = "x".join(["6"] * len(axes)), "x".join(map(str, taps))
    model, inputs = Row(
        "", f"y = ConvTranspose <{attributes}> (x, W)", f"x:2x4x{image} W:4x3x{window}"
    ).made()
    inputs["x"].flat[9] = np.inf  # a tap of 0 would spread it as NaN
    compiled = apollo_tvm.compile(model)
    assert_close(compiled(**inputs), expected(model, inputs))
    operators = [operator.op for kernel in compiled.plan.kernels for operator in kernel.operators]
    assert any("interleave" in op for op in operators)


def test_no_tile_packs_its_weights_again():
    """An intermediate's view in a tile loses the axes that are cut, which must not make them columns."""
    body = "a = Conv <pads = [1,1,1,1]> (x, U) b = Relu(a) y = Conv(b, V)"
    target = target_of("cpu")
    *_, site = sites = sites_of(
        to_relax(Row("", body, "x:1x21x6x6 U:21x21x3x3 V:37x21x1x1").made()[0])[0], target, Options()
    )
    stages = [stage for each in sites for stage in each.stages if stage.mdh.reduced]
    by_rows = min(site.loops(stages), key=lambda loop: abs(loop.tiles.hint - 6))
    packings = target.schedule(by_rows).packings
    assert by_rows.tiles.hint == 6 and [(each.batch, len(each.columns)) for each in packings] == [((), 1)] * 2


def test_softmax_has_the_same_bits_with_its_cheaper_exp():
    model, inputs = Row("", "y = Softmax(x)", "x:50x300").made()
    inputs["x"] *= np.geomspace(1, 100, 50, dtype=np.float32)[:, None]
    stitched, apart = (apollo_tvm.compile(model, layers=layers) for layers in (3, 1))
    assert len(stitched.plan.kernels) < len(apart.plan.kernels)
    np.testing.assert_array_equal(stitched(**inputs), apart(**inputs))


def test_the_last_update_of_an_element_stays():
    model, inputs = Row(
        "", "y = ScatterElements <axis = 1> (x, i, u)", "x:300x200 i:i64:300x150 u:300x150"
    ).made()
    want, compiled = inputs["x"].copy(), apollo_tvm.compile(model)
    for n in range(150):
        want[np.arange(300), inputs["i"][:, n]] = inputs["u"][:, n]
    np.testing.assert_array_equal(compiled(**inputs), want)
    assert compiled.plan.kernels[-1].form == "scatter"
