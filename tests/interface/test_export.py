"""Models for C programs, and for several CPUs at once."""

import platform
import shutil
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, normal, on_x86, onnx_text
from tests.interface.exported import through_c

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("cc"), reason="it needs Linux and cc"
)
NAME = 'x"); %s \\ ü */'
TABLE, X, AT = normal(80, 72), normal(6, 40).round(), np.array([3, -1, 0])


def graph():
    model = onnx_text(
        "(float[n, 40] x, int64[m] at) => (float[] y, int64[] set, float[] rows, int64[] lengths)",
        """pairs = Constant<value = int64[2] {-1, 80}>()  wide = Reshape(x, pairs)  y = MatMul(wide, table)
        negative = Neg(x)  set = NonZero(negative)  rows = Gather(table, at)  lengths = Shape(set)""",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    model.graph.input[0].name = model.graph.node[1].input[0] = model.graph.node[3].input[0] = NAME
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model"
    apollo_tvm.compile(graph()).export(path)
    return path


@pytest.fixture(scope="module")
def program(folder):
    return through_c(folder)


@pytest.mark.parametrize("rows", [6, 2])
def test_c_gives_what_onnx_runtime_gives(program, rows):
    session = onnxruntime.InferenceSession(graph().SerializeToString())
    assert_close(program(X[:rows], AT), session.run(None, {NAME: X[:rows], "at": AT}))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "has 2 inputs and 4 outputs, not 1 and 4"),
        ([X.astype(float), AT], f"input '{NAME}': expected dtype float32, got float64"),
        ([X[0], AT], "expected a shape of rank 2, got rank 1"),
        ([X[:, :39], AT], "axis 1 has length 39, but must have 40"),
        ([X[:3], AT], "needs"),
        ([X, AT + 100], "outside its axis"),
    ],
)
def test_bad_arguments_return_an_error_and_its_text(program, inputs, message):
    with pytest.raises(ValueError, match="^1: error: ") as raised:
        program(*inputs)
    assert message in str(raised.value)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two exports, which answer 13 and 300, and a program whose libraries lie in the folder "live"."""
    site = tmp_path_factory.mktemp("site")
    for name, op, weight in (("old", "Abs", 10), ("new", "Neg", -303)):
        source = onnx_text("(int64[1] x) => (float[] y)", f"row = Gather(w, x)  y = {op}(row)")
        source.graph.initializer.append(
            onnx.numpy_helper.from_array(np.arange(8192, dtype="f") + weight, "w")
        )
        apollo_tvm.compile(source).export(site / name)
    linked = ["-Iold", "-Lold", "-lapollo", "-Wl,-rpath,$ORIGIN/live", "-Wl,-rpath-link,old"]
    subprocess.run(["cc", Path(__file__).with_name("reopen.c"), *linked, "-o", "serve"], cwd=site, check=True)
    return site


def overwritten(name, at):
    return f"printf damage | dd of=live/{name} bs=1 seek={at} conv=notrunc status=none"


@pytest.mark.parametrize(
    ("command", "second"),
    [
        ("cp new/* live", "300"),
        ("rm -r live && cp -r new live", "300"),
        ("rm -r live", "refused"),
        ("truncate -s 0 live/*", "refused"),
        *((f"cp new/{name} live", "refused") for name in ("weights.bin", "code0.so", "model.so")),
        *((f"truncate -s -8 live/{name}", "refused") for name in ("weights.bin", "code0.so", "model.so")),
        *((overwritten(name, 1000), "refused") for name in ("weights.bin", "code0.so", "model.so")),
    ],
)
def test_nothing_that_happens_to_the_folder_reaches_an_open_model(site, command, second):
    shutil.rmtree(site / "live", ignore_errors=True)
    shutil.copytree(site / "old", site / "live")
    assert subprocess.check_output(["./serve", command], cwd=site, text=True).split() == ["13", "13", second]


@pytest.mark.parametrize("name", ["codec.so", "code7.so", "libtvm_mine.so", "weights.bin", "model.so"])
def test_a_users_file_is_never_replaced_or_deleted(folder, tmp_path, name):
    mine = tmp_path if (folder / name).exists() else shutil.copytree(folder, tmp_path / "copy")
    (mine / name).write_text("mine")
    with pytest.raises(apollo_tvm.InputError, match=f"it holds {name}"):
        apollo_tvm.compile(onnx_text("(float[2] x) => (float[] y)", "y = Neg(x)")).export(mine)
    assert (mine / name).read_text() == "mine"


def test_only_an_earlier_export_is_replaced(cli, folder, tmp_path):
    onnx.save(onnx_text("(float[n] x) => (float[] y)", "y = Neg(x)"), tmp_path / "m.onnx")
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert cli("compile", tmp_path / "m.onnx", "--export", copy)[0] == 0
    assert_close(through_c(copy)(X[0]), -X[0])
    (copy / "notes.txt").touch()
    assert "it holds notes.txt" in cli("compile", tmp_path / "m.onnx", "--export", copy)[0]


def test_what_needs_python_is_named(tmp_path):
    with pytest.raises(apollo_tvm.ModelError, match="Unique runs in Python"):
        apollo_tvm.compile(onnx_text("(float[n] x) => (float[] y)", "y = Unique(x)")).export(tmp_path / "out")


@on_x86
def test_one_file_serves_several_cpus_with_one_copy_of_the_weights(tmp_path):
    bert, levels = workloads.bert(1, 20, 128, words=50), ["x86-64-v2", "x86-64-v4", "x86-64-v3"]
    model = apollo_tvm.compile(bert.to_onnx(), target=list(map(CpuTarget.spec_of, levels)))
    model.save(tmp_path / "first")
    apollo_tvm.load(tmp_path / "first").save(path := tmp_path / "model")
    stored = sum(each.file_size for each in zipfile.ZipFile(path).infolist() if "weights/" in each.filename)
    assert stored <= sum(weight.nbytes for weight in bert.weights) + 64  # a line for empty constants
    assert_close(apollo_tvm.load(path)(**bert.inputs), bert.reference())
    with mock.patch("apollo_tvm.runtime.program.absent_features", {"avx2"}.intersection):
        oldest = apollo_tvm.load(path)
    assert oldest._program.machine.cpu == "x86-64-v2"
    assert_close(oldest(**bert.inputs), bert.reference())
    model.export(tmp_path / "exported")
    assert_close(through_c(tmp_path / "exported")(**bert.inputs), bert.reference())
