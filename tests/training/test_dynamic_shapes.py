"""Sizes that change between calls, against eager mode."""

import pytest
import torch
from torch.nn import functional as F

from devtools.fuzz.findings import IN_TORCH, RIGHT
from devtools.fuzz.torch_programs import TorchCase
from devtools.fuzz.torch_trial import judge


def assigned(x):
    y = x * 2
    y[:, -8:] = 3
    y[:, x.shape[1] // 3 : 2 : 2] += 1
    return y


FUNCTIONS = {
    "tail": lambda x: x[:, -8:] * 2,
    "start_turns_negative": lambda x: x[:, x.shape[1] - 6 :] * 2,
    "sliding_window": lambda x: torch.cat([x, x[:, :1]], 1)[:, -8:].mean(1),
    "assignment": assigned,
    "rounded_up": lambda x: x[:, : -(x.shape[1] // -4)] * x.new_ones(-(-x.shape[1] // 4)),
    "padded_to_a_multiple": lambda x: F.pad(x, (0, -x.shape[1] % 4)) * 2,
    "padded_to_nothing": lambda x: F.pad(x, (4 - x.shape[1], -4 * (x.shape[1] % 2))),
    "neighbours": lambda x: x.diff(2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kernels_clamp_and_wrap_as_torch_does(name):
    calls = [([torch.randn(3, length, requires_grad=True)], {}) for length in (5, 4, 12)]
    assert judge(FUNCTIONS[name], calls, dynamic=True) == RIGHT


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_with_gradients_and_updates(seed):
    case = TorchCase.drawn(seed)
    assert case.attempt() in (RIGHT, IN_TORCH), case
