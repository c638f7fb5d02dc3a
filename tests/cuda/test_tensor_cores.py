"""Asynchronous copies, swizzled operands, TF32, bytes, and attention in fragments."""

import ml_dtypes
import numpy as np
import pytest
import torch
from tvm import tirx
from tvm.relax import op as R

from apollo_tvm.bench import workloads
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.emulator import EmulationError, counting
from tests.cuda.devices import (
    emulated,
    kernel_bodies,
    needs_emulator,
    needs_nvrtc,
    resources,
    sources_and_plan,
)
from tests.helpers import assert_close, normal, onnx_text, relax_module
from tests.kernels import test_streams as streams

pytestmark = needs_emulator


def product(_, a, b):
    return R.matmul(a, b)


def text(model):
    return kernel_bodies(model.sources.values())


@pytest.mark.parametrize(("flip_left", "flip_right"), [(False, False), (True, True)])
@pytest.mark.parametrize(("m", "k", "n"), [(136, 264, 72), (128, 16, 64)])
@pytest.mark.parametrize("side", [64, 128])
def test_halves_are_copied_as_they_are_and_meet_no_bank_conflict(
    m, k, n, flip_left, flip_right, side, monkeypatch
):
    monkeypatch.setattr("apollo_tvm.targets.cuda.schedule.parameters.PANEL_SIDES", [side])
    a, b = normal(m, k, dtype=np.float16), normal(k, n, dtype=np.float16)
    given = [x.T.copy() if flip else x for x, flip in ((a, flip_left), (b, flip_right))]
    flipped = R.permute_dims if flip_left else lambda x: x
    model = emulated(relax_module(lambda _, a, b: R.matmul(flipped(a), flipped(b)), *given))
    with counting() as traffic:
        assert_close(model(*given), a.astype(float) @ b.astype(float), 1e-3)
    assert "copy_later" in text(model) and "from_float16" not in text(model)
    assert traffic.shared_wavefronts and not traffic.bank_conflicts


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_thin_product_is_copied_asynchronously_and_meets_no_bank_conflict(dtype):
    a, b = normal(16, 1024, dtype=dtype), normal(1024, 32, dtype=dtype)
    model = emulated(relax_module(product, a, b))
    with counting() as traffic:
        assert_close(model(a, b), a.astype(float) @ b.astype(float), 1e-3)
    assert "copy_later" in text(model) and not traffic.bank_conflicts


@needs_nvrtc
def test_the_large_half_matmul_leaves_room_for_a_second_block():
    sources, _ = sources_and_plan(workloads.half_matmul().to_onnx(), CudaTarget.spec_of("sm_90"))
    (used,) = resources(sources).values()
    assert used.registers <= 128 and not used.spills


def test_open_rows_keep_the_wide_copies():
    a, b = normal(37, 256, dtype=np.float16), normal(256, 64, dtype=np.float16)
    module = relax_module(
        lambda _, a, b: R.matmul(R.astype(a, "float16"), b), (tirx.Var("n", "int64"), 256), b
    )
    model = emulated(module)
    assert_close(model(a.astype(np.float32), b), a.astype(float) @ b.astype(float), 1e-3)
    assert "copy_later<16>" in text(model) and "copy<16>" in text(model)


@pytest.mark.parametrize("wait", ["await_copies<1>", "await_copies<0>"])
def test_a_missing_wait_is_a_race(wait):
    a = normal(64, 1024 if "1" in wait else 64, dtype=np.float16)
    module = relax_module(product, a, a.T)
    model = emulated(
        module, edit=lambda source: source.replace("await_copies<0>", wait).replace(wait, "await_copies<9>")
    )
    with pytest.raises(EmulationError, match="asynchronous copy to them has not been awaited"):
        model(a, a.T)


def test_tf32_is_an_option():
    a, b = normal(70, 200), normal(200, 44)
    exact, rounded = (emulated(relax_module(product, a, b), tf32=each) for each in (False, True))
    assert ["multiply_tf32" in text(model) for model in (exact, rounded)] == [False, True]
    ten_bits = [((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(float) for x in (a, b)]
    assert_close(rounded(a, b), ten_bits[0] @ ten_bits[1])


def byte_product(left, right, m=50, k=208, n=40):
    return onnx_text(f"({left}[{m}, {k}] a, {right}[{k}, {n}] b) => (int32[] y)", "y = MatMulInteger(a, b)")


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")])
def test_bytes_multiply_exactly(left, right):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(256, size=(50, 208)).astype(left),
        random.integers(256, size=(208, 40)).astype(right),
    )
    model = emulated(byte_product(left, right))
    np.testing.assert_array_equal(model(a, b), a.astype(int) @ b.astype(int))
    assert "apollo::multiply_" in text(model)


@pytest.mark.parametrize(
    ("spelling", "dtype", "depth"),
    [
        (streams.causal, torch.float16, 64),
        (streams.added_mask, torch.float16, 24),
        (streams.causal, torch.bfloat16, 16),
    ],
)
def test_attention_keeps_its_scores_in_registers(spelling, dtype, depth):
    tensors = [x.to(dtype) for x in streams.operands(150, 530, depth, 1)]
    model = emulated(streams.Attention(spelling), example_inputs=tensors)
    want = spelling(*(x.double() for x in tensors))
    assert_close(model(*tensors).double().numpy(), want.numpy(), 4 * torch.finfo(dtype).eps)
    assert "apollo::pair_" in text(model)


@needs_nvrtc
@pytest.mark.parametrize("depth", [64, 128])
def test_long_attention_is_one_kernel_that_writes_only_its_result(depth):
    workload = workloads.half_attention(16, 4096, depth)
    sources, plan = sources_and_plan(workload.to_onnx())
    assert [kernel.bytes_written for kernel in plan.kernels] == [workload.inputs["q"].nbytes]
    assert [(used.spilled_bytes, used.stack_bytes) for used in resources(sources).values()] == [(0, 0)]


@needs_nvrtc
def test_nvrtc_takes_every_instruction_at_the_oldest_architecture():
    x, target = normal(256, 256), CudaTarget.spec_of("sm_80")
    graphs = [relax_module(product, each, each) for each in (x, x.astype(ml_dtypes.bfloat16))]
    graphs.append(byte_product("uint8", "int8", 2048, 2048, 2048))
    sources = [source for graph in graphs for source in sources_and_plan(graph, target, tf32=True)[0]]
    assert {used.spilled_bytes for used in resources(sources, "sm_80").values()} == {0}
