"""Each CUDA schedule: its numbers, and the instructions that it is there for."""

import re

import ml_dtypes
import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.target import CudaTarget
from tests.cuda.devices import (
    emulated,
    kernel_bodies,
    needs_emulator,
    needs_nvrtc,
    on_each_device,
    resources,
    sources_and_plan,
)
from tests.helpers import assert_close, codes, normal, relax_module, run_stock

HALVES = [np.float16, ml_dtypes.bfloat16]


def text_of(function, *inputs, **options):
    return kernel_bodies(sources_and_plan(relax_module(function, *inputs), **options)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_element_wise_kernels_load_and_store_128_bits(dtype):
    text = text_of(lambda _, x, y: x * y, *[normal(64, 1000, dtype=dtype)] * 2)
    assert text.count("apollo::copy<16>") >= 3
    assert "apollo::copy<8>" not in text


@on_each_device
@pytest.mark.parametrize(
    ("shape", "order"),
    [((200, 130), (1, 0)), ((3, 65, 33), (0, 2, 1)), ((70, 5, 40), (2, 1, 0)), ((900, 6), (1, 0))],
)
def test_transposes_go_through_shared_memory(shape, order, device):
    x = normal(*shape)
    module = relax_module(lambda _, x: R.negative(R.permute_dims(x, order)), x)
    np.testing.assert_array_equal(device(module)(x), -x.transpose(order))
    assert "__shared__" in kernel_bodies(sources_and_plan(module)[0])


@on_each_device
@pytest.mark.parametrize(
    ("shape", "axes", "kernels"),
    [
        ((300, 7), [1], 1),
        ((130, 1001), [1], 1),
        ((70, 9000), [1], 1),
        ((2, 200_001), [1], 2),
        ((300_007,), [0], 2),
        ((100, 1003), [0], 1),
        ((70_001, 5), [0], 2),
        ((6, 50, 36), [1], 1),
        ((9, 10, 11, 12), [0, 2], 1),
    ],
)
def test_reductions(shape, axes, kernels, device):
    x = normal(*shape)
    model = device(relax_module(lambda _, x: R.sum(x, axes), x))
    assert_close(model(x), x.sum(tuple(axes), float))
    assert len(model.plan.kernels) == kernels


@on_each_device
@pytest.mark.parametrize("axis", [0, 1])
def test_max_keeps_nan(axis, device):
    x = normal(90, 300)
    x[np.arange(0, 90, 7), np.arange(0, 299, 23)] = np.nan
    np.testing.assert_array_equal(device(relax_module(lambda _, x: R.max(x, axis), x))(x), x.max(axis))


@on_each_device
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64", "float64"])
def test_other_types_reduce_and_wrap(dtype, device):
    x = (normal(40, 100) * 30).astype(np.int64).astype(dtype)
    model = device(relax_module(lambda _, x: (R.sum(x * x, 1), R.min(x, 0), R.argmax(x, 1)), x))
    for got, want in zip(model(x), ((x * x).sum(1, dtype), x.min(0), x.argmax(1)), strict=True):
        np.testing.assert_array_equal(got, want)


@on_each_device
def test_small_float64_constants_survive(device):
    x = normal(5, dtype=np.float64)
    module = relax_module(lambda b, x: b.emit_te(lambda t: t * tirx.FloatImm("float64", 1e-20), x), x)
    np.testing.assert_array_equal(device(module)(x), x * 1e-20)


@on_each_device
@pytest.mark.parametrize(("function", "kernels"), [(R.sum, 1), (R.mean, 2)])
def test_atomics_are_opt_in(function, kernels, device):
    x = normal(3001, 100)
    module = relax_module(lambda _, x: function(x, 0), x)
    assert "atomicAdd" not in kernel_bodies(sources_and_plan(module)[0])
    assert "atomicAdd" in kernel_bodies(sources_and_plan(module, atomics=True)[0])
    model = device(module, atomics=True)
    for _ in range(2):
        assert_close(model(x), x.sum(0, float) / (1 if function is R.sum else len(x)))
    assert len(model.plan.kernels) == kernels


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float64, *HALVES])
@pytest.mark.parametrize(
    ("m", "k", "n", "flip_left", "flip_right"),
    [
        (200, 72, 136, False, False),
        (33, 51, 67, True, True),
        (3, 300, 10, False, True),
        (40, 64, 24, True, False),
    ],
)
def test_matmul_with_an_epilogue(m, k, n, flip_left, flip_right, dtype, device):
    a, b, bias = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(n, dtype=dtype)
    given = [x.T.copy() if flip else x for x, flip in ((a, flip_left), (b, flip_right))]

    def graph(_, a, b, bias):
        a, b = (R.permute_dims(x) if flip else x for x, flip in ((a, flip_left), (b, flip_right)))
        return R.nn.relu(R.matmul(a, b) + bias)

    model = device(relax_module(graph, *given, bias))
    tolerance = max(2e-5, float(ml_dtypes.finfo(dtype).eps))
    want = np.maximum(a.astype(float) @ b.astype(float) + bias.astype(float), 0)
    assert_close(model(*given, bias), want, tolerance)
    assert len(model.plan.kernels) == 1


@on_each_device
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_large_matmuls_fill_the_registers(dtype, device):
    a, b = normal(1500, 40, dtype=dtype), normal(40, 1400, dtype=dtype)
    model = device(relax_module(lambda _, a, b: R.matmul(a, b), a, b))
    assert_close(model(a, b), a.astype(float) @ b.astype(float), max(2e-5, np.finfo(dtype).eps))


@on_each_device
def test_a_deep_matmul_with_few_results_is_split(device):
    a, b = normal(9001, 20), normal(9001, 12)
    scale = relax.const(0.01)
    model = device(relax_module(lambda _, a, b: R.tanh(R.matmul(R.permute_dims(a), b) * scale), a, b))
    assert_close(model(a, b), np.tanh(a.T.astype(float) @ b * 0.01))
    assert codes(model.plan) == {"split"}


@needs_nvrtc
@pytest.mark.parametrize(
    ("dtype", "arch", "on_tensor_cores"),
    [
        (np.float16, "sm_75", True),
        (np.float16, "sm_90", True),
        (ml_dtypes.bfloat16, "sm_75", False),
        (ml_dtypes.bfloat16, "sm_80", True),
        (np.float32, "sm_90", False),
    ],
)
def test_half_matmuls_use_tensor_cores(dtype, arch, on_tensor_cores):
    x = normal(2048, 2048, dtype=dtype)
    sources, _ = sources_and_plan(relax_module(lambda _, x: R.matmul(x + x, x), x), CudaTarget.spec_of(arch))
    assert ("apollo::multiply" in kernel_bodies(sources)) == on_tensor_cores
    assert not any(used.spills for used in resources(sources, arch).values())


def test_float32_values_never_reach_tensor_cores():
    half, full = normal(64, 64, dtype=np.float16), normal(64, 64)
    assert "apollo::multiply" not in text_of(lambda _, a, b: R.matmul(R.astype(a, "float32"), b), half, full)


@on_each_device
@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (2, 2), (8, 1)])
def test_convolutions(groups, stride, device):
    x, w = normal(2, 8, 13, 14), normal(16, 8 // groups, 3, 3)
    module = relax_module(lambda _, x, w: R.nn.conv2d(x, w, stride, 1, groups=groups), x, w)
    assert_close(device(module)(x, w), run_stock(module, x, w))


@on_each_device
def test_symbolic_shapes_serve_every_size(device):
    batch, length = tirx.Var("batch", "int64"), tirx.Var("length", "int64")

    def attend(_, x):
        return R.matmul(R.nn.softmax(R.matmul(x, R.permute_dims(x, [0, 2, 1]))), x)

    model = device(relax_module(attend, (batch, length, 24)))
    for shape in [(1, 1, 24), (3, 37, 24), (1, 300, 24), (0, 5, 24)]:
        x = normal(*shape) / 3
        weights = np.exp(x.astype(float) @ x.transpose(0, 2, 1))
        assert_close(model(x), weights / weights.sum(-1, keepdims=True) @ x)


@on_each_device
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "is_open"),
    [
        ((2, 70), 1, np.int8, False),
        ((3, 1300), 1, np.int64, True),
        ((9001, 3), 0, np.float32, False),
        ((5, 9, 7), 1, np.float16, True),
        ((4, 11), 1, np.float64, False),
        ((6, 50), None, np.int32, False),
    ],
)
def test_running_totals_need_no_fallback(shape, axis, dtype, is_open, device):
    x = (normal(*shape) * 9).round().astype(dtype)
    signs = np.where(x < 0, -1, 1).astype(dtype)
    given = relax.TensorType(
        [tirx.Var(f"n{n}", "int64") for n in range(x.ndim)] if is_open else shape, x.dtype.name
    )
    model = device(relax_module(lambda _, x, y: (R.cumsum(x, axis), R.cumprod(y, axis)), given, given))
    for got, want in zip(model(x, signs), (x.cumsum(axis, dtype), signs.cumprod(axis, dtype)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    assert not model.plan.fallbacks


@needs_emulator
def test_a_gather_outside_its_table_traps():
    table, ids = normal(10, 8), np.array([3, 10])
    with pytest.raises(apollo_tvm.InputError, match="outside its axis"):
        emulated(relax_module(lambda _, table, ids: R.take(table, ids, 0), table, ids))(table, ids)


@needs_emulator
def test_an_integer_divided_by_zero_traps():
    a, b = np.array([7, -9], np.int32), np.array([2, 4], np.int32)
    model = emulated(relax_module(lambda _, a, b: R.divide(a, b), a, b))
    assert model(a, b).tolist() == [3, -2]
    with pytest.raises(apollo_tvm.InputError):
        model(a, 0 * b)


def test_offsets_are_64_bit_only_where_they_must_be():
    small, huge = (text_of(lambda _, x: R.exp(x), (rows, 4096)) for rows in (64, 1 << 20))
    assert "int64_t i" not in small
    assert "int64_t i" in huge


@needs_nvrtc
def test_nvrtc_neither_assumes_away_an_overflow_nor_fuses_a_product(monkeypatch):
    def graph(_, n, x):
        return R.less(n + relax.const(1), n), R.nn.softmax(x * relax.const(0.3))

    sources, _ = sources_and_plan(relax_module(graph, np.zeros(8, np.int32), (64, 32)))
    monkeypatch.setattr(nvrtc, "_fatbin", lambda _library, _arch, _cubin, ptx: ptx)
    ptx = nvrtc.compile_source.__wrapped__("".join(sources), "sm_90").fatbin.decode()
    assert re.search(r"ld\.global\S*\.[usb]32", ptx)  # a folded comparison would need no integer
    scale = "|".join(["0f3E99999A", *re.findall(r"mov\.\w32\s+(%\w+), 0f3E99999A", ptx)])
    assert set(re.findall(rf"(\S+)\s+%\w+, %.*(?:{scale})[,;]", ptx)) == {"mul.rn.f32"}


@needs_emulator
def test_a_matmul_fits_the_shared_memory_of_an_old_gpu():
    x = normal(130, 20, dtype=np.float64)
    module = relax_module(lambda _, x: R.matmul(R.nn.softmax(R.matmul(x, R.permute_dims(x))), x), x)
    assert_close(emulated(module, target=CudaTarget.spec_of("sm_70"))(x), run_stock(module, x))
