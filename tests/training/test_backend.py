"""What the backend does around its kernels: strides, mutation, sizes, random numbers and fallbacks."""

import copy
import gc
import logging
import re
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import tvm_ffi
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from tvm.relax import op as R

from apollo_tvm.frontend.sizes.lengths import require
from apollo_tvm.frontend.torch.graph import CONVERTERS
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.target import CudaTarget
from apollo_tvm.torch_backend import devices, library
from apollo_tvm.torch_backend.random import uniform
from devtools.emulator.kernels import emulate_kernels
from tests.cuda.devices import needs_emulator

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, **options):
    plans = []
    options = {"library": "never", "on_plan": plans.append} | options
    return torch.compile(function, backend="apollo", dynamic=dynamic, options=options), plans


def in_torch(plans):
    return [kernel.name for plan in plans for kernel in plan.fallbacks]


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    loss = sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in results)
    return [*results, *torch.autograd.grad(loss, inputs)]


@pytest.mark.parametrize(
    "options, cause", [({"layer": 2}, "unknown option 'layer'"), ({"layers": 4}, "1, 2 or 3")]
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(Exception, match=cause):
        compiled(torch.relu, **options)[0](torch.ones(2))


def test_strided_inputs_give_the_values_and_strides_of_eager():
    def f(turned, stepped, spread, image):
        return turned.exp(), stepped @ turned, (spread + stepped).t(), image * 2, turned[1:]

    inputs = torch.randn(7, 5).t(), torch.randn(9, 11)[1:, 1::2], torch.randn(5).expand(8, 5)
    inputs += (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),)
    ours, plans = compiled(f)
    assert_close(ours(*inputs), f(*inputs), check_stride=True)
    assert_close(with_gradients(ours, *inputs), with_gradients(f, *inputs))
    assert not in_torch(plans)


def test_inputs_are_updated_in_place_and_old_values_stay_readable():
    def f(a, b, c, d, e):
        old_sum, old = b.sum(), e.clone()
        a.mul_(2).add_(b)
        b.copy_(b.flip(0))
        c[1:].add_(1)
        e.copy_(d * 3)
        d.copy_(old + d.t())
        return old_sum

    ours, _ = compiled(f)
    got = [torch.randn(300, 300) for _ in range(5)]
    want = copy.deepcopy(got)
    assert_close(ours(*got), f(*want), atol=1e-3)
    assert_close(got, want)


def test_an_optimizer_step_packs_its_updates_and_copies_nothing():
    parameters = [nn.Parameter(torch.randn(n, 3)) for n in range(1, 9)]
    twins = copy.deepcopy(parameters)
    optimizers = [torch.optim.SGD(each, 0.1, momentum=0.9) for each in (parameters, twins)]
    step, plans = compiled(optimizers[0].step)
    for number in range(3):
        for ours, twin in zip(parameters, twins, strict=True):
            ours.grad = twin.grad = torch.randn_like(ours)
        with (
            mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError)
            if number == 2
            else nullcontext()
        ):
            step()
        optimizers[1].step()
    assert_close(parameters, twins)
    assert len(plans[-1].kernels) == 1


def test_batch_norm_keeps_its_statistics_through_changes_of_batch_size():
    eager = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.ReLU())
    model = copy.deepcopy(eager)
    ours, plans = compiled(model)
    for batch in (4, 7, 3, 5):
        x = torch.randn(batch, 3, 6, 5)
        assert_close(*(with_gradients(lambda x, m=m: [m(x).view(len(x), -1)], x) for m in (ours, eager)))
    assert_close(model.state_dict(), eager.state_dict())
    assert len(plans) == 4 and not in_torch(
        plans
    )  # forward and backward, for the first size and then for all


CONVOLUTIONS = [
    (F.conv2d, (2, 6, 9, 8), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0), "groups": 2}),
    (F.conv2d, (1, 5, 11, 7), (7, 5, 1, 3), {"stride": (3, 2), "padding": (2, 3), "dilation": (1, 2)}),
    (F.conv2d, (2, 4, 5, 5), (4, 1, 3, 3), {"padding": 1, "groups": 4}),
    (F.conv1d, (3, 2, 17), (5, 2, 4), {"stride": 2, "dilation": 3}),
    (F.conv3d, (1, 2, 4, 5, 3), (3, 2, 2, 3, 1), {"padding": 1}),
    (
        F.conv_transpose2d,
        (2, 4, 3, 4),
        (4, 3, 3, 2),
        {"stride": (2, 1), "output_padding": (1, 0), "groups": 2},
    ),
]


@pytest.mark.parametrize("choice", ["never", "always"])
def test_convolutions_and_their_gradients(choice):
    def f(*tensors):
        pairs = zip(CONVOLUTIONS, tensors[::2], tensors[1::2], strict=True)
        return [convolve(x, weight, **options) for (convolve, _, _, options), x, weight in pairs]

    inputs = [torch.randn(shape) for _, *shapes, _ in CONVOLUTIONS for shape in shapes]
    ours, plans = compiled(f, library=choice)
    assert_close(with_gradients(ours, *inputs), with_gradients(f, *inputs), check_stride=True)
    assert len(in_torch(plans)) == (3 * len(CONVOLUTIONS) if choice == "always" else 0)


@pytest.mark.parametrize("ratio, left", [(3, ["mm"]), (1, [])])
def test_the_library_takes_what_it_is_measured_to_do_faster_and_that_is_remembered(ratio, left):
    a, b = torch.randn(400, 300), torch.randn(300, 300)
    for clock in (mock.Mock(side_effect=[ratio, 1] * library.ROUNDS), mock.Mock(side_effect=AssertionError)):
        torch.compiler.reset()
        ours, plans = compiled(lambda a, b: (a @ b).relu(), library="measured")
        with mock.patch("apollo_tvm.cost.timer.seconds_of", clock):
            assert_close(ours(a, b), (a @ b).relu())
        assert in_torch(plans) == left


def test_dropout_is_seeded_fair_and_the_same_in_both_directions():
    ours, plans = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(400, 250, requires_grad=True)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(ours(x))
    (first, second), again, other = runs
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    assert torch.equal(first, again[0])
    kept = [each > 0 for each in (first, second, other[0], first.roll(1, 0), first.roll(1, 1))]
    assert_close(kept[0].float().mean().item(), 0.75, atol=0.006)
    assert_close([(kept[0] & each).float().mean().item() for each in kept[1:]], [0.75**2] * 4, atol=0.007)
    assert len(plans[0].kernels) == 1 and not in_torch(plans)


def test_kernels_make_the_random_numbers_of_the_operator():
    def f(keys):
        return [uniform(keys, [5, 37], dtype) for dtype in (torch.float32, torch.bfloat16)]

    keys, (ours, plans) = torch.tensor([2**32 - 5, 2**31 + 9]), compiled(f)
    assert_close(ours(keys), f(keys), rtol=0, atol=0)
    assert not in_torch(plans)


def test_what_cannot_be_imported_runs_in_torch_and_is_reported(caplog):
    def f(x):
        y = (x * 2).t().sort().values.exp()
        return y, torch.fft.rfft(y + 1).abs(), (x + 1).as_strided((3, 2), (2, 7), 1) * 2

    x, (ours, plans) = torch.randn(6, 5), compiled(f)
    with caplog.at_level(logging.WARNING, "apollo_tvm"):
        assert_close(with_gradients(ours, x), with_gradients(f, x))
    assert {"sort", "_fft_r2c", "as_strided"} <= set(in_torch(plans))
    assert "sort runs in PyTorch" in caplog.text


@pytest.mark.parametrize(
    ("broken", "left"),
    [
        (lambda: mock.patch.dict(CONVERTERS, tanh=mock.Mock(side_effect=KeyError("planted"))), ["tanh"]),
        (
            lambda: mock.patch("apollo_tvm.compiler.planner.stages_of", side_effect=KeyError("planted")),
            ["tanh", "exp"],
        ),
    ],
)
def test_what_we_fail_on_runs_in_torch_and_is_reported(broken, left, caplog):
    x, (ours, plans) = torch.randn(6, 5), compiled(lambda x: x.tanh().exp())
    with broken():
        assert_close(ours(x), x.tanh().exp())
    assert in_torch(plans) == left
    assert re.search(r"tanh runs in PyTorch .*: apollo-tvm failed on it \(KeyError: \W+planted", caplog.text)


def test_sizes_that_break_what_the_kernels_assume_run_in_torch():
    def only_short(c, x):
        require(c.builder, c.shape[0], 6, "tanh")
        return R.tanh(x)

    ours, plans = compiled(torch.tanh, dynamic=True)
    with mock.patch.dict(CONVERTERS, tanh=only_short):
        for x in map(torch.randn, (5, 9, 6, 8)):
            assert_close(ours(x), x.tanh())
    assert [len(plan.fallbacks) for plan in plans] == [0, 1]
    assert "at some sizes, tanh needs" in plans[1].fallbacks[0].fallback


def test_an_interrupt_and_a_damaged_log_are_not_taken_for_our_failures(tmp_path):
    with (
        mock.patch("apollo_tvm.compiler.planner.stages_of", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        compiled(torch.tanh)[0](torch.ones(3))
    with pytest.raises(ValueError, match="cannot read the tuning log"):
        compiled(torch.exp, tuning_log=tmp_path / "absent")[0](torch.ones(3))


def test_what_backward_recomputes_has_the_bits_that_it_had_forward():
    def f(x, q, k, v):
        tops = (x * 0.7).logsumexp(1), (x * 0.7 + x.T * 0.3).amax(1), F.gelu(x * 1e-10).amax(0)
        return *tops, F.scaled_dot_product_attention(q, k, v)

    inputs = torch.randn(19, 19) * 1e10, *(torch.randn(1, 2, 9, 24) * size for size in (1e5, 1e5, 1))
    got, want = (with_gradients(each, *inputs) for each in (compiled(f)[0], f))
    assert_close([got[4], got[7]], [want[4], want[7]])
    assert all(each.isfinite().all() for each in got)


def test_logarithms_of_exact_powers_are_whole():
    twos, tens = 2 ** torch.arange(-30.0, 31), 10 ** torch.arange(10.0)
    got = compiled(lambda a, b: (a.log2(), b.log10(), a.double().log2()))[0](twos, tens)
    assert [each.tolist() for each in got] == [[*range(-30, 31)], [*range(10)], [*range(-30, 31)]]


def test_a_rolled_image_keeps_its_channels_last():
    x = torch.randn(2, 8, 4, 6).contiguous(memory_format=torch.channels_last)
    assert_close(compiled(lambda x: x.roll(1, 2))[0](x), x.roll(1, 2), check_stride=True)


def test_the_library_is_measured_under_the_newer_precision_switch(request):
    switch = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    a, (ours, plans) = torch.randn(330, 330), compiled(torch.mm, library="measured")
    assert_close(ours(a, a), a @ a, atol=1e-3)
    assert "failed" not in plans[0].to_json()


def test_shapes_that_depend_on_the_data_are_left_to_torch():
    def f(x):
        return (x[x.exp() > 1] * 2).sum() + x

    ours = torch.compile(f, backend="apollo", fullgraph=True)
    for x in torch.randn(2, 9):
        assert_close(ours(x), f(x))


def test_kernels_get_what_they_were_compiled_for_whatever_autograd_hands_over():
    def f(x):
        return (x.sin() @ x).tanh()

    x, (ours, _) = torch.randn(5, 5, requires_grad=True), compiled(f, library="always")
    want, y = torch.autograd.grad(f(x).sum(), x), ours(x).sum()
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(y, x), want)
    assert not torch.autograd.grad(ours(x).sgn().sum(), x)[0].any()
    ours, _ = compiled(lambda x: x.sin())
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.double, lambda saved: saved):
        assert_close(torch.autograd.grad(ours(x).sum(), x)[0], x.cos())


def test_as_strided_sees_the_storage_of_a_mutated_input():
    def f(x):
        x.copy_(x * 2)
        return x.as_strided((2,), (1,), 2) * 1

    assert compiled(f)[0](torch.arange(8.0)[2:6]).tolist() == [4, 6]


def test_no_argument_outlives_its_call():
    (ours, _), x = compiled(lambda x: x.exp() + 1), torch.randn(9)
    ours(x)
    storage = StorageWeakRef(x.untyped_storage())
    del x
    gc.collect()
    assert storage.expired()


class EmulatedGpu(devices.Device):
    alignment = devices.CudaDevice.alignment

    def target(self, options):
        return target_of(CudaTarget.spec_of("sm_90"), options)

    def load(self, fused, target, cache):
        kernels = emulate_kernels(fused, target)

        def call(name, *arguments):
            kernels.call(
                name, *(tvm_ffi.from_dlpack(a.detach()) if torch.is_tensor(a) else a for a in arguments)
            )

        return {name: partial(call, name) for name in kernels.hosts}


@needs_emulator
def test_a_model_trains_on_cuda_kernels():
    eager = nn.Sequential(
        nn.Embedding(11, 6),
        nn.Conv2d(3, 4, 3, 2, 1, bias=False),
        nn.BatchNorm2d(4),
        nn.Linear(3, 5),
        nn.Softmax(-1),
    )
    model, ids = copy.deepcopy(eager), torch.randint(11, (2, 3, 5))
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (model, eager)]
    (ours, plans), (step, _) = compiled(model), compiled(optimizers[0].step)
    with mock.patch(
        "apollo_tvm.torch_backend.compiler.device_of", lambda _: EmulatedGpu(torch.device("cpu"))
    ):
        for forward, update in [(ours, step), (eager, optimizers[1].step)] * 2:
            forward(ids)[..., 0].sum().backward()
            update()
    assert_close(model.state_dict(), eager.state_dict())
    assert not in_torch(plans)


def test_a_scatter_that_only_compile_takes_is_left_to_torch_without_a_failure(caplog):
    x, at = torch.randn(4, 6), torch.tensor([[0, 3], [5, 1], [2, 4], [1, 0]])
    ours, plans = compiled(lambda x: x.scatter(1, at, x * 2))
    assert_close(ours(x), x.scatter(1, at, x * 2))
    assert in_torch(plans) == ["scatter.src"] and "failed" not in caplog.text
