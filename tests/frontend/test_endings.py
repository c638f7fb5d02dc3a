"""The operators that real models end in, from ONNX and from torch, with fixed and open sizes."""

import io
import math

import numpy as np
import onnx
import onnxruntime
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from tests.frontend.torch_helpers import Function, assert_as_torch, random, torch
from tests.helpers import assert_close, normal, onnx_text, relax_module

F, OPEN = torch.nn.functional, torch.export.Dim.DYNAMIC
BAGS = torch.tensor([1, 2, 3, 4, 2, 9, 2]), torch.tensor([0, 2, 2, 5])
OTHER_BAGS = torch.tensor([5, 2, 7]), torch.tensor([0, 0, 1, 3, 3])


def opened(function, *tensors, axes):
    shapes = (tuple(dict.fromkeys(each, OPEN) for each in axes),)
    return apollo_tvm.compile(torch.export.export(Function(function), tensors, dynamic_shapes=shapes))


@pytest.mark.parametrize(("centred", "threshold"), [(0, ", least"), (1, "")])
def test_suppression_chooses_the_boxes_that_onnx_runtime_does(centred, threshold):
    model = onnx_text(
        "(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] overlap, float least)"
        " => (int64[k, 3] y)",
        f"y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, most, overlap{threshold})",
    )
    ours, theirs = apollo_tvm.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    draw = np.random.default_rng(0)
    for _ in range(60):  # on a coarse grid, scores tie and boxes are empty, equal or turned over
        images, classes, count = draw.integers(1, [3, 4, 40])
        inputs = {
            "boxes": draw.integers(-1, 6, (images, count, 4)).astype("float32"),
            "scores": draw.integers(0, 8, (images, classes, count)).astype("float32"),
            "most": draw.choice([-1, 0, 1, 5, 2**63 - 1], 1),
            "overlap": draw.choice([0, 0.25, 0.5, 1], 1).astype("float32"),
            "least": np.array(draw.integers(-1, 8), "float32"),
        }
        np.testing.assert_array_equal(ours(**inputs), theirs.run(None, inputs)[0])
    with pytest.raises(apollo_tvm.InputError, match="iou_threshold from 0 to 1"):
        ours(**inputs | {"overlap": np.float32([1.5])})


def test_sorting_is_stable_and_puts_nan_last():
    def f(x):
        ends = (
            y.sort(stable=True, dim=1, descending=down)
            for y in (x, x.double(), x.half())
            for down in (False, True)
        )
        return *map(tuple, ends), x.nan_to_num(0, 9, -9).long().argsort(dim=0, stable=True), x.topk(3).values

    values = torch.tensor([0, -0.0, 1, -1, 2, math.inf, -math.inf, math.nan, -math.nan])
    first, second = (values[(random(*shape).abs() * 99).long() % 9] for shape in ((3, 20), (5, 41)))
    assert_as_torch(opened(f, first, axes=[(0, 1)]), f, second)


def test_scatters_and_samples_match_torch():
    index = torch.tensor([[0, 2, 0, 1], [0, 0, 1, 1]])

    def f(x, new, grid):
        reduced = (
            x.scatter_reduce(0, index, new, how, include_self=with_x)
            for how in ("sum", "mean", "prod", "amax", "amin")
            for with_x in (False, True)
        )
        sampled = (
            F.grid_sample(new[None, None, 2:], grid, *how, align_corners=corners)
            for *how, corners in [
                ("bilinear", "zeros", False),
                ("nearest", "border", True),
                ("bicubic", "reflection", False),
            ]
        )
        return *reduced, *sampled, x.scatter(1, index[:, 1:3], new), x.scatter(0, index, 7.0), x.cumprod(1)

    tensors = random(4, 5), random(6, 4, seed=1), random(1, 3, 3, 2)
    tensors[1][0, 0] = math.nan
    assert_as_torch(apollo_tvm.compile(Function(f), tensors), f, *tensors)


def test_resizing_and_pooling_an_open_image():
    def f(x, like):
        size = like.shape[2:]
        return [
            *(F.interpolate(x, size, mode=m) for m in ("nearest", "nearest-exact", "bilinear", "bicubic")),
            *(
                F.interpolate(x, None, n, m)
                for n, m in ((2.0, "bilinear"), (1.125, "nearest"), (1.125, "bilinear"))
            ),
            F.interpolate(x, size, mode="bilinear", align_corners=True),
            F.interpolate(x, size, mode="bicubic", antialias=True),
            F.interpolate(x, (4, 5), mode="bilinear", antialias=True, align_corners=True),
            F.interpolate(x, None, 0.5, "bilinear", antialias=True),
            F.adaptive_avg_pool2d(x, (3, 4)),
        ]

    model = opened(f, random(1, 2, 18, 20), random(1, 1, 11, 13), axes=[(2, 3)] * 2)
    for old, new in [((7, 30), (16, 9)), ((12, 5), (12, 2))]:
        assert_as_torch(model, f, random(1, 2, *old), random(1, 1, *new))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: torch.nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True),
        lambda: torch.nn.GRU(4, 5),
        lambda: torch.nn.RNN(4, 5, bias=False, nonlinearity="relu", bidirectional=True),
    ],
)
def test_recurrent_layers_are_loops(layer):
    module, x = layer().eval(), random(3, 6, 4)
    model = apollo_tvm.compile(module, [x])
    assert_as_torch(model, module, x)
    assert not model.plan.fallbacks


def test_embedding_bags_from_torch():
    table = random(10, 4)

    def f(items, offsets):
        bags = (F.embedding_bag(items, table, offsets, mode=m, padding_idx=2) for m in ("sum", "mean", "max"))
        scaled = {"per_sample_weights": items / 3, "include_last_offset": True}
        ends = torch.cat([offsets, offsets.new_full([1], items.shape[0])])
        return *bags, F.embedding_bag(items, table, ends, mode="sum", **scaled)

    model = opened(f, *BAGS, axes=[(0,)] * 2)
    assert_as_torch(model, f, *OTHER_BAGS)
    with pytest.raises(apollo_tvm.InputError, match="offsets of EmbeddingBag"):
        model(BAGS[0], torch.tensor([0, 3, 2]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_embedding_bags_from_both_exporters(dynamo):
    module = torch.nn.EmbeddingBag(10, 4, mode="mean" if dynamo else "sum").eval()
    if dynamo:
        model = torch.onnx.export(module, BAGS, dynamic_shapes=({0: OPEN},) * 2, verbose=False).model_proto
    else:
        axes = {"items": {0: "n"}, "offsets": {0: "batch"}}
        torch.onnx.export(
            module, BAGS, file := io.BytesIO(), input_names=[*axes], dynamic_axes=axes, dynamo=False
        )
        model = onnx.load_from_string(file.getvalue())
    compiled = apollo_tvm.compile(model)
    for bags in (BAGS, OTHER_BAGS):
        assert_as_torch(compiled, module, *bags)


@pytest.mark.parametrize("width", [14, tirx.Var("width", "int64")], ids=["fixed", "open"])
def test_everyday_relax_operators_are_scheduled(width):
    def body(_, x):
        at = R.astype(R.greater(x, relax.const(0, "float32")), "int64")
        added = R.scatter_elements(x, R.negative(at), x, 1, "add")
        return relax.Tuple(
            [R.argmax(x), R.argmin(x, keepdims=True), added, R.nn.adaptive_avg_pool2d(x, (6, 4))]
        )

    model, x = apollo_tvm.compile(relax_module(body, (2, 3, 9, width))), normal(2, 3, 9, 14)
    given = torch.from_numpy(x)
    added, pooled = given.scatter_add(1, (given > 0) * 2, given), F.adaptive_avg_pool2d(given, (6, 4))
    assert_close(model(x), [x.argmax(), x.argmin(keepdims=True), added.numpy(), pooled.numpy()])
    assert not model.plan.fallbacks


def test_a_scatter_by_a_broadcast_index_moves_rows():
    def f(x, at, new):
        return x.scatter_add(0, at[:, None].expand_as(new), new)

    body = """shape = Shape(new) one = Constant<value_ints = [1]>() column = Unsqueeze(at, one)
        all = Expand(column, shape) y = ScatterElements<reduction = "add">(x, all, new)"""
    tensors = random(5, 24), torch.tensor([4, 0, 4]), random(3, 24, seed=1)
    for source in (
        Function(f),
        onnx_text("(float[n, 24] x, int64[e] at, float[e, 24] new) => (float[] y)", body),
    ):
        assert_as_torch(model := apollo_tvm.compile(source, tensors), f, *tensors)
        assert "24 columns" in str(model.plan) and not model.plan.fallbacks
        with pytest.raises(apollo_tvm.InputError):
            model(tensors[0], torch.tensor([4, 5, 0]), tensors[2])


def test_a_large_product_of_constants_is_folded():
    a, b, x = normal(300, 200), normal(200, 100), normal(300, 100)
    model = apollo_tvm.compile(relax_module(lambda _, x: x + R.matmul(relax.const(a), relax.const(b)), x))
    assert [kernel.form for kernel in model.plan.kernels] == ["element-wise"]
    assert_close(model(x), x + a.astype(float) @ b)


def test_sizes_that_are_rounded_quotients_and_global_pools_of_transposed_tokens():
    def f(x):
        half = math.ceil(x.shape[1] / 2)
        return (
            x[:, :half] * 2,
            F.adaptive_avg_pool1d(x.transpose(1, 2), 1),
            F.adaptive_avg_pool3d(x[None], (1, 2, 3)),
        )

    assert_as_torch(opened(f, random(2, 8, 6), axes=[(1,)]), f, random(2, 11, 6))


def test_top_k_of_an_open_axis_takes_its_k_at_run_time():
    model = apollo_tvm.compile(
        onnx_text("(float[n] x, int64[1] k) => (float[] y, int64[] at)", "y, at = TopK(x, k)")
    )
    x = normal(40)
    assert_close(model(x, np.array([7])), [-np.sort(-x)[:7], np.argsort(-x)[:7]])
    with pytest.raises(apollo_tvm.InputError, match="a k from 0 to n"):
        model(x, np.array([41]))


@pytest.mark.parametrize(("given", "attributes"), [(", six", ""), (", both", ""), ("", ", keepdims = 0")])
def test_a_split_into_a_sequence_leaves_only_its_last_part_short(given, attributes):
    body = f"""six = Constant<value_int = 6>() both = Constant<value_ints = [7, 3]>()
        one = Constant<value_int = 1>()
        parts = SplitToSequence<axis = 1{attributes}>(x{given}) y = SequenceAt(parts, one)"""
    model, x = onnx_text("(float[n, 10] x) => (float[] y)", body), normal(3, 10)
    assert_close(
        apollo_tvm.compile(model)(x),
        onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x}),
    )


def test_a_table_that_is_filled_in_from_constants_is_folded():
    at, new, x = np.tile([[1], [0], [1]], (1, 20000)), normal(3, 20000), normal(2, 20000)
    filled = R.scatter_elements(relax.const(np.zeros_like(x)), relax.const(at), relax.const(new))
    model = apollo_tvm.compile(relax_module(lambda _, x: x + filled, x))
    assert [kernel.form for kernel in model.plan.kernels] == ["element-wise"]
    assert_close(model(x), x + new[1:])
