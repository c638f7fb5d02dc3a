"""What each release wrote opens whole. A folder has the name of the release's commit.

That release made the files from `model.onnxtxt` and `state.onnxtxt`, for x86-64-v2 and two threads.
A log keeps its verdicts and its first measurements. An export lacks the libraries that every export shares.
"""

import json
import pickle
import platform
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from tvm.target import Target

import apollo_tvm
from apollo_tvm.cost.records import Verdict, read_logs
from apollo_tvm.runtime import model_file, native
from tests.helpers import assert_close, machine, normal
from tests.interface.exported import through_c

IDS = np.arange(-9, 9).reshape(2, 9)
on_x86_linux = pytest.mark.skipif(
    (platform.machine(), sys.platform) != ("x86_64", "linux"), reason="it needs x86-64 Linux"
)


def each_release_with(name):
    releases = [path.parent for path in Path(__file__).parent.glob(f"*/{name}")]
    assert releases
    return pytest.mark.parametrize("release", releases, ids=lambda path: path.name)


def source(release):
    return onnx.parser.parse_model((release / "model.onnxtxt").read_text())


def assert_right(model, release):
    reference = onnxruntime.InferenceSession(source(release).SerializeToString())
    for inputs in ({"ids": IDS, "pairs": np.array(True)}, {"ids": IDS[:1], "pairs": np.array(False)}):
        assert_close(model(**inputs), reference.run(None, inputs))


@on_x86_linux
@each_release_with("model.apollo")
def test_its_saved_model_runs_and_keeps_its_checks(release, tmp_path):
    apollo_tvm.load(release / "model.apollo").save(tmp_path / "again")
    for model in map(apollo_tvm.load, (release / "model.apollo", tmp_path / "again")):
        assert_right(model, release)
        with pytest.raises(apollo_tvm.InputError, match="in the branch that these inputs take"):
            model(IDS[:1], True)
        with pytest.raises(apollo_tvm.InputError, match="'ids' holds 96, and only -96 to 95 are valid"):
            model([[96]], False)


@on_x86_linux
@each_release_with("log.jsonl")
def test_its_log_hits_every_kernel_that_is_still_the_same(release):
    log = release / "log.jsonl"
    with machine(name="x86-64-v2", l2_bytes=512 << 10):
        model = apollo_tvm.compile(
            source(release), target=Target({"kind": "llvm", "mcpu": "x86-64-v2"}), tuning_log=log
        )
    gone = release.name == "27e20bd"  # its maximum over a reshaped open length has lost a remainder
    assert (
        model.plan.tuning["hit"] + gone == sum(isinstance(record, Verdict) for record in read_logs(log)) > 1
    )
    assert_right(model, release)


@each_release_with("plan.json")
def test_its_plan_loses_no_field(release):
    text = (release / "plan.json").read_text(encoding="utf-8")
    stored, again = (
        json.loads(each)["kernels"] for each in (text, apollo_tvm.Plan.from_json(text).to_json())
    )
    assert [{name: new[name] for name in old} for old, new in zip(stored, again, strict=True)] == stored


@on_x86_linux
@each_release_with("model.apollo")
def test_its_saved_model_outlives_the_pin_while_tvm_reads_its_bytecode(release, monkeypatch):
    monkeypatch.setattr(model_file, "TVM_VERSION", "0.31.0")
    assert_right(apollo_tvm.load(release / "model.apollo"), release)
    program = model_file.read_program(release / "model.apollo")
    with pytest.raises(apollo_tvm.ModelError, match="cannot read this model's bytecode"):
        replace(program, bytecode=program.bytecode.replace(b"0.14", b"0.13", 1)).start(native.CPU)


@on_x86_linux
@each_release_with("model.pickle")
def test_its_pickled_model_runs(release):
    assert_right(pickle.loads((release / "model.pickle").read_bytes()), release)


@on_x86_linux
@each_release_with("state.apollo")
def test_its_model_with_state_and_its_pickled_state_go_on(release):
    first, step = np.arange(24, dtype="float32").reshape(1, 3, 8), normal(1, 1, 8)
    loaded = apollo_tvm.load(release / "state.apollo").new_state()
    assert_close(loaded(first), first - 23)
    for state in (loaded, pickle.loads((release / "state.pickle").read_bytes())):
        assert_close(state(step), step - 23)
        assert_close(state.tensors()["old"], np.concatenate([first, step], 1))


@on_x86_linux
@each_release_with("export")
def test_its_export_runs_with_the_library_of_today(release, tmp_path):
    apollo_tvm.load(release / "model.apollo").export(folder := tmp_path / "export")
    shutil.copytree(release / "export", folder, dirs_exist_ok=True)
    assert_right(through_c(folder), release)


@each_release_with("cost_model.json")
def test_its_cost_model_plans(release):
    model = apollo_tvm.compile(source(release), cost_model=release / "cost_model.json", measure=False)
    assert "own model" in {kernel.chosen_by for kernel in model.plan.kernels}
    assert_right(model, release)
