import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import pytest

from apollo_tvm.targets.cuda.codegen import nvrtc
from devtools.emulator import check, emulate, has_compiler, toolchain
from tests.helpers import onnx_text

pytestmark = [
    pytest.mark.skipif(not has_compiler(), reason="g++ is not installed"),
    pytest.mark.skipif(not nvrtc.is_installed(), reason="the cuda extra is not installed"),
]

SCRIPT = Path(__file__).parents[2] / "scripts/check_cuda.py"


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "softmax.onnx"
    onnx.save(onnx_text("(float[7, 100] x) => (float[7, 100] y)", "y = Softmax(x)"), path)
    return str(path)


@pytest.fixture
def run(monkeypatch, capsys):
    def status_and_output(*arguments):
        monkeypatch.setattr(sys, "argv", ["check_cuda.py", *arguments])
        with pytest.raises(SystemExit) as stop:
            check.main()
        return stop.value.code, capsys.readouterr().out

    return status_and_output


def test_a_sound_model_passes_with_a_table(model):
    result = subprocess.run([sys.executable, SCRIPT, model], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for word in ("grid", "block", "registers", "shared", "spilled", "_kernel", "largest error", "passed"):
        assert word in result.stdout


def test_wrong_results_fail(model, run, monkeypatch):
    right = check.reference_outputs
    monkeypatch.setattr(check, "reference_outputs", lambda job: [y + 0.5 for y in right(job)])
    status, output = run(model)
    assert status == 1
    assert "failed: wrong by 0.5" in output


def test_a_fault_fails(model, run, monkeypatch):
    monkeypatch.setattr(check, "emulate", partial(emulate, edit=lambda s: s.replace("threadIdx.x", "0")))
    status, output = run(model)
    assert status == 1
    assert "_kernel: block 0, thread" in output


def test_a_spill_fails(model, run, monkeypatch):
    real = check._resources
    monkeypatch.setattr(
        check, "_resources", lambda *a: {name: replace(r, spilled_bytes=8) for name, r in real(*a).items()}
    )
    status, output = run(model)
    assert status == 1
    assert "spills 8 bytes" in output


def test_a_missing_file_is_one_line(run):
    message, _ = run("missing.onnx")
    assert "missing.onnx" in message and "\n" not in message


def test_an_unknown_architecture_is_one_line(model, run):
    message, _ = run(model, "--arch", "sm_1")
    assert "sm_1" in message and "\n" not in message


@pytest.mark.parametrize(
    ("module", "probe", "cause"),
    [(nvrtc, "_toolkit", "install the `cuda` extra"), (toolchain, "has_compiler", "g++, which is not")],
)
def test_a_missing_tool_is_one_line(model, run, monkeypatch, module, probe, cause):
    nvrtc.compile_source.cache_clear()
    monkeypatch.setattr(module, probe, lambda: None)
    message, _ = run(model)
    assert cause in message and "\n" not in message
