import json
import os
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.bench.measure import Measurement, check_outputs
from apollo_tvm.bench.tables import suite_table
from apollo_tvm.explaining.folding import Run, fold_repeats
from apollo_tvm.explaining.page import render_page
from tests.helpers import assert_close, normal, on_x86, onnx_text

NAME = 'in/[bold]é "<script>alert(1)</script>$x'


@pytest.fixture
def model(tmp_path):
    proto = onnx_text("(float[rows, 40] x) => (float[rows, 40] file)", "file = Softmax(x)")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = NAME
    onnx.save(proto, tmp_path / "my model.onnx")
    return tmp_path / "my model.onnx"


@pytest.mark.parametrize("named", [True, False])
def test_run_reads_and_writes_npz(cli, model, tmp_path, named):
    x = normal(3, 40)
    np.savez(tmp_path / "x.npz", **{NAME if named else "arr_0": x})
    code, printed = cli("run", model, "--inputs", tmp_path / "x.npz", "--output", tmp_path / "y.npz")
    assert code == 0
    assert "in 1 kernel" in printed
    assert_close(np.load(tmp_path / "y.npz")["file"], np.exp(x) / np.exp(x).sum(1, keepdims=True))


@pytest.mark.parametrize("shape", ["5x40", "5,40", "5×40", "[5, 40]"])
def test_shapes_as_people_type_them(cli, model, shape):
    assert "file: float32 5x40" in cli("run", model, "--shape", f"{NAME}={shape}")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "has the open shape rows x 40: give --inputs, or --shape"),
        (["--shape", "y=1x40"], "unknown input 'y'"),
        (["--shape", "1x40"], "write it as NAME=1x128"),
        (["--shape", f"{NAME}=1x41"], "expected shape rows x 40, got 1x41"),
        (["--inputs", "absent.npz"], "cannot read absent.npz"),
        (["--inputs", __file__], "is not an .npz file"),
        (["--output", "absent/y.npz"], "its folder does not exist"),
    ],
)
def test_a_mistake_is_one_line(cli, model, arguments, message):
    code, _ = cli("run", model, *arguments)
    assert message in code
    assert "\n" not in code


@pytest.mark.slow
def test_bench_checks_and_times_each_engine(cli, model, tmp_path):
    quick = ["--rounds", 1, "--seconds", 0.01, "--json", tmp_path / "times.json", "--shape", f"{NAME}=4x40"]
    code, printed = cli("bench", model, "--against", "stock,onnxruntime", "--ablation", *quick)
    (row,) = json.loads((tmp_path / "times.json").read_text())["models"].values()
    assert code == 0
    assert "parallel and vectorised schedules. The fastest peer (onnxruntime) takes" in printed
    assert list(row) == ["layers=0", "layers=1", "layers=2", "apollo", "stock", "onnxruntime"]
    assert all(
        name in printed and result["seconds"] and result["error"] < 1e-6 for name, result in row.items()
    )
    assert [row[name]["kernels"] for name in ("layers=1", "apollo")] == [3, 1]


@pytest.mark.slow
@on_x86
def test_a_bench_for_an_older_cpu_leaves_inductor_working(cli, tmp_path):
    quick = ["--against", "inductor", "--rounds", 1, "--seconds", 0.01, "--json", tmp_path / "times.json"]
    for cpu in (["--cpu", "x86-64-v3"], ["--cpu", "x86-64-v2"], []):
        assert cli("bench", "bias_gelu", *quick, *cpu)[0] == 0
        assert json.loads((tmp_path / "times.json").read_text())["models"]["bias_gelu"]["inductor"]["seconds"]


@pytest.mark.parametrize("wrong", [1.01, np.nan, np.inf])
def test_a_wrong_result_is_not_timed(wrong):
    result = Measurement(rounds=[1.0])
    check_outputs([np.array([wrong, np.nan], np.float32)], [np.array([1, np.nan])], result)
    assert result.failure.startswith("wrong by")
    assert result.seconds is None


def test_the_suites_score_is_against_the_fastest_peer_of_each_row():
    def row(**seconds):
        return {name: Measurement(rounds=[value]) for name, value in seconds.items()}

    table = suite_table(
        {"a": row(apollo=1, xla=2, openvino=9, stock=0.1), "b": row(apollo=1, xla=9, openvino=8)}
    )
    assert table.columns[-1].header == "peer / ours"
    assert list(table.columns[-1].cells) == ["2.00", "8.00", "4.00"]


def test_explain_says_what_each_kernel_is_and_why_it_ends(cli, model):
    code, printed = cli("explain", model, "--layers", 1, "--source")
    assert code == 0
    for expected in (
        NAME,
        "x-reduce",
        "md_hom(id, (++, max))",
        "tile:",
        "moved",
        "(two-reductions)",
        "T.parallel",
    ):
        assert expected in printed


def test_explain_profiles_a_saved_model(cli, model, tmp_path):
    assert cli("compile", model, "-o", saved := tmp_path / "model.apollo")[0] == 0
    code, printed = cli("explain", saved, "--profile", "--shape", f"{NAME}=3x40")
    assert code == 0 and "ms in kernels" in printed


def test_explain_gives_times_and_code_as_data(cli, model):
    _, printed = cli(
        "explain", model, "--shape", f"{NAME}=9x40", "--json", "--profile", "--source", "--language", "llvm"
    )
    data = json.loads(printed)
    (kernel,) = data["kernels"]
    assert kernel["measured_seconds"] > 0
    assert kernel["bytes_moved"] == 2 * 9 * 40 * 4
    assert "define" in data["sources"][kernel["name"]]
    assert apollo_tvm.Plan.from_json(printed).kernels[0].name == kernel["name"]


def test_repeated_layers_are_folded():
    assert fold_repeats(list("eabcabcabcz")) == [Run(0, 1, 1), Run(1, 3, 3), Run(10, 1, 1)]
    plan = apollo_tvm.compile(workloads.bert(layers=6, length=16, width=32, words=9).to_onnx(), layers=1).plan
    assert render_page("bert", plan, None, {}).count("<section") < len(plan.kernels) / 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_opens_in_a_browser_and_names_stay_text(cli, model, tmp_path):
    page = tmp_path / "plan.html"
    assert cli("explain", model, "--html", page, "--source")[0] == 0
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    assert shown.stdout.count('<g class="node') == 6
    assert "&lt;script&gt;alert(1)" in shown.stdout
    assert "<script" not in shown.stdout
    assert "http" not in page.read_text()
