"""Compile torch functions, and compare them with torch."""

import torch

from tests.helpers import as_tuple


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + len(shape)))


def assert_as_torch(model, module, *tensors, tolerance=2e-5):
    with torch.no_grad():
        wanted = torch.utils._pytree.tree_leaves(module(*tensors))
    for number, (got, want) in enumerate(zip(as_tuple(model(*tensors)), wanted, strict=True)):
        allowed = tolerance * want.is_floating_point()
        torch.testing.assert_close(
            got, want, rtol=allowed, atol=allowed, equal_nan=True, msg=lambda m, n=number: f"result {n}: {m}"
        )
