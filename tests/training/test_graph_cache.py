"""A graph that was compiled before is neither traced nor planned again, and no other is taken for it."""

import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from apollo_tvm.torch_backend import retreat
from tests.training.test_backend import assert_close, compiled, fresh, with_gradients  # noqa: F401


def again(function, *inputs, **options):
    """As in a new process. Returns how many graphs were compiled, and how many traces were found."""
    torch.compiler.reset()
    counters.clear()
    ours, plans = compiled(function, **options)
    with mock.patch.object(retreat, "compile_what_we_can", wraps=retreat.compile_what_we_can) as compiling:
        assert_close(with_gradients(ours, *inputs), with_gradients(function, *inputs))
    assert len(plans) == 2
    return compiling.call_count, counters["aot_autograd"]["autograd_cache_hit"]


def layer(factor):
    return lambda x, w: [(x @ w * factor).sort(-1).values.t(), x.sin()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_backward_come_from_the_cache(dynamic, default_cache):
    inputs = torch.randn(3, 4), torch.randn(4, 5)
    assert [again(layer(2), *inputs, dynamic=dynamic) for _ in range(2)] == [(2, 0), (0, 1)]
    shutil.rmtree(default_cache)
    assert [again(layer(2), *inputs, dynamic=dynamic) for _ in range(2)] == [(2, 0), (0, 1)]


def test_whatever_differs_is_compiled_anew():
    x, w = torch.randn(3, 4), torch.randn(4, 5)
    again(layer(2), x, w)
    assert again(layer(3), x, w) == (2, 0)
    assert again(layer(2), x.double(), w.double()) == (2, 0)
    assert again(layer(2), x, w, layers=1) == (2, 0)
    assert again(layer(2), x, w, cache=False) == (2, 0)


def test_a_constants_values_are_in_the_key():
    for values in ([1.0] * 20, [2.0] * 20):
        assert again(lambda x, values=values: [(x * torch.tensor(values)).sin()], torch.randn(20))[0] == 2


def test_a_changed_gradient_of_a_users_operator_is_seen():
    operator = torch.library.custom_op(
        "cached::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    for factor in (2, 5):
        operator.register_autograd(lambda _, gradient, factor=factor: gradient * factor)
        assert again(lambda x: [torch.ops.cached.twice(x).sin()], torch.randn(6))[1] == 0


def test_the_backend_is_found_without_an_import_and_a_warm_process_needs_no_compiler():
    code = """import sys, torch
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: (x * x).sum(), backend="apollo")(x).backward()
print(x.grad.tolist(), "tvm" in sys.modules)"""
    said = [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2)]
    assert said == ["[2.0, 2.0, 2.0] True\n", "[2.0, 2.0, 2.0] False\n"]
