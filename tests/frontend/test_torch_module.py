"""Modules and ExportedPrograms as sources: their inputs, results, sizes, types and refusals."""

import collections

import numpy as np
import pytest

import apollo_tvm
from apollo_tvm.frontend.torch.source import torch_fingerprint
from tests.frontend.torch_helpers import Function, assert_as_torch, random, torch

nn, Dim = torch.nn, torch.export.Dim
Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, x, Y, negate=False):
        return {"gap": Y - x if negate else x - Y, "none": None, "ends": Pair(x.min(), [x, Y.max()])}


def exported(function, *tensors, **dims):
    """`dims` are the dynamic ones of the first tensor, as `d0=`, `d1=`."""
    first = {int(name[1:]): dim for name, dim in dims.items()}
    return torch.export.export(
        Function(function), tensors, dynamic_shapes=((first, *[None] * len(tensors[1:])),)
    )


def test_inputs_and_nested_results_keep_their_names():
    same = np.zeros(3, np.float32)
    model = apollo_tvm.compile(Nested(), {"negate": True, "Y": same, "x": same})
    assert list(model.input_names) == ["x", "Y"]
    assert list(model.output_names) == ["gap", "ends.low", "ends.high.0", "ends.high.1"]
    x, y = random(3), random(3, seed=1)
    assert_as_torch(model, lambda x, y: [y - x, x.min(), x, y.max()], x, y)


def test_shapes_override_the_examples_and_weights_are_copied():
    module, x = nn.Linear(3, 2), random(5, 3)
    model, want = apollo_tvm.compile(module, random(1, 3), shapes={"input": (5, 3)}), module(x).detach()
    nn.init.zeros_(module.weight)
    torch.testing.assert_close(model(x), want)


def test_one_transformer_serves_every_batch_and_length():
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True).eval()
    program = torch.export.export(layer, (random(2, 5, 16),), dynamic_shapes=({0: Dim("b"), 1: Dim("n")},))
    model = apollo_tvm.compile(program)
    assert not model.plan.fallbacks
    for batch, length in ((1, 1), (3, 37)):
        assert_as_torch(model, layer, random(batch, length, 16))


def test_arithmetic_on_sizes():
    def function(x):
        n = x.shape[0]
        halves = torch.cat([x[1:], x[: n // 2], x[-1:]]).flatten()
        return halves / n, torch.arange(n) > n - 2, x.var(0), nn.functional.pad(x.T, (1, n)), x.repeat(2, n)

    model = apollo_tvm.compile(exported(function, random(8, 3), d0=Dim.DYNAMIC))
    for n in (4, 11):
        assert_as_torch(model, function, random(n, 3))


@pytest.mark.parametrize("saved", [False, True])
def test_sizes_outside_what_was_traced_are_refused(saved, tmp_path):
    def branching(x):
        return x + 1 if x.shape[0] > 4 and x.shape[0] % 2 == 0 else x - 1

    program = exported(branching, random(8), d0=Dim.DYNAMIC(max=10))
    if saved:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    model = apollo_tvm.compile(program)
    assert_as_torch(model, branching, random(6))
    for n in (4, 7, 12):
        with pytest.raises(apollo_tvm.InputError, match=f"exported program.* is {n}"):
            model(random(n))


def test_examples_fix_a_programs_dimensions():
    program = exported(torch.exp, random(4, 8), d0=(n := Dim("n", max=6)), d1=2 * n)
    model = apollo_tvm.compile(program, [random(3, 6)])
    assert_as_torch(model, torch.exp, random(3, 6))
    with pytest.raises(apollo_tvm.InputError, match="expected shape 3x6"):
        apollo_tvm.compile(program, [random(3, 5)])
    with pytest.raises(apollo_tvm.InputError, match="break the condition"):
        apollo_tvm.compile(program, [random(7, 14)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    """Summed in a half type, ones would stop counting at 2048 or at 256."""
    layers = nn.Conv1d(1024, 2, 4), nn.Linear(4096, 2), nn.LayerNorm(4), nn.BatchNorm1d(1024)
    for layer in layers:
        nn.init.ones_(layer.to(dtype).eval().weight)

    def function(x):
        return layers[0](x), layers[1](x.flatten(1)), layers[2](x), layers[3](x), x.sum(), x.softmax(1)

    module, x = Function(function), (random(1, 1024, 4).abs() + 1).to(dtype)
    module.layers = nn.ModuleList(layers)
    assert_as_torch(apollo_tvm.compile(module, x), module, x, tolerance=2 * torch.finfo(dtype).eps)


def test_any_operator_may_prepare_a_weight():
    module = nn.Linear(3, 3)
    module.forward = lambda x: x @ torch.linalg.matrix_exp(module.weight)
    assert_as_torch(apollo_tvm.compile(module, random(2, 3)), module, random(2, 3))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (
            Function(lambda x: x.lgamma().exp().erfinv()),
            "operators: aten.lgamma.default, aten.erfinv.default; export it to ONNX",
        ),
        (nn.Dropout(), r"call \.eval\(\)"),
        (nn.BatchNorm1d(3), r"changes 'running_mean'.* call \.eval\(\)"),
        (Function(lambda x: x.add_(1) * 2), "in place"),
        (Function(lambda x: x if x.sum() > 0 else -x), "torch.export cannot trace Function"),
        (Function(lambda x: x[x > 0]), "depend|arithmetic"),
        (Function(lambda x: x.to(torch.complex64)), "complex64 is not supported"),
        (Function(lambda x: torch.linalg.inv(x[:, :2])), "side effects: aten._linalg_check_errors"),
        (Function(lambda x: None), "returns no tensors"),
    ],
)
def test_what_cannot_be_compiled_right_is_refused(module, message):
    with pytest.raises(apollo_tvm.ModelError, match=message):
        apollo_tvm.compile(module, random(2, 3))


@pytest.mark.parametrize(("examples", "message"), [(None, "needs example_inputs"), ({"z": 1}, "do not fit")])
def test_a_module_needs_fitting_examples(examples, message):
    with pytest.raises(apollo_tvm.InputError, match=message):
        apollo_tvm.compile(Nested(), examples)


def test_the_fingerprint_follows_code_weights_and_shapes():
    def digest(slope=0.1, weight=1.0, rows=2):
        module = nn.Sequential(nn.Linear(3, 3, bias=False), nn.LeakyReLU(slope))
        nn.init.constant_(module[0].weight, weight)
        return torch_fingerprint(module, [random(rows, 3)])

    assert digest() == digest()
    assert len({digest(), digest(slope=0.2), digest(weight=2), digest(rows=4)}) == 4


def test_a_tensor_that_carries_its_sign_as_a_flag_is_read_with_it():
    x = torch.tensor([3 + 4j]).conj().imag
    assert apollo_tvm.compile(torch.nn.Identity(), [torch.zeros(1)])(x).tolist() == [-4]


def test_refused_attributes_are_listed_with_unsupported_operators():
    def f(x):
        pooled = torch.nn.functional.avg_pool2d(x.lgamma(), 2, divisor_override=3)
        return torch.linalg.det(pooled.long().pow(pooled.long()).float())

    with pytest.raises(apollo_tvm.ModelError, match="lgamma.*det.*; .*divisor_override.*; .*natural number"):
        apollo_tvm.compile(Function(f), [random(1, 4, 4)])
