"""What eager mode refuses is refused, and what it never reads does not reach a result."""

import pytest
import torch
from torch.nn import functional as F

import apollo_tvm
from tests.training.test_backend import assert_close, compiled, fresh, in_torch  # noqa: F401


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


BOTH_ROUTES = pytest.mark.parametrize(
    "route",
    [lambda f, _: compiled(f)[0], lambda f, inputs: apollo_tvm.compile(Calls(f), inputs)],
    ids=["backend", "export"],
)
REFUSED = {
    "floor division": (lambda a, b: a // b, [7, 8, 9], [1, 2, 3], [0, 2, 3]),
    "remainder": (torch.remainder, [7, 8, 9], [1, 2, 3], [1, 2, 0]),
    "a label of 255": (F.binary_cross_entropy, [0.5, 0.5, 0.3], [1.0, 0, 1], [255.0, 0, 1]),
    "a logit": (lambda t, p: F.binary_cross_entropy(p, t), [1.0, 0, 1], [1.0, 0.5, 0], [1.5, 0.5, 0.3]),
    "one_hot": (lambda x, i: F.one_hot(i, 3) * x, [1, 2, 3], [0, 2], [0, 3]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2] * 2), [1.0, 2, 3], [2, 0], [-1, 0]),
}


@BOTH_ROUTES
@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_eager_mode_refuses_raises(name, route):
    function, *values = REFUSED[name]
    first, good, bad = map(torch.tensor, values)
    ours = route(function, [first, good])
    assert_close(ours(first, good), function(first, good))
    for each in (function, ours):
        with pytest.raises((RuntimeError, IndexError, apollo_tvm.InputError)):
            each(first, bad)


@BOTH_ROUTES
def test_what_lies_past_the_causal_diagonal_reaches_no_row(route):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = torch.randn(1, 2, 9, 16), *torch.randn(2, 1, 2, 20, 16)
    wanted = attend(q, k, v)
    k[:, :, 9:] = v[:, :, 9:] = v[0, 0, 6, 3] = wanted[0, 0, 6:, 3] = torch.nan
    v[0, 1, 4, 5] = wanted[0, 1, 4:, 5] = -torch.inf
    assert_close(route(attend, [q, k, v])(q, k, v), wanted, equal_nan=True)


def test_unused_keys_leave_the_gradients_finite():
    def gradients(function, fill):
        torch.manual_seed(0)
        q, k, v = torch.randn(1, 2, 5, 16), *torch.randn(2, 1, 2, 12, 16)
        k[:, :, 5:] = v[:, :, 5:] = fill
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(function(*inputs, is_causal=True).sum(), inputs)

    attend = F.scaled_dot_product_attention
    assert_close(gradients(compiled(attend)[0], torch.nan), gradients(attend, 0))


@BOTH_ROUTES
def test_nearest_upsampling_picks_what_eager_mode_does(route):
    def upsample(x):
        return F.interpolate(x, scale_factor=41)

    x = torch.arange(200.0).view(1, 1, -1)
    assert not torch.equal(upsample(x), x.repeat_interleave(41, -1))
    assert torch.equal(route(upsample, [x])(x), upsample(x))
