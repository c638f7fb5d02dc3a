import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from apollo_tvm.bench.workloads import byte_matmul
from apollo_tvm.errors import InputError
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.codegen.nvrtc import is_installed
from devtools.bundle.fatbins import fatbin
from devtools.bundle.manifest import Manifest, Module
from devtools.bundle.pack import pack
from devtools.bundle.report import Report, Result
from devtools.bundle.rows import OPEN, ROWS
from devtools.bundle.trial import Trial

needs_nvrtc = pytest.mark.skipif(not is_installed(), reason="nvcc is not installed")

WITHOUT_TVM = """
import pathlib, sys
sys.modules.update(tvm=None, onnx=None, relay_passes=None, torch=None)
import numpy as np, tvm_ffi
from devtools.bundle import modules
from devtools.bundle import report
from devtools.bundle import rows
workload = rows.ROWS["bias_add_grad"]()
main = modules.load_main(pathlib.Path.cwd(), "bias_add_grad", "apollo", None)
result = np.from_dlpack(main(*map(tvm_ffi.from_dlpack, workload.inputs.values())))
print(np.abs(result - workload.reference()[0]).max())
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    pack(folder, target_of("cpu"), ["bias_add_grad", "mdh_mask"], print)
    return folder


def run(folder, *arguments):
    command = [sys.executable, "run.py", "--json", "out.json", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done, json.loads((folder / "out.json").read_text())


def test_a_module_runs_without_tvm_or_onnx(bundle):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TVM], cwd=bundle, text=True)
    assert float(printed) < 1e-2
    assert list(Manifest.read(bundle).rows["mdh_mask"]) == ["layers=1", "layers=2", "apollo", "stock"]
    assert not list(bundle.rglob("*compiler*"))


def test_packing_refuses_a_used_folder_and_an_unknown_workload(bundle, tmp_path):
    with pytest.raises(InputError, match="name a new or empty folder"):
        pack(bundle, target_of("cpu"), ["adam"], print)
    with pytest.raises(InputError, match="unknown workload 'adan'"):
        pack(tmp_path, target_of("cpu"), ["adan"], print)


@pytest.mark.parametrize("row", OPEN)
def test_an_open_row_is_built_for_any_size(row):
    first = OPEN[row]().to_onnx().graph.input[0]
    assert any(axis.dim_param for axis in first.type.tensor_type.shape.dim)


def test_bytes_are_checked_exactly(tmp_path, monkeypatch):
    monkeypatch.setitem(ROWS, "byte_matmul", partial(byte_matmul, 32, 512, 32))
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda _: None)  # it would outlast the test
    Manifest(None, "", {"byte_matmul": {}}).write(tmp_path)
    with torch.no_grad():  # a trial switches gradients off
        Trial(tmp_path, "byte_matmul", "eager", right := Result())
        exact = torch._int_mm
        monkeypatch.setattr(torch, "_int_mm", lambda a, b: exact(a, b) + 1)
        Trial(tmp_path, "byte_matmul", "eager", wrong := Result())
    assert (right.failure, right.error) == (None, 0)
    assert wrong.failure.startswith("wrong by")


@needs_nvrtc
def test_a_cuda_bundle_has_machine_code_for_both_compilers(tmp_path):
    pack(tmp_path, target_of("cuda"), ["mdh_mask"], print)
    assert {path.name.split("-")[0] for path in (tmp_path / "fatbins").iterdir()} == {"apollo", "stock"}
    assert all(module.kernels for module in Manifest.read(tmp_path).rows["mdh_mask"].values())


@needs_nvrtc
def test_only_stock_has_fast_math_and_a_shipped_fatbin_needs_no_nvcc(tmp_path, monkeypatch):
    source = 'extern "C" __global__ void k(float* x) { x[0] = x[1] / x[2]; }'
    ours, stock = (fatbin(tmp_path, source, "sm_90", stock) for stock in (False, True))
    assert len(stock) < len(ours)  # an exact division has a slow path
    monkeypatch.setenv("PATH", "")
    assert fatbin(tmp_path, source, "sm_90", True) == stock


def test_the_table_compares_with_stock_the_faster_peer_and_a_copy():
    def row(**times):
        return {name: Result(s, bytes_moved=500, failure=None if s else "x") for name, s in times.items()}

    rows = {
        "adam": row(apollo=1, stock=2, inductor=3, xla=1),
        "attention": row(apollo=1, stock=8, inductor=9, xla=None),
        "adam_large": row(apollo=1, stock=None, inductor=2, xla=3),
    }
    report = Report({"device": "made up"}, 1000, rows, ["mdh_mask"])
    lines = {line.split("  ")[0]: line.split() for line in report.table().splitlines()}
    assert lines["geometric mean, sub-graphs"][-2:] == ["4.00", "3.00"]
    assert lines["adam_large"][-2:] == ["2.00", "50%"]
    assert {"xla failed on attention: x", "out of time before mdh_mask"} < lines.keys()
    assert not report.ours_failed


@pytest.mark.slow
def test_the_runner_outlives_another_engines_failure(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    (folder / "modules/bias_add_grad.stock.so").write_text("broken")
    done, data = run(folder, "--engines", "apollo", "stock")
    assert (done.returncode, data["version"], data["not_reached"]) == (0, 1, [])
    assert "stock failed on bias_add_grad" in done.stdout
    timed = [[bool(result["seconds"]) for result in row.values()] for row in data["rows"].values()]
    assert timed == [[True, False], [True, True]]


def test_the_runner_fails_if_ours_is_wrong(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    workloads = folder / "apollo_tvm/bench/workloads.py"
    workloads.write_text(workloads.read_text().replace("* -10000.0]", "* -10010.0]"))
    manifest = Manifest.read(folder)
    row = manifest.rows["mdh_mask"] | {"stock": Module(failure="did not build")}
    replace(manifest, rows={"mdh_mask": row}).write(folder)
    done, data = run(folder, "--engines", "apollo", "stock")
    failures = [(result["seconds"], result["failure"]) for result in data["rows"]["mdh_mask"].values()]
    assert done.returncode == 1
    assert failures == [(None, "wrong by 0.001"), (None, "did not build")]
