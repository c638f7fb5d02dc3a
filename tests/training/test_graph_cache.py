"""A graph that was compiled before is not planned again, and no other is taken for it."""

import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._decomp import core_aten_decompositions

from apollo_tvm.frontend.torch.graph import CONVERTERS
from apollo_tvm.frontend.torch.traced import operator_name
from apollo_tvm.torch_backend import retreat
from apollo_tvm.torch_backend.decompositions import CONVERTED_WHOLE
from devtools.fuzz.findings import RIGHT
from devtools.fuzz.torch_sequences import Call, Run, SequenceCase
from tests.training.test_backend import assert_close, compiled, fresh, with_gradients  # noqa: F401


def again(function, *inputs, **options):
    """As in a new process. Returns how many graphs were compiled."""
    torch.compiler.reset()
    ours, plans = compiled(function, **options)
    with mock.patch.object(retreat, "compile_what_we_can", wraps=retreat.compile_what_we_can) as compiling:
        assert_close(with_gradients(ours, *inputs), with_gradients(function, *inputs))
    assert len(plans) == 2
    return compiling.call_count


def layer(factor):
    return lambda x, w: [(x @ w * factor).sort(-1).values.t(), x.sin()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_forward_and_backward_come_from_the_cache(dynamic, default_cache):
    inputs = torch.randn(3, 4), torch.randn(4, 5)
    assert [again(layer(2), *inputs, dynamic=dynamic) for _ in range(2)] == [2, 0]
    shutil.rmtree(default_cache)
    assert [again(layer(2), *inputs, dynamic=dynamic) for _ in range(2)] == [2, 0]


def test_whatever_differs_is_compiled_anew():
    x, w = torch.randn(3, 4), torch.randn(4, 5)
    again(layer(2), x, w)
    assert again(layer(3), x, w) == 2
    assert again(layer(2), x.double(), w.double()) == 2
    assert again(layer(2), x, w, layers=1) == 2
    assert again(layer(2), x, w, cache=False) == 2


def test_a_constants_values_are_in_the_key():
    for values in ([1.0] * 20, [2.0] * 20):
        assert again(lambda x, values=values: [(x * torch.tensor(values)).sin()], torch.randn(20)) == 2


def test_a_changed_gradient_of_a_users_operator_is_seen():
    operator = torch.library.custom_op(
        "cached::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    for factor in (2, 5):
        operator.register_autograd(lambda _, gradient, factor=factor: gradient * factor)
        assert again(lambda x: [torch.ops.cached.twice(x).sin()], torch.randn(6)) >= 1


def test_the_backend_is_found_without_an_import_and_a_warm_process_needs_no_compiler():
    code = """import sys, torch
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: (x * x).sum(), backend="apollo")(x).backward()
print(x.grad.tolist(), "tvm" in sys.modules)"""
    said = [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2)]
    assert said == ["[2.0, 2.0, 2.0] True\n", "[2.0, 2.0, 2.0] False\n"]


def test_the_list_of_operators_that_are_converted_whole_is_complete():
    assert {operator_name(each) for each in core_aten_decompositions()} & set(CONVERTERS) == CONVERTED_WHOLE


def calls(*changes):
    return tuple(replace(Call(6, None, 0.5, 0), **each) for each in changes)


@pytest.mark.parametrize(
    ("lines", "runs"),
    [
        (["r = (r * s).clamp(max=s)"], [calls(*({"s": s} for s in (0.1, 0.7, 0.3, 0.2)))]),
        (["r = r.sin()"], [calls({"backward_passes": 1}, {"backward_passes": 2})] * 2),
        (["x.mul_(2)", "r = r + x * y"], [calls({}, {"shift": 1}), calls({"shift": 1}, {"shift": -2}, {})]),
        (["r = (r + x * y) * w.sin()", "x[2] = s"], [calls({"shift": 0, "backward_passes": 1})]),
        (["x.mul_(2)", "r = r + x * y"], [calls({"shift": 0, "backward_passes": 1}, {"backward_passes": 1})]),
        (["x.mul_(2)", "r = r + x * y"], [calls({"shift": 9}, {}, {"shift": 1})]),
        (["x[1:] = y[:-1] * s"], [calls({}, {"shift": -2}, {"shift": 0})]),
        (["x[1:] = x.view(torch.int32)[:-1].remainder(5)"], [calls({})]),
    ],
)
def test_a_later_call_gives_what_eager_mode_does(lines, runs):
    assert SequenceCase(tuple(lines), tuple(Run(each, False, False) for each in runs)).attempt() == RIGHT


def test_a_graph_that_was_compiled_while_subnormals_were_flushed_keeps_its_own():
    runs = tuple(Run(calls({}), flushes, False) for flushes in (True, False))
    assert SequenceCase(("r = r + (x * 1e30) * 1e-39 * 1e9",), runs).attempt() == RIGHT
