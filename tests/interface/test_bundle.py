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
from apollo_tvm.runtime.model_file import read_program
from apollo_tvm.targets import target_of
from devtools.bundle.manifest import Manifest, Module
from devtools.bundle.pack import add_checks, add_cpu_rows, pack
from devtools.bundle.report import Report, Result
from devtools.bundle.rows import OPEN, ROWS
from devtools.bundle.timing import unlike_any
from devtools.bundle.trial import Trial
from devtools.case_graphs import CASES
from tests.cuda.devices import needs_nvrtc
from tests.helpers import on_x86

pytestmark = on_x86
WITHOUT_TVM = """
import pathlib, sys
sys.modules.update(onnx=None, relay_passes=None, torch=None, ziglang=None)
from devtools.bundle.checks import run_checks
from devtools.bundle.cores import seconds_by_cores
import apollo_tvm, tvm
here = pathlib.Path.cwd()
assert {pathlib.Path(each.__file__).resolve().parents[1] for each in (apollo_tvm, tvm)} == {here}
fewest = list(seconds_by_cores(here)["bias_add_grad"])[0]  # first, since the runner checks in another process
print(run_checks(here), fewest)
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    pack(folder, target_of("cpu"), ["bias_add_grad", "mdh_mask"], print)
    add_checks(folder, target_of("cpu"), CASES[:1])
    add_cpu_rows(folder, ["bias_add_grad"])
    return folder


def run(folder, *arguments):
    command = [sys.executable, "run.py", "--json", "out.json", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done, json.loads((folder / "out.json").read_text())


def test_saved_models_are_checked_and_timed_without_a_compiler(bundle):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TVM], cwd=bundle, text=True)
    assert printed == f"{dict.fromkeys([CASES[0].stem, 'decoder', 'encoder'])} 1\n"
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
    Manifest(None, {"byte_matmul": {}}).write(tmp_path)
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
    assert len(list(tmp_path.glob("modules/*.fatbin"))) == 1
    assert read_program(tmp_path / "modules/mdh_mask.3.apollo").machine.gpu
    assert all(module.kernels for module in Manifest.read(tmp_path).rows["mdh_mask"].values())


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16])
def test_a_result_of_any_type_can_be_spoilt_before_a_replay(dtype):
    spoilt = torch.zeros(1, dtype=dtype).fill_(unlike_any(dtype)).double()
    assert not spoilt.abs() < 2**31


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
    (folder / "modules/bias_add_grad.so").write_text("broken")
    done, data = run(folder, "--engines", "apollo", "stock")
    assert (done.returncode, data["version"], data["not_reached"]) == (0, 1, [])
    assert "stock failed on bias_add_grad" in done.stdout
    timed = [[bool(result["seconds"]) for result in row.values()] for row in data["rows"].values()]
    assert timed == [[True, False], [True, True]]


def test_the_runner_fails_if_ours_is_wrong(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    workloads = folder / "apollo_tvm/bench/workloads.py"
    workloads.write_text(workloads.read_text().replace("* -10000.0]", "* -10010.0]"))
    (folder / "checks/encoder/0.npz").write_text("broken")
    manifest = Manifest.read(folder)
    row = manifest.rows["mdh_mask"] | {"stock": Module(failure="did not build")}
    replace(manifest, rows={"mdh_mask": row}).write(folder)
    done, data = run(folder, "--engines", "apollo", "stock")
    failures = [(result["seconds"], result["failure"]) for result in data["rows"]["mdh_mask"].values()]
    assert done.returncode == 1 and "the check encoder failed" in done.stdout
    assert failures == [(None, "wrong by 0.001"), (None, "did not build")]
