"""Scatter-add is a kernel of ours, and adds in the order of the indices as NumPy does."""

import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.errors import InputError
from tests.cuda.devices import (
    emulated,
    kernel_bodies,
    needs_emulator,
    needs_nvrtc,
    on_each_back_end,
    resources,
    sources_and_plan,
)
from tests.helpers import assert_close, machine, normal, relax_module


def scatter_add(data, indices, updates):
    return R.scatter_nd(data, indices, updates, reduction="add")


def added(data, indices, updates):
    result = data.astype("float32" if data.itemsize == 2 else data.dtype)
    np.add.at(result, tuple(np.moveaxis(indices, -1, 0)), updates.astype(result.dtype))
    return result.astype(data.dtype)


def operands(shape, positions, depth=1, dtype="float32", index_type="int64"):
    """A few rows get most of the updates, and some indices count from the end."""
    random = np.random.default_rng([*shape, *positions])
    limits = np.maximum(shape[:depth], 1)
    indices = (random.random((*positions, depth)) ** 4 * limits).astype("int64")
    if not index_type.startswith("u"):
        indices -= limits * (random.random(indices.shape) < 0.3)
    data, updates = (normal(*each, seed=1) * 9 for each in (shape, (*positions, *shape[depth:])))
    return np.asarray(data, dtype), indices.astype(index_type), np.asarray(updates, dtype)


def many_scatters(cases):
    def graph(_, *x):
        return relax.Tuple([scatter_add(*x[at : at + 3]) for at in range(0, len(x), 3)])

    arrays = [array for case in cases for array in case]
    return relax_module(graph, *arrays), arrays


def symbolic_module():
    count, rows, columns = (tirx.Var(name, "int64") for name in ("count", "rows", "columns"))
    types = [((rows, columns), "float32"), ((count, 1), "int64"), ((count, columns), "float32")]
    variables = [relax.Var(f"x{n}", relax.TensorType(*ty)) for n, ty in enumerate(types)]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        builder.emit_func_output(builder.emit(scatter_add(*variables)))
    return builder.get()


@on_each_back_end
def test_every_shape_and_type_gets_the_bits_of_a_sum_in_order(build):
    cases = [
        operands((300,), (1100,)),
        operands((37, 150), (5, 9), index_type="int32"),
        operands((5, 7, 3), (60,), depth=2, dtype="float64"),
        operands((1, 2), (40,), dtype="int32", index_type="uint8"),
        operands((3, 5), (900,), dtype="float16"),
        operands((4, 3), ()),
        operands((4, 3), (0,)),
        operands((4, 0), (3,)),
    ]
    module, arrays = many_scatters(cases)
    model = build(module)
    for got, case in zip(model(*arrays), cases, strict=True):
        np.testing.assert_array_equal(got, added(*case), strict=True)
    assert not model.plan.fallbacks
    assert [kernel.form for kernel in model.plan.kernels].count("scatter-add") == len(cases)


@pytest.mark.parametrize("cores", [2, 6])
def test_the_result_does_not_depend_on_the_number_of_tiles(cores):
    cases = [
        operands((40_001,), (50_000,)),
        operands((999, 80), (2500,)),
        operands((50, 777), (1030,)),
        operands((9, 21), (2000,), dtype=ml_dtypes.bfloat16),
    ]
    module, arrays = many_scatters(cases)
    with machine(cores=cores):
        model = apollo_tvm.compile(module)
    for got, case in zip(model(*arrays), cases, strict=True):
        np.testing.assert_array_equal(got, added(*case), strict=True)
    assert model.plan.kernels[1].tile == f"1/{cores} of 999 rows × 1/1 of 80 columns"


@on_each_back_end
def test_one_kernel_serves_every_size_and_refuses_bad_indices(build):
    model = build(symbolic_module())
    for shape, count in [((9, 5), 70), ((1, 1), 1), ((3, 2), 0), ((0, 2), 0)]:
        case = operands(shape, (count,))
        np.testing.assert_array_equal(model(*case), added(*case), strict=True)
    for rows, bad in [(9, 9), (9, -10), (9, 2**32), (0, 0)]:
        with pytest.raises(InputError, match="index lies outside its axis"):
            model(normal(rows, 4), np.array([[0], [bad]]), normal(2, 4))


def test_a_table_of_one_number_is_never_stored(tmp_path):
    _, indices, updates = operands((50, 8), (30,))
    tables = [
        (R.zeros((50, 8), "float32"), 0),
        (R.reshape(R.broadcast_to(relax.const(1.5, "float32"), (800_000,)), (100_000, 8)), 1.5),
    ]

    def graph(builder, indices, updates):
        doubled = builder.emit(R.add(updates, updates))
        return relax.Tuple([R.negative(scatter_add(table, indices, doubled)) for table, _ in tables])

    apollo_tvm.compile(relax_module(graph, indices, updates)).save(tmp_path / "model.apollo")
    model = apollo_tvm.load(tmp_path / "model.apollo")
    for got, (_, fill) in zip(model(indices, updates), tables, strict=True):
        np.testing.assert_array_equal(got, -added(np.full_like(got, fill), indices, 2 * updates))
    operators = [operator for kernel in model.plan.kernels for operator in kernel.operators]
    assert [operator.op for operator in operators] == ["add", *["scatter_nd"] * 2, *["negative"] * 2]
    assert [len(operator.inputs) for operator in operators[1:3]] == [2, 2]


@needs_emulator
def test_atomics_are_used_when_allowed():
    data, indices, updates = operands((20, 7), (90,))

    def graph(_, data, indices, updates):
        return relax.Tuple([scatter_add(x, indices, updates) for x in (data, R.zeros_like(data))])

    model = emulated(relax_module(graph, data, indices, updates), atomics=True)
    assert_close(model(data, indices, updates), [added(x, indices, updates) for x in (data, 0 * data)])
    assert all("atomicAdd" in source for source in model.sources.values())


@needs_nvrtc
def test_cuda_kernels_compile_without_atomics_or_spills():
    sources, _ = sources_and_plan(symbolic_module(), tvm.target.Target({"kind": "cuda", "arch": "sm_90"}))
    assert "atomicAdd" not in kernel_bodies(sources)
    assert [used.spilled_bytes for used in resources(sources).values()] == [0, 0]


def test_offsets_past_two_billion_are_64_bit_on_cuda():
    _, indices, updates = operands((9, 768), (4,))
    module = relax_module(
        lambda _, *x: scatter_add(R.zeros((3_000_000, 768), "float32"), *x), indices, updates
    )
    with mock.patch("apollo_tvm.targets.cuda.codegen.nvrtc.is_installed", lambda: False):
        body = kernel_bodies(sources_and_plan(module)[0])
    offsets = set(re.findall(r"result\w*\[(\w+)\]", body))
    assert offsets and all(f"int64_t {offset} =" in body for offset in offsets)


@pytest.mark.parametrize(
    ("reduction", "combine"), [("max", np.maximum), ("min", np.minimum), ("mul", np.multiply)]
)
def test_a_scatter_that_is_left_to_tvm_keeps_nan_and_checks_its_indices(reduction, combine):
    x, updates = np.array([0, np.nan, 4, 2], "float32"), np.array([np.nan, 1, 7, 3], "float32")
    indices, want = np.array([0, 1, -1, 3]), x.copy()
    module = relax_module(lambda _, *a: R.scatter_elements(*a, 0, reduction), x, indices, updates)
    model = apollo_tvm.compile(module)
    with np.errstate(invalid="ignore"):
        combine.at(want, indices, updates)
    np.testing.assert_array_equal(model(x, indices, updates), want)
    with pytest.raises((InputError, IndexError), match="out of bounds"):
        model(x, indices + 10**8, updates)
