"""The CPU as it is, against LLVM's own reading of it, and under QEMU's models of others."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import onnx
import pytest
import tvm
from tvm.target import codegen

import apollo_tvm
from apollo_tvm.runtime.host import runtime
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.target import CpuTarget
from apollo_tvm.targets.target import emitted_features
from tests.helpers import assert_close, normal, on_x86, onnx_text
from tests.interface.exported import through_c

SOFTMAX = onnx_text("(float[n, 40] x) => (float[] y)", "y = Softmax(x)")
under_qemu = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it needs qemu-user")
pytestmark = on_x86


def test_every_extension_that_llvm_may_use_is_known_and_read_as_llvm_reads_it():
    cpus = codegen.llvm_get_cpu_archlist(CpuTarget.spec_of())
    names = {name for cpu in cpus for name in emitted_features(CpuTarget.spec_of(cpu))}
    ours = {name: runtime().apollo_has_extension(name.encode(), len(name)) for name in names}
    llvms = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    assert {"avxifma", "avx512vnni"} <= names and -1 not in ours.values()
    assert {name for name in names if name in llvms and bool(llvms[name]) != ours[name]} == set()


def test_a_default_build_leaves_out_what_is_hidden_and_what_it_never_uses():
    with mock.patch("apollo_tvm.targets.cpu.target.absent_features", lambda wanted: wanted & {"avx"}):
        target, code = target_of("cpu"), str(apollo_tvm.explain(SOFTMAX, code="asm"))
    assert not [name for name in target.machine.features if name.startswith(("avx", "sse4a"))]
    assert "xmm" in code and "ymm" not in code and "zmm" not in code


@under_qemu
@pytest.mark.parametrize(("cpu", "runs"), [("Haswell", True), ("Haswell,-avx2", True), ("core2duo", False)])
def test_an_export_takes_the_code_that_its_cpu_has(tmp_path, cpu, runs):
    model = apollo_tvm.compile(SOFTMAX, target=[CpuTarget.spec_of(f"x86-64-v{n}") for n in (2, 3, 4)])
    model.export(tmp_path / "model")
    program, x = through_c(tmp_path / "model", emulator=["qemu-x86_64", "-cpu", cpu]), normal(3, 40)
    if runs:
        assert_close(program(x), model(x))
    else:
        with pytest.raises(ValueError, match="compiled for x86-64-v2, and this CPU lacks"):
            program(x)


@under_qemu
@pytest.mark.slow
def test_a_cpu_that_hides_what_its_name_promises_compiles_and_runs():
    code = f"""import apollo_tvm, numpy, onnx.parser
model = apollo_tvm.compile(onnx.parser.parse_model({json.dumps(onnx.printer.to_text(SOFTMAX))}), cache=False)
print(model._program.machine.cpu, model(numpy.ones((3, 40), "f")).sum().round(3))"""
    command = ["qemu-x86_64", "-cpu", "Skylake-Server", sys.executable, "-c", code]  # QEMU has no AVX-512
    assert subprocess.check_output(command, text=True).split() == ["skylake-avx512", "3.0"]
