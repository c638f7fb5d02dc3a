"""Every CPU schedule, at sizes that leave tails."""

import ml_dtypes
import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.bench.arrays import float64_functions
from devtools.fuzz.trial import older_cpu
from tests.helpers import assert_close, machine, normal, relax_module, run_relax, tiny_tiles

CPUS = pytest.mark.parametrize("cpu", ["host", "haswell"])


@CPUS
@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 70, 133), (37, 1, 5), (131, 1031, 67), (64, 1024, 96), (300, 9, 2)]
)
def test_matmul_with_its_epilogue_is_one_kernel(m, k, n, constant, cpu):
    a, b, bias = normal(m, k), normal(k, n), normal(n)

    def graph(_, a, variable):
        return R.nn.relu(R.matmul(a, relax.const(b) if constant else variable) + relax.const(bias))

    got, plan = run_relax(graph, a, b, target=older_cpu(cpu))
    assert_close(got, np.maximum(a.astype(float) @ b + bias, 0))
    assert len(plan.kernels) == 1


@CPUS
def test_batched_matmul_of_transposed_operands(cpu):
    a, b = normal(3, 1, 45, 19), normal(2, 70, 45)
    got, plan = run_relax(
        lambda _, a, b: R.matmul(R.permute_dims(a, [0, 1, 3, 2]), R.permute_dims(b, [0, 2, 1])),
        a,
        b,
        target=older_cpu(cpu),
    )
    assert_close(got, a.swapaxes(2, 3).astype(float) @ b.swapaxes(1, 2))
    assert len(plan.kernels) == 1


@CPUS
@pytest.mark.parametrize("dtype", ["float32", "int8", "float64", "bool"])
def test_blocked_transpose(dtype, cpu):
    x = (normal(2, 203, 149) * 3).astype(int).astype(dtype)
    got, plan = run_relax(lambda _, x: R.permute_dims(x, [0, 2, 1]), x, target=older_cpu(cpu))
    np.testing.assert_array_equal(got, x.swapaxes(1, 2))
    assert [kernel.form for kernel in plan.kernels] == ["transpose"]


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3_000_017,), None),
        ((2, 700_001), [1]),
        ((200_003, 7), [0]),
        ((5000, 3, 101), [0, 2]),
        ((9, 3001, 40), [1]),
    ],
)
def test_long_sums_are_blocked(shape, axes):
    x = np.full(shape, 0.1, np.float32)
    got, _ = run_relax(lambda _, x: R.sum(x, axes), x)
    assert_close(got, x.astype(float).sum(axes and tuple(axes)), 1e-5)


def test_results_do_not_depend_on_the_number_of_cores():
    x, results = normal(3000, 333), []
    for cores in (1, 7):
        with machine(cores=cores):
            results.append(run_relax(lambda _, x: R.sum(R.exp(x), 0), x)[0])
    np.testing.assert_array_equal(*results)


def test_padding_never_wins_a_max_pool():
    got, _ = run_relax(lambda _, x: R.nn.max_pool2d(x, 3, 2, 1), np.full((1, 1, 5, 5), -np.inf, np.float32))
    assert np.isneginf(got).all()


def test_integer_division_that_overflows_wraps():
    a, b = np.array([0, -(2**31), -7], np.int32), np.array([7, -1, 2], np.int32)
    (quotient, floor), _ = run_relax(
        lambda _, a, b: relax.Tuple([R.divide(a, b), R.floor_divide(a, b)]), a, b
    )
    assert (quotient.tolist(), floor.tolist()) == ([0, -(2**31), -3], [0, -(2**31), -4])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_matmul_accumulates_in_float32(dtype):
    a, b = np.ones((5, 4096), dtype), np.full((4096, 19), 0.75, dtype)
    got, _ = run_relax(lambda _, a, b: R.matmul(a, b), a, b)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.astype(float), np.full((5, 19), 3072))


@pytest.mark.parametrize("tiling", [machine, tiny_tiles])
def test_one_compile_serves_every_size(tiling):
    b, n, w = tirx.Var("b", "int64"), tirx.Var("n", "int64"), normal(24, 24) / 5

    def graph(builder, x):
        q = builder.emit(R.matmul(x, relax.const(w)))
        mixed = builder.emit(R.matmul(R.nn.softmax(R.matmul(q, R.permute_dims(x, [0, 2, 1]))), x))
        return relax.Tuple([mixed, R.mean(mixed, [1]), R.permute_dims(mixed, [0, 2, 1])])

    with tiling():
        model = apollo_tvm.compile(relax_module(graph, (b, n, 24)))
    assert not model.plan.fallbacks
    for shape in [(1, 1), (3, 17), (2, 128), (1, 601), (0, 5)]:
        x = normal(*shape, 24)
        mixed = float64_functions().softmax(x.astype(float) @ w @ x.swapaxes(1, 2)) @ x
        assert_close(model(x), [mixed, mixed.mean(1), mixed.swapaxes(1, 2)])


@pytest.mark.parametrize(
    "workload",
    [
        workloads.mdh_mask(3, 37),
        workloads.bias_pool((2, 5, 14, 38)),
        workloads.interleaved_reduce((5, 11, 7, 35)),
    ],
)
def test_the_papers_examples_are_one_loop_nest(workload):
    model = apollo_tvm.compile(workload.to_onnx(), layers=1)
    result = model(**workload.inputs)
    assert_close(result, workload.reference())
    assert [kernel.bytes_written for kernel in model.plan.kernels] == [result.nbytes]


@pytest.mark.parametrize(
    ("wide", "narrow"), [("int32", "int8"), ("int32", "int16"), ("int64", "int32"), ("int16", "uint8")]
)
def test_a_narrowed_tail_of_one_element_writes_nothing_past_it(wide, narrow):
    x, memory = np.arange(33, dtype=wide), np.full(41, 77, narrow)
    module = apollo_tvm.pipeline("cpu")(relax_module(lambda _, x: R.astype(x, narrow), x))
    (kernel,), (code,) = apollo_tvm.Plan.of(module).kernels, module.attrs["external_mods"]
    code[kernel.name](x, memory[:33])
    assert memory.tolist() == [*range(33), *[77] * 8]


@CPUS
@pytest.mark.parametrize(("m", "k", "n"), [(13, 64, 2), (50, 2600, 3), (29, 70, 8), (7, 96, 21)])
def test_few_columns_share_their_lanes_with_the_depth(m, k, n, cpu):
    a, b = normal(m, k), normal(k, n)
    a[3, 5] = np.inf
    got, _ = run_relax(lambda _, a: R.matmul(a, relax.const(b)), a, target=older_cpu(cpu))
    assert_close(got, a.astype(float) @ b)


@CPUS
@pytest.mark.parametrize("length", [9, 32, 100])
def test_many_short_rows_fold_their_lanes_together(length, cpu):
    x = normal(3001, length)
    x[17, 2], x[3000, -1] = np.nan, -np.inf
    got, _ = run_relax(
        lambda _, x: relax.Tuple([R.sum(x, 1), R.max(x, 1), R.min(R.astype(x * x > x, "int32"), 1)]),
        x,
        target=older_cpu(cpu),
    )
    assert_close(got, [x.astype(float).sum(1), x.max(1), (x * x > x).min(1).astype("int32")])


def test_a_few_channels_of_a_group_are_folded_last():
    x = normal(2, 301, 8, 4)
    got, plan = run_relax(lambda _, x: R.mean(x, [1, 3]), x)
    assert_close(got, x.astype(float).mean((1, 3)))
    assert [stage.form for kernel in plan.kernels for stage in kernel.stages] == ["y-reduce", "window"]


@CPUS
def test_int64_becomes_the_nearest_float_whatever_its_neighbours_are(cpu):
    ends = [2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 2**32, 2**63 - 1, -(2**63), 2**60 + 2**36 + 1]
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (len(ends) + 1, 43))
    for row, end in enumerate(ends):
        x[row, 6 * row] = end
    got, _ = run_relax(lambda _, x: R.astype(x, "float32"), x, target=older_cpu(cpu))
    np.testing.assert_array_equal(got, x.astype(np.float32), strict=True)
