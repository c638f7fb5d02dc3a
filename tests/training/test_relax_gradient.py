"""Graphs from `relax.transform.Gradient` run on our kernels, and agree with PyTorch's autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import relax
from tvm.relax import op as R
from tvm.relax.training import SetupTrainer, Trainer, loss, optimizer

import apollo_tvm
from apollo_tvm.errors import InputError
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.cuda.devices import on_each_back_end
from tests.helpers import assert_close, normal, relax_module

IDS = np.array([3, 1, 3, 0, 6, 3])


def adjoint(function, *arrays):
    """`main` returns the scalar `function(*arrays)`, and its gradient for each array of floats."""
    module = relax_module(lambda _, *x: function(*x), *arrays)
    wanted = [p for p, array in zip(module["main"].params, arrays, strict=True) if array.dtype.kind == "f"]
    result = relax.transform.Gradient("main", wanted)(module)["main_adjoint"]
    return tvm.IRModule({"main": result.with_attr("global_symbol", "main")})


def check_gradients(ours, theirs, *arrays, build=apollo_tvm.compile):
    """Both return a list of tensors, which random weights sum into one loss."""
    tensors = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) if a.dtype.kind == "f" else torch.tensor(a)
        for a in arrays
    ]
    results = theirs(*tensors)
    weights = [normal(*result.shape, seed=n) for n, result in enumerate(results)]
    total = sum((result * torch.tensor(w)).sum() for result, w in zip(results, weights, strict=True))
    wanted = torch.autograd.grad(total, [t for t in tensors if t.requires_grad], materialize_grads=True)

    def weighted(*x):
        first, *rest = (R.sum(R.multiply(y, relax.const(w))) for y, w in zip(ours(*x), weights, strict=True))
        return sum(rest, first)

    model = build(adjoint(weighted, *arrays))
    value, gradients = model(*arrays)
    assert_close((value, *gradients), [each.detach().numpy() for each in (total, *wanted)])
    assert not model.plan.fallbacks
    return model.plan


def test_a_normalised_perceptron_with_a_checkpoint():
    def ours(x, w, b, scale, unused):
        hidden = R.grad.end_checkpoint(R.nn.relu(R.matmul(R.grad.start_checkpoint(x), w) + b))
        spread = R.sqrt(R.variance(hidden, [-1], True) + relax.const(1e-5))
        return [R.nn.softmax((hidden - R.mean(hidden, [-1], True)) / spread * scale)]

    def theirs(x, w, b, scale, unused):
        return [F.softmax(F.layer_norm(F.relu(x @ w + b), [19]) * scale, -1)]

    check_gradients(ours, theirs, normal(2, 5, 9), normal(9, 19), normal(19), normal(5, 1), normal(3))


@on_each_back_end
def test_an_embedding_under_a_cross_entropy_skips_ignored_targets(build):
    plan = check_gradients(
        lambda table, ids, labels: [R.nn.nll_loss(R.nn.log_softmax(R.take(table, ids, 0)), labels)],
        lambda table, ids, labels: [F.cross_entropy(table[ids], labels)],
        normal(7, 5),
        IDS,
        np.array([4, -100, 0, 2, -100, 2]),
        build=build,
    )
    assert [kernel.form for kernel in plan.kernels].count("scatter-add") == 1


def test_class_weights_and_every_reduction_of_the_likelihood():
    weights, cases = np.abs(normal(7)), [("mean", 3), ("sum", -100), ("none", 0)]
    check_gradients(
        lambda x, t: [R.nn.nll_loss(x, t, relax.const(weights), *case) for case in cases],
        lambda x, t: [F.nll_loss(x, t, torch.tensor(weights).double(), None, i, None, r) for r, i in cases],
        normal(2, 7, 3),
        IDS.reshape(2, 3),
    )


def test_a_target_that_is_no_class_is_an_error():
    model = apollo_tvm.compile(adjoint(R.nn.nll_loss, normal(6), np.array(0)))
    assert_close(model(normal(6), np.array(2))[1], [-np.eye(6)[2]])
    with pytest.raises(InputError, match="index lies outside"):
        model(normal(6), np.array(6))


def test_a_take_along_any_axis_and_in_any_mode():
    def ours(x, y, z, ids, wild):
        return [R.take(x, ids, 1), R.take(y, wild, -1, "clip"), R.take(z, wild, None, "wrap")]

    def theirs(x, y, z, ids, wild):
        return [x[:, ids], y[:, wild.clamp(0, 3)], z[wild % 5]]

    check_gradients(ours, theirs, normal(2, 7, 3), normal(2, 4), normal(5), IDS.reshape(2, 3), IDS * 3 - 8)


def test_a_strided_convolution_in_groups():
    check_gradients(
        lambda x, w: [R.nn.conv2d(x, w, 2, 1, groups=2)],
        lambda x, w: [F.conv2d(x, w, None, 2, 1, groups=2)],
        normal(2, 4, 8, 9),
        normal(6, 2, 3, 3),
    )


@on_each_back_end
def test_pools_with_ties_padding_and_overlap(build):
    def ours(x):
        return [
            R.nn.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            R.nn.max_pool2d(x, 2, 1, dilation=2, layout="NHWC"),
            R.nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True),
            R.nn.avg_pool2d(x, (2, 3), (3, 1), (0, 1)),
        ]

    def theirs(x):
        return [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x.permute(0, 3, 1, 2), 2, 1, dilation=2).permute(0, 2, 3, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, (2, 3), (3, 1), (0, 1), count_include_pad=False),
        ]

    check_gradients(ours, theirs, np.round(normal(1, 4, 6, 7)) - 2, build=build)


class Adam(optimizer.Adam):
    """TVM's own hands NumPy a type that it cannot read."""

    def _set_params_and_dtype(self, params):
        super()._set_params_and_dtype(params)
        self.dtype = "float32"


def test_tvms_trainer_takes_the_steps_that_pytorch_takes():
    x, weights, labels = normal(6, 4), [normal(4, 7), normal(7)], IDS
    backbone = relax_module(lambda _, x, w, b: R.matmul(x, w) + b, x, *weights)["main"]
    module = tvm.IRModule({"backbone": backbone.with_attr("global_symbol", "backbone")})
    types = [relax.TensorType((6, 7), "float32"), relax.TensorType((6,), "int64")]
    setup = SetupTrainer(loss.CrossEntropyLoss("mean"), Adam(0.1), types, legalize=False)
    module, target = setup(module.with_attrs({"param_num": 2, "state_num": 0})), CpuTarget.spec_of()
    built = apollo_tvm.pipeline(target)(module.without_attr("optim_state"))
    machine = relax.VirtualMachine(tvm.compile(built, target, relax_pipeline=None), tvm.cpu())
    trainer = Trainer(module, machine, tvm.cpu(), zero_init_param_state=False)
    trainer.load_params(weights)

    w, b = (torch.tensor(weight, requires_grad=True) for weight in weights)
    reference = torch.optim.Adam([w, b], 0.1)
    for _ in range(3):
        reference.zero_grad()
        value = F.cross_entropy(torch.tensor(x) @ w + b, torch.tensor(labels))
        value.backward()
        reference.step()
        assert_close(trainer.update([x], [labels]).numpy(), value.item())
    trained = tuple(weight.numpy() for weight in trainer.export_params().values())
    assert_close(trained, [w.detach().numpy(), b.detach().numpy()])
    assert not apollo_tvm.Plan.of(built).fallbacks
