"""Attention in many spellings as one sweep over the keys, against PyTorch in float64."""

import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import apollo_tvm
from apollo_tvm.schedule.stream import StreamShape
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.targets.cuda.target import CudaTarget
from relay_passes.expr.bounds import VANISHES
from tests.cuda.devices import emulated, needs_emulator
from tests.helpers import as_tuple, assert_close, normal, onnx_text

SKIPS = "stream: blocks whose weights are all 0 are skipped"


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def lag(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def causal(q, k, v, _):
    return scores(q, k).masked_fill(lag(q, k) < 0, -math.inf).softmax(-1) @ v


def added_mask(q, k, v, mask):
    return (scores(q, k) + mask).softmax(-1) @ v


def grouped_alibi(q, k, v, _):
    k, v = (x[:, :1].repeat_interleave(2, 1) for x in (k, v))
    biased = scores(q, k) - 2.0 ** torch.arange(2)[:, None, None] * lag(q, k)
    return torch.where(lag(q, k) >= 0, biased, -1e9).softmax(-1) @ v


def capped_window(q, k, v, _):
    hidden = (lag(q, k) < 0) | (lag(q, k) > 20)
    return (3 * torch.tanh(scores(q, k) / 3)).masked_fill(hidden, -math.inf).softmax(-1) @ v


def divided_last(q, k, v, _):
    weights = torch.exp((q @ k.mT - (q @ k.mT).amax(-1, keepdim=True)) / 4)
    return weights @ v / weights.sum(-1, keepdim=True)


def through_logarithms(q, k, v, _):
    total = scores(q, k).logsumexp(-1, keepdim=True)
    return (scores(q, k) - total).exp() @ v, total


def nan_made_zero(q, k, v, mask):
    weights = (scores(q, k) + mask).softmax(-1)
    return torch.where(weights.isnan(), 0, weights) @ v


def torchs_own(q, k, v, mask):
    return scaled_dot_product_attention(q, k, v, mask)


def dropped_out(q, k, v, mask):
    return (scores(q, k).softmax(-1) * (mask == 0)) @ v


class Attention(torch.nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling

    def forward(self, q, k, v, mask):
        return self.spelling(q, k, v, mask)


def operands(rows, keys, depth=8, heads=2):
    """The mask is causal, and hides the whole of row 5."""
    q, k, v = (torch.from_numpy(normal(1, heads, n, depth, seed=s)) for s, n in enumerate((rows, keys, keys)))
    mask = torch.zeros(rows, keys).masked_fill(lag(q, k) < rows - keys, -math.inf)
    mask[5:6] = -math.inf
    return q, k, v, mask


@contextmanager
def small_blocks(rows=16, keys=16, part=None):
    shape = mock.Mock(return_value=StreamShape((rows, keys), part))
    with (
        mock.patch.object(CpuTarget, "stream_shape", shape),
        mock.patch.object(CudaTarget, "stream_shape", shape),
    ):
        yield


def compiled(spelling, tensors):
    return apollo_tvm.compile(Attention(spelling), tensors, cache=False)


def assert_as_torch(model, spelling, tensors, tolerance=2e-5):
    want = as_tuple(spelling(*(x.double() for x in tensors)))
    assert_close(model(*(x.numpy() for x in tensors)), [x.numpy() for x in want], tolerance)


@pytest.mark.parametrize(
    ("spelling", "skips"),
    [(each, True) for each in (causal, added_mask, grouped_alibi, capped_window, nan_made_zero, torchs_own)]
    + [(each, False) for each in (divided_last, through_logarithms, dropped_out)],
)
def test_a_spelling_becomes_one_sweep(spelling, skips):
    tensors = operands(70, 75)
    with small_blocks():
        model = compiled(spelling, tensors)
    assert_as_torch(model, spelling, tensors)
    assert [kernel.form for kernel in model.plan.kernels][skips:] == ["stream"]
    assert (SKIPS in model.plan.kernels[-1].rules) == skips


@pytest.fixture(scope="module")
def of_open_lengths():
    model = onnx_text(
        "(float[n, 4] q, float[4, m] k, float[m, 3] v, float[n, m] mask) => (float[n, 3] y)",
        "s = MatMul(q, k) t = Add(s, mask) p = Softmax(t) y = MatMul(p, v)",
    )
    with small_blocks():
        return apollo_tvm.compile(model, cache=False)


@settings(max_examples=150)
@given(st.data())
def test_skipping_changes_no_result(of_open_lengths, data):
    """Whatever lies in a masked block: large scores, NaN, infinities, or a row's only keys."""
    rows, keys = data.draw(st.integers(0, 50)), data.draw(st.integers(0, 70))
    q, k, v, mask = normal(rows, 4), normal(4, keys), normal(keys, 3), np.zeros((rows, keys), np.float32)
    edges = st.tuples(*[st.sampled_from([0, 3, 16, 32, 41, 99])] * 2).map(lambda ends: slice(*sorted(ends)))
    for where, value in data.draw(
        st.lists(st.tuples(st.tuples(edges, edges), st.sampled_from([-np.inf, -128, -50])))
    ):
        mask[where] = value
    odd = st.sampled_from([np.nan, np.inf, -np.inf, 60.0])
    for array, at, value in data.draw(
        st.lists(st.tuples(st.integers(0, 3), st.integers(0), odd), max_size=1)
    ):
        if (chosen := (q, k, v, mask)[array]).size:
            chosen.flat[at % chosen.size] = value if array != 2 else np.nan
    with np.errstate(all="ignore"):
        s = q.astype(float) @ k + mask
        weights = np.exp(s - s.max(1, keepdims=True, initial=-np.inf))
        want = ((weights / weights.sum(1, keepdims=True))[:, :, None] * v).sum(1)
    assert_close(of_open_lengths(q, k, v, mask), want, 1e-4)


def test_masked_blocks_are_not_computed():
    """With a bar so high that all blocks of the second turn vanish, exactly the masked ones go missing."""
    q, k, v, _ = operands(64, 64)
    mask = torch.zeros(64, 64).masked_fill(torch.arange(64) >= 32, -2.0)
    with small_blocks(), mock.patch("apollo_tvm.schedule.stream.VANISHES", -VANISHES):
        model = compiled(added_mask, (q, k, v, mask))
    assert_close(model(q * 0, k, v, mask), v[:, :, :32].mean(2, keepdim=True).expand_as(v).numpy())


@pytest.mark.parametrize("rows", [1, 3])
def test_a_long_row_is_taken_in_parts(rows):
    tensors = operands(rows, 150)
    with small_blocks(rows, 16, 64):
        model = compiled(through_logarithms, tensors)
    assert_as_torch(model, through_logarithms, tensors)
    assert model.plan.kernels[0].tile == f"1 of 2 × 64 of 150 × {rows} of {rows}"


def test_the_cost_decides_and_a_refusal_is_told():
    def forms(spelling, length):
        plan = compiled(spelling, operands(length, length, 64, 1)).plan
        return [kernel.form for kernel in plan.kernels], {rule for k in plan.kernels for rule in k.rules}

    def weights_too(q, k, v, _):
        weights = scores(q, k).softmax(-1)
        return weights @ v, weights

    assert forms(causal, 2048)[0][1:] == ["stream"]
    assert "stream" not in forms(causal, 32)[0]
    assert "not streamed: the scores are needed elsewhere" in forms(weights_too, 32)[1]


@needs_emulator
@pytest.mark.parametrize(
    ("spelling", "rows", "dtype", "shape"),
    [
        (added_mask, 70, torch.float32, (16, 16)),
        (causal, 20, torch.float16, (16, 16)),
        (added_mask, 1, torch.float32, (1, 16, 32)),
    ],
    ids=["skipping", "tensor cores", "parts"],
)
def test_on_cuda_it_is_right_and_free_of_races(spelling, rows, dtype, shape):
    tensors = [x.to(dtype) for x in operands(rows, 75, 16, 1)]
    with small_blocks(*shape):
        model = emulated(Attention(spelling), example_inputs=tensors)
    assert_as_torch(model, spelling, tensors, 2e-3 if dtype is torch.float16 else 2e-5)
    assert "stream" in [kernel.form for kernel in model.plan.kernels]
