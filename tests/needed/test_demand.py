"""Only the region that a result reads is computed."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.errors import InputError
from tests.cuda.devices import emulated, needs_emulator
from tests.helpers import assert_close, normal, relax_module


class Chain(nn.Module):
    """Some operators on `[batch, 12, 16]`, and then a reader of a part."""

    def __init__(self, steps, reader):
        super().__init__()
        torch.manual_seed(0)
        self.steps, self.reader = steps, reader
        self.linear, self.convolution = nn.Linear(16, 16), nn.Conv1d(12, 12, 3, padding=1)
        self.requires_grad_(False)

    def forward(self, x, rows):
        for step in self.steps:
            x = STEPS[step](self, x)
        return READERS[self.reader](x, rows)


STEPS = {
    "linear": lambda m, x: m.linear(x),
    "residual": lambda m, x: x + m.linear(x).relu(),
    "convolution": lambda m, x: x + m.convolution(x),
    "norm": lambda m, x: functional.layer_norm(x, (16,)),
    "attention": lambda m, x: (x @ x.mT / 4).softmax(-1) @ x,
    "rotation": lambda m, x: torch.cat([-x[..., 8:], x[..., :8]], -1) * x,
    "shift": lambda m, x: functional.pad(x, (0, 0, 1, 0))[:, :-1] + x,
    "pool": lambda m, x: functional.avg_pool1d(x, 3, 1, 1),
}
READERS = {
    "first": lambda x, rows: x[:, 0],
    "last": lambda x, rows: x[:, -1],
    "crop": lambda x, rows: x[:, 2:7, 11:],
    "two crops": lambda x, rows: x[:, :2, :4] + x[:, 3:5, 2:6],
    "strided": lambda x, rows: x[:, 1::3, ::2],
    "gather": lambda x, rows: x[:, rows],
    "of each sample": lambda x, rows: x.gather(1, x[:, :, :1].argmax(1, True).expand(-1, -1, 16)),
    "one sample": lambda x, rows: x[1],
}


def compiled(module, is_open=False):
    shapes = ({0: torch.export.Dim.DYNAMIC}, None) if is_open else None
    return apollo_tvm.compile(torch.export.export(module, inputs(3), dynamic_shapes=shapes), measure=False)


def inputs(batch):
    return torch.from_numpy(normal(batch, 12, 16)), torch.tensor([7, -1, 7])


def check_a_random_chain(seed):
    draw = random.Random(seed)
    module = Chain(draw.choices(list(STEPS), k=draw.randint(1, 4)), list(READERS)[seed % len(READERS)])
    model, given = compiled(module, is_open := draw.random() < 0.5), inputs(5 if is_open else 3)
    assert_close(model(*given).numpy(), module.double()(given[0].double(), given[1]).numpy(), 1e-4)
    return model


@pytest.mark.parametrize("seed", range(len(READERS)))
def test_random_chains_give_what_their_whole_results_would(seed):
    check_a_random_chain(seed)


def test_one_row_of_attention_takes_one_query_and_all_keys():
    plan = compiled(Chain(["attention", "norm", "residual"], "last")).plan
    spaces = [stage.space for kernel in plan.kernels for stage in kernel.stages]
    assert all(space.count("< 12") + space.count("< 36") <= 1 for space in spaces), spaces
    assert [note.split(" elements")[0] for note in plan.skipped] == ["only 48 of the 576"]


@pytest.mark.parametrize(("picked", "is_narrowed"), [(1, True), (24, False)])
def test_a_product_stays_whole_if_each_row_picks_many_columns(picked, is_narrowed):
    x, w, columns = normal(20, 16), normal(16, 64), np.arange(20 * picked).reshape(20, -1) * 7 % 64
    module = relax_module(lambda _, x, w, at: R.gather_elements(R.matmul(x, w), at, 1), x, w, columns)
    model = apollo_tvm.compile(module)
    assert_close(model(x, w, columns), np.take_along_axis(x.astype(float) @ w, columns, 1))
    assert bool(model.plan.skipped) == is_narrowed


def test_rows_that_each_pick_a_matrix_are_shared_among_the_cores():
    x, table, picks = normal(200, 1, 64), normal(8, 64, 256), np.arange(200) * 5 % 8
    module = relax_module(lambda _, x, at: R.matmul(x, R.take(relax.const(table), at, 0)), x, picks)
    model = apollo_tvm.compile(module, threads=2, measure=False)
    assert_close(model(x, picks), x.astype(float) @ table[picks])
    assert [kernel.tile.endswith("of 200") for kernel in model.plan.kernels] == [True]


def test_a_gather_that_has_moved_still_checks_its_indices():
    model, (x, rows) = compiled(Chain(["linear", "norm"], "gather")), inputs(3)
    assert model.plan.skipped
    with pytest.raises(InputError, match="holds 19"):
        model(x, rows + 12)


@needs_emulator
def test_it_applies_on_cuda():
    a, b = normal(40, 24), normal(24, 32)
    model = emulated(relax_module(lambda _, a, b: R.strided_slice(R.matmul(a, b), [0], [3], [9]), a, b))
    assert_close(model(a, b), a[3:9].astype(float) @ b)
    assert model.plan.skipped
