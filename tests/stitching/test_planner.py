"""What ends up in one kernel, and the reason when it does not."""

from unittest import mock

import numpy as np
import pytest
from tvm import relax, te, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.bench.arrays import float64_functions
from apollo_tvm.options import Options
from apollo_tvm.runtime.plan import Launch
from apollo_tvm.targets import target_of
from apollo_tvm.tir_passes.stitch_memory import StitchMemory
from apollo_tvm.tuning.tuner import sites_of
from devtools.fuzz.trial import older_cpu
from tests.helpers import assert_close, codes, machine, normal, onnx_model, relax_module, run_relax

softmax = float64_functions().softmax


@pytest.mark.parametrize("cpu", ["host", "haswell"])
@pytest.mark.parametrize(
    ("name", "odd", "most", "most_if_odd"),
    [
        ("residual_layer_norm", (1021, 765), 1, 1),
        ("masked_softmax", (3, 5, 131), 1, 1),
        ("log_softmax", (37, 10007), 1, 1),
        ("attention", (5, 251, 40), 1, 1),
        ("adam", ((771, 3001, 16381, 5) * 3,), 1, 1),
        ("layer_norm_backward", (4093, 765), 2, 3),  # while it fits the L3 cache, two sweeps may be faster
    ],
)
def test_workloads_are_stitched_at_full_and_at_odd_sizes(name, odd, most, most_if_odd, cpu):
    for sizes, bound in (((), most), (odd, most_if_odd)):
        workload = workloads.WORKLOADS[name](*sizes)
        model = apollo_tvm.compile(workload.to_onnx(), target=older_cpu(cpu))
        assert len(model.plan.kernels) <= bound
        assert_close(model(**workload.inputs), workload.reference())


def rms_norm(xp, x):
    return x / xp.sqrt(xp.mean(x * x, -1, keepdims=True) + xp.number(1e-6))


def group_norm(xp, x, shape):
    grouped = xp.reshape(x, (shape[0], 3, shape[1] // 3 * shape[2] * shape[3]))
    return xp.reshape(rms_norm(xp, grouped - xp.mean(grouped, -1, keepdims=True)), shape) * xp.number(
        normal(shape[1], 1, 1)
    )


def middle_softmax(xp, x):
    weights = xp.exp(x - xp.max(x, 1, keepdims=True))
    return weights / xp.sum(weights, 1, keepdims=True)


def rotary(xp, x, shape):
    low, high = xp.split(x, 2, 3)
    angles = normal(*shape[2:])
    return x * xp.number(np.cos(angles)) + xp.concat([-high, low], 3) * xp.number(np.sin(angles))


class Relax:
    def __init__(self, builder):
        self.split = lambda *arguments: [builder.emit(R.split(*arguments))[n] for n in range(2)]
        self.number = lambda value: relax.const(value, "float32")

    def __getattr__(self, name):
        return getattr(R, name)


class NumPy:
    number = staticmethod(np.asarray)

    def __getattr__(self, name):
        return getattr(np, name)


@pytest.mark.parametrize("shape", [(8, 48, 64, 64), (5, 33, 61, 46), (1, 3, 7, 2)])
@pytest.mark.parametrize("function", [rms_norm, group_norm, middle_softmax, rotary])
def test_norms_written_from_primitives_are_one_kernel(function, shape):
    x, extra = normal(*shape), [shape] * (function in (group_norm, rotary))
    got, plan = run_relax(lambda builder, x: function(Relax(builder), x, *extra), x)
    assert_close(got, function(NumPy(), x.astype(float), *extra))
    assert len(plan.kernels) == 1


@pytest.mark.parametrize("guard", ["isnan", "all_masked"])
def test_attention_as_exporters_spell_it_keeps_its_scores_in_the_tile(guard):
    length, heads, depth = 203, 6, 32
    q, k, v = (normal(2, length, heads * depth, seed=n) for n in range(3))
    mask = np.where(normal(2, 1, length, length) > 1, -np.inf, 0).astype(np.float32)
    mask[0, 0, 5] = -np.inf

    def graph(g, q, k, v, mask):
        q, k, v = (
            g.apply("Transpose", x.reshape((2, length, heads, depth)), perm=[0, 2, 1, 3]) for x in (q, k, v)
        )
        k = g.apply("Transpose", k.reshape((-1, length, depth)), perm=[0, 2, 1]).reshape(
            (2, heads, depth, length)
        )
        scores = g.apply("Tanh", (q * 0.4) @ (k * 0.4) / 30.0) * 30.0 + mask
        weights = g.apply("Softmax", scores, axis=-1)
        if guard == "isnan":
            weights = g.apply("Where", g.apply("IsNaN", weights), 0.0, weights)
        else:
            visible = g.apply("Cast", g.apply("Not", g.apply("Equal", scores, -np.inf)), to=3)
            weights = g.apply(
                "Where", g.apply("Cast", g.apply("ReduceMax", visible, [-1]), to=9), weights, 0.0
            )
        return g.apply("Transpose", weights @ v, perm=[0, 2, 1, 3]).reshape((2, length, -1))

    model = apollo_tvm.compile(onnx_model(graph, q, k, v, mask))
    got = model(q, k, v, mask)
    q, k, v = (x.astype(float).reshape(2, length, heads, depth).swapaxes(1, 2) for x in (q, k, v))
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(softmax(np.tanh(q @ k.swapaxes(2, 3) * 0.16 / 30) * 30 + mask))
    assert_close(got, (weights @ v).swapaxes(1, 2).reshape(got.shape))
    assert [kernel.bytes_written for kernel in model.plan.kernels] == [got.nbytes]


def test_a_matmul_and_its_row_normalisation_share_a_tile():
    x, w = normal(509, 96), normal(96, 200) / 10
    got, plan = run_relax(lambda _, x: R.nn.softmax(R.matmul(x, relax.const(w))), x)
    assert_close(got, softmax(x.astype(float) @ w))
    assert len(plan.kernels) == 1
    assert {"7", "8", "tile"} <= {rule.split(":")[0] for rule in plan.kernels[0].rules}


def test_matmuls_that_share_an_input_are_joined():
    x, weights = normal(128, 256), [normal(256, n) for n in (256, 64, 100)]
    got, plan = run_relax(lambda _, x: relax.Tuple([R.matmul(x, relax.const(w)) for w in weights]), x)
    assert_close(got, [x.astype(float) @ w for w in weights])
    assert len(plan.kernels) == 1


def test_each_layer_removes_launches():
    arrays = [normal(10 + n, 300) for n in range(3)]
    counts = []
    for layers in (1, 2, 3):
        got, plan = run_relax(lambda _, *xs: relax.Tuple(list(map(R.nn.softmax, xs))), *arrays, layers=layers)
        assert_close(got, [softmax(x.astype(float)) for x in arrays])
        counts.append(len(plan.kernels))
    assert counts == [9, 3, 1]


@pytest.mark.parametrize("cores", [2, 8])
def test_a_bert_layer_takes_at_most_seven_launches(cores):
    workload = workloads.bert(layers=2, width=384, heads=12, words=100)
    with machine(cores=cores, l2_bytes=cores << 19):
        model = apollo_tvm.compile(workload.to_onnx())
    assert not any("softmax" in name for kernel in model.plan.kernels for name in kernel.outputs)
    assert_close(model(**workload.inputs), workload.reference())
    assert len(model.plan.kernels) <= 2 * 7 + 4
    assert not model.plan.fallbacks


def test_a_tile_that_needs_other_tiles_is_refused():
    x = normal(900, 900)
    got, plan = run_relax(lambda _, x: R.sum(R.nn.softmax(x) * R.max(x, 1), 1), x)
    assert_close(got, (softmax(x.astype(float)) * x.max(1)).sum(1))
    assert "neighbour" in codes(plan)


def test_a_row_too_long_for_fast_memory_is_refused():
    x = normal(8, 60_000)
    with machine(l2_bytes=128 << 10):
        got, plan = run_relax(lambda _, x: R.nn.softmax(x), x)
    assert_close(got, softmax(x.astype(float)))
    assert "footprint" in codes(plan)


def test_stitching_never_makes_a_cycle():
    def graph(builder, x):
        rows = builder.emit(x - R.max(x, 1, keepdims=True))
        columns = builder.emit(R.max(R.permute_dims(rows), 1, keepdims=True))
        return R.sum(rows * R.permute_dims(columns), 1)

    x = normal(512, 700)
    got, plan = run_relax(graph, x)
    rows = x - x.max(1, keepdims=True).astype(float)
    assert_close(got, (rows * rows.max(0)).sum(1))
    assert "cycle" in codes(plan)


def test_a_group_that_the_pass_refuses_is_split_and_the_reason_kept():
    x = normal(64, 2000)
    with mock.patch("apollo_tvm.lower.stitching.StitchMemory", lambda capacity: StitchMemory(1024)):
        got, plan = run_relax(lambda _, x: R.nn.softmax(x), x)
    assert_close(got, softmax(x.astype(float)))
    assert len(plan.kernels) > 1
    assert any("fast memory holds 1 KiB" in b.detail for kernel in plan.kernels for b in kernel.boundaries)


@pytest.mark.parametrize(
    ("shape", "order"), [((1024, 256), [1, 0]), ((6, 100, 96), [0, 2, 1]), ((8, 64, 3, 80), [0, 3, 1, 2])]
)
def test_a_softmax_that_is_stored_transposed_is_one_kernel(shape, order):
    x = normal(*shape)
    got, plan = run_relax(lambda _, x: R.permute_dims(R.nn.softmax(x), order), x)
    weights = np.exp(x.astype(float))
    assert_close(got, (weights / weights.sum(-1, keepdims=True)).transpose(order))
    assert len(plan.kernels) == 1


def test_a_launch_records_how_its_kernel_is_called():
    shapes = (tirx.Var("rows", "int64"), 8), (8,)
    plan = apollo_tvm.compile(relax_module(lambda _, x, w: R.astype(x * w, "float16"), *shapes)).plan
    assert [kernel.launch for kernel in plan.kernels] == [Launch(1, ("float32", "float32"), ("float16",))]
    (kernel,) = apollo_tvm.compile(relax_module(lambda _, x: R.exp(x), (9,))).plan.kernels
    assert kernel.launch.may_overwrite == ((0, 0),)
    assert apollo_tvm.Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(128, 768, 3072), (257, 384, 1536), (100, 1000, 2000)]
)
def test_large_weights_are_not_streamed_for_a_few_rows_at_a_time(rows, depth, columns):
    weight = relax.const(np.ones((depth, columns), np.float32))
    module = relax_module(lambda _, x: R.nn.gelu(R.matmul(x, weight)), (rows, depth))
    with machine(lanes=8, registers=16, avx512=False, l2_bytes=512 << 10):
        (site,) = sites_of(module, target_of("cpu"), Options())
    (loop,) = site.default
    heights = [cut.length for cut in loop.stages[0].cuts if cut.axis.name == "m"]
    assert min(heights, default=rows) >= 6  # a whole register tile


def test_a_kernel_whose_result_gives_only_a_shape_is_not_in_the_plan():
    def graph(builder, x, y):
        def total(_, a):
            i = te.reduce_axis((0, 5))
            return te.compute([1], lambda _: te.sum(a[i], i))

        return builder.emit_te(total, builder.emit(R.matmul(x, x)), y)

    x, y = normal(5, 5), normal(5)
    model = apollo_tvm.compile(relax_module(graph, x, y), layers=1)
    assert_close(model(x, y), y.sum(keepdims=True))
    assert len(model.plan.kernels) == 1
