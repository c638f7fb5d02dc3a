"""Hopper's own matrix instruction, which four warps issue together."""

import ml_dtypes
import numpy as np
import pytest
import torch
from tvm.relax import op as R

from apollo_tvm.targets.cuda.schedule import parameters
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.bundle.rows import ROWS
from devtools.emulator import EmulationError
from tests.cuda.devices import emulated, kernel_bodies, needs_emulator, on_each_hopper, sources_and_plan
from tests.cuda.test_tensor_cores import byte_product
from tests.helpers import assert_close, normal, relax_module
from tests.kernels import test_streams as streams

HOPPER = CudaTarget.spec_of("sm_90a")


@pytest.fixture
def tile(monkeypatch):
    def choose(rows, columns):
        monkeypatch.setattr(parameters, "panel_shapes", lambda *_: [(rows, columns)])

    return choose


def uses_groups(source, **options):
    return "apollo_group_" in kernel_bodies(sources_and_plan(source, HOPPER, **options)[0])


@on_each_hopper
@pytest.mark.parametrize(
    ("rows", "columns", "flip_left", "flip_right", "dtype"),
    [
        (128, 256, False, False, np.float16),
        (128, 256, True, True, np.float16),
        (128, 128, True, False, ml_dtypes.bfloat16),
        (128, 64, False, True, np.float16),
        (64, 128, False, False, np.float16),
        (64, 128, True, True, ml_dtypes.bfloat16),
    ],
)
def test_halves_lie_either_way_in_tiles_with_ragged_edges(
    rows, columns, flip_left, flip_right, dtype, tile, device
):
    tile(rows, columns)
    a, b = normal(136, 328, dtype=dtype), normal(328, 264, dtype=dtype)
    given = [x.T.copy() if flip else x for x, flip in ((a, flip_left), (b, flip_right))]
    left, right = (R.permute_dims if flip else lambda x: x for flip in (flip_left, flip_right))
    module = relax_module(lambda _, a, b: R.matmul(left(a), right(b)), *given)
    want = a.astype(float) @ b.astype(float)
    assert_close(device(module, target=HOPPER)(*given), want, float(ml_dtypes.finfo(dtype).eps))
    assert uses_groups(module)


@on_each_hopper
def test_a_factor_that_is_computed_or_not_aligned_goes_through_registers(tile, device):
    tile(128, 256)
    a, b = normal(130, 301, dtype=np.float16), normal(301, 259, dtype=np.float16)
    module = relax_module(lambda _, a, b: R.matmul(R.cos(a), b), a, b)
    assert_close(device(module, target=HOPPER)(a, b), np.cos(a).astype(float) @ b.astype(float), 1e-3)
    assert uses_groups(module)


@on_each_hopper
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_bytes_multiply_exactly(left, right, tile, device):
    tile(128, 128)
    random, graph = np.random.default_rng(0), byte_product(left, right, 130, 400, 136)
    a, b = (random.integers(256, size=s).astype(t) for s, t in (((130, 400), left), ((400, 136), right)))
    np.testing.assert_array_equal(device(graph, target=HOPPER)(a, b), a.astype(int) @ b.astype(int))
    assert uses_groups(graph)


@on_each_hopper
@pytest.mark.parametrize(("columns", "depth", "flipped"), [(256, 136, False), (128, 131, True)])
def test_tf32_factors_are_rounded_and_not_truncated(columns, depth, flipped, tile, device):
    tile(128, columns)
    a, b = normal(130, depth), normal(depth, 259)
    given = [x.T.copy() if flipped else x for x in (a, b)]
    turn = R.permute_dims if flipped else lambda x: x
    module = relax_module(lambda _, a, b: R.matmul(turn(a), turn(b)), *given)
    left, right = (((x.view("uint32") + 0x1000) & 0xFFFFE000).view("float32").astype(float) for x in (a, b))
    assert_close(device(module, target=HOPPER, tf32=True)(*given), left @ right, 1e-5)
    assert uses_groups(module, tf32=True)


def test_a_product_of_open_sizes_gets_tiles_that_suit_long_ones():
    assert uses_groups(ROWS["open_half_matmul"]().to_onnx())


def both_scaled(q, k, v, _mask):
    """As PyTorch's exporter spells it."""
    return ((q * 0.25) @ (k * 0.5).transpose(-1, -2)).softmax(-1) @ v


@on_each_hopper
@pytest.mark.parametrize(
    ("spelling", "dtype", "depth"),
    [
        (streams.causal, torch.float16, 64),
        (streams.causal, torch.bfloat16, 128),
        (streams.added_mask, torch.float16, 24),
        (streams.causal, torch.float16, 16),
        (both_scaled, torch.float16, 64),
    ],
)
def test_attention(spelling, dtype, depth, device):
    tensors, module = [x.to(dtype) for x in streams.operands(150, 200, depth, 1)], streams.Attention(spelling)
    got = device(module, example_inputs=tensors, target=HOPPER)(*tensors)
    want = spelling(*(x.double() for x in tensors))
    assert_close(got.double().numpy(), want.numpy(), 4 * torch.finfo(dtype).eps)


@needs_emulator
def test_operands_that_are_overwritten_before_their_product_is_awaited_are_caught(tile):
    tile(128, 256)
    a, b = normal(128, 512, dtype=np.float16), normal(512, 256, dtype=np.float16)
    module = relax_module(lambda _, a, b: R.matmul(a, b), a, b)
    model = emulated(module, target=HOPPER, edit=lambda text: text.replace("products<1>", "products<2>"))
    with pytest.raises(EmulationError, match="a race"):
        model(a, b)
