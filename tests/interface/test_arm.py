"""Arm64 code under qemu-user. scripts/test_arm.sh fetches TVM's libraries for it, and runs these."""

import os

import numpy as np
import pytest
import transformers

import apollo_tvm
from apollo_tvm.runtime.host import library_for
from apollo_tvm.targets.cpu.target import CpuTarget
from devtools.case_graphs import CASES, check_case
from tests.helpers import assert_close, normal, onnx_text
from tests.interface.exported import through_c

RUNTIME = os.environ.get("ARM_RUNTIME")
under_qemu = pytest.mark.skipif(not RUNTIME, reason="run scripts/test_arm.sh")
BYTES = onnx_text("(int8[9, 100] a, int8[100, 21] b) => (int32[] y)", "y = MatMulInteger(a, b)")


@pytest.fixture
def on_arm(tmp_path):
    def build(source, examples=None, cpus=("neoverse-n1",), machine="neoverse-n1"):
        model = apollo_tvm.compile(source, examples, list(map(CpuTarget.spec_of, cpus)))
        model.export(tmp_path / "model", runtime=RUNTIME)
        qemu = ["qemu-aarch64", "-cpu", machine, "-L", "/usr/aarch64-linux-gnu"]
        return through_c(tmp_path / "model", "aarch64-linux-gnu-gcc", qemu)

    return build


@under_qemu
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, on_arm):
    check_case(path, on_arm)


@under_qemu
def test_minilm_at_one_layer(on_arm):
    import torch

    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536, "num_hidden_layers": 1}
    module = transformers.BertModel(transformers.BertConfig(**sizes)).eval().requires_grad_(False)
    ids = torch.arange(1000, 1019)[None]
    assert_close(on_arm(module, [ids])(ids.numpy()), [each.numpy() for each in module(ids).values()], 1e-4)


@under_qemu
@pytest.mark.parametrize("machine", ["cortex-a72", "neoverse-n1"])
def test_bytes_are_exact_with_and_without_sdot(machine, on_arm):
    a, b = ((normal(*shape) * 60).clip(-128, 127).astype(np.int8) for shape in ((9, 100), (100, 21)))
    (got,) = on_arm(BYTES, cpus=["cortex-a72", "neoverse-n1"], machine=machine)(a, b)
    np.testing.assert_array_equal(got, a.astype(int) @ b)


def test_the_code_uses_neon_and_sdot():
    assert "sdot" in str(apollo_tvm.explain(BYTES, target=CpuTarget.spec_of("neoverse-n1"), code="asm"))


def test_the_runtime_needs_no_static_helper():
    assert b"__aarch64_" not in library_for("aarch64 linux")
