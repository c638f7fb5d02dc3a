"""Products of two bfloat16 operands, by the instruction that takes them in pairs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.targets.cpu.dots import BFLOAT16_PAIRS
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, machine, normal, on_x86, relax_module
from tests.kernels.test_integers import PORTABLE

IN_PLAIN_ARITHMETIC = replace(BFLOAT16_PAIRS, feature=None, lanes=None, intrinsic=None)
on_each_instruction = [machine, lambda: machine(dots=(IN_PLAIN_ARITHMETIC, *PORTABLE))]


def halves(*shape):
    return normal(*shape, dtype=bfloat16)


@settings(max_examples=16)
@given(
    cpu=st.sampled_from(on_each_instruction),
    rows=st.sampled_from([16, 37, 70, None]),
    depth=st.sampled_from([2, 6, 37, 64, 2100]),
    columns=st.sampled_from([2, 16, 29, 100]),
    right=st.sampled_from(["input", "transposed", "constant"]),
)
def test_a_matmul_keeps_its_infinities_to_their_rows_and_columns(cpu, rows, depth, columns, right):
    a, b = halves(rows or 19, depth), halves(depth, columns)
    a[3, 0], b[-1, 1] = np.inf, np.inf
    given = b.T.copy() if right == "transposed" else b

    def graph(_, a, w):
        w = {"input": w, "transposed": R.permute_dims(w), "constant": relax.const(b)}[right]
        return R.matmul(R.astype(a, "bfloat16"), w, out_dtype="float32")

    with cpu():
        model = apollo_tvm.compile(relax_module(graph, (rows or tirx.Var("m", "int64"), depth), given))
    with np.errstate(invalid="ignore"):
        assert_close(model(a.astype(np.float32), given), np.einsum("ik,kj", a.astype(float), b.astype(float)))


@pytest.mark.parametrize("cpu", on_each_instruction)
def test_a_padded_convolution(cpu):
    x, w = halves(1, 9, 11, 6), halves(3, 3, 6, 20)

    def graph(_, x, w):
        return R.nn.conv2d(x, w, padding=1, data_layout="NHWC", kernel_layout="HWIO", out_dtype="float32")

    with cpu():
        model = apollo_tvm.compile(relax_module(graph, x, w))
    image, taps = (torch.from_numpy(each.astype(float)) for each in (x, w))
    want = torch.conv2d(image.permute(0, 3, 1, 2), taps.permute(3, 2, 0, 1), padding=1)
    assert_close(model(x, w), want.permute(0, 2, 3, 1).numpy())


@on_x86
@pytest.mark.parametrize(
    ("cpu", "left", "is_used"),
    [
        ("znver4", halves(32, 64), True),
        ("znver4", halves(32, 63), False),
        ("znver4", halves(4, 64), False),
        ("znver4", normal(32, 64), False),
        ("znver3", halves(32, 64), False),
        ("sapphirerapids", halves(32, 64), False),
    ],
)
def test_pairs_are_used_only_where_they_pay_and_are_exact(cpu, left, is_used):
    def graph(_, a, b):
        return R.matmul(a, R.astype(b, left.dtype.name))

    module = relax_module(graph, left, halves(left.shape[1], 48))
    built = apollo_tvm.pipeline(CpuTarget.spec_of(cpu))(module).attrs["external_mods"]
    assert any("vdpbf16ps" in each.inspect_source("asm") for each in built) is is_used
