"""`explain`, `tune` and the user's own cost model, on modules as TVM's users write them."""

import html
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, tirx
from tvm.relax import op as R
from typer.testing import CliRunner

import apollo_tvm
from apollo_tvm import InputError, Plan
from apollo_tvm.cli import application, compare_stock
from apollo_tvm.cost.limits import Level, Limits
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, normal, onnx_text, relax_module

SCRIPTS = Path(__file__).parents[2] / "scripts"
ODD = "de<code>"
SOURCE = """
import numpy as np
from tvm import relax, tirx

builder, weight = relax.BlockBuilder(), relax.const(np.ones((64, 96), "float32"))
for name, rows in (("prefill", tirx.Var("n", "int64")), ("decode", 1)):
    x = relax.Var("x" if name == "prefill" else "last", relax.TensorType((rows, 64), "float32"))
    with builder.function(name, [x]):
        builder.emit_func_output(relax.op.nn.softmax(relax.op.matmul(x, weight)))
module = builder.get()
"""


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("apollo_tvm.explaining.profile.SECONDS", 0)
    monkeypatch.setattr(compare_stock, "SECONDS", 0)


@pytest.fixture
def module():
    exec(SOURCE, names := {})
    return names["module"]


def measured(explanation):
    return {
        (kernel["function"], kernel["bound_by"]): kernel
        for kernel in json.loads(explanation.to_json())["kernels"]
    }


def test_an_explanation_is_the_pipelines_plan_as_text_and_as_a_page(module):
    module[ODD] = module["decode"].with_attr("global_symbol", ODD)
    explained = apollo_tvm.explain(module, code="tir")
    del module[ODD]
    assert apollo_tvm.explain(module).plan == Plan.of(apollo_tvm.pipeline()(module))
    assert {kernel.function for kernel in explained.plan.kernels} == {"prefill", "decode", ODD}
    assert "function prefill" in str(explained) and "T.prim_func" in str(explained)
    assert ODD not in explained.to_html() and html.escape(ODD) in explained.to_html()
    assert explained._repr_html_().startswith("<iframe") and explained._repr_html_().count("<") == 2


def test_a_profile_finds_what_bounds_each_kernel():
    rows, builder = tirx.Var("n", "int64"), relax.BlockBuilder()
    for name, shape, compute in (
        ("square", (256, 256), lambda x: R.matmul(x, x)),
        ("stream", (rows, 1000), R.negative),
        ("tiny", (3,), R.negative),
    ):
        with builder.function(name, [x := relax.Var(name + "_x", relax.TensorType(shape, "float32"))]):
            builder.emit_func_output(compute(x))
    with builder.function("stateful", [relax.Var("cache", relax.ObjectType()), x := relax.Var("x", x.ty)]):
        builder.emit_func_output(R.exp(x))
    with mock.patch.object(
        CpuTarget, "limits", lambda _: Limits(1e11, [Level("memory", np.inf, 1e10)], 1e-6, {})
    ):
        explained = apollo_tvm.explain(builder.get(), {"stream": [normal(500, 1000)]}, profile=True)
    assert {key: kernel["bound_seconds"] for key, kernel in measured(explained).items()} == {
        ("square", "arithmetic"): pytest.approx(2 * 256**3 / 1e11),
        ("stream", "memory"): pytest.approx(2 * 500 * 1000 * 4 / 1e10),
        ("tiny", "launch"): 1e-6,
        ("stateful", None): None,
    }
    assert "bound by arithmetic" in str(explained) and "cannot make up stateful's parameter 'cache'" in str(
        explained
    )
    assert explained.to_html().count("<circle") == 3


@pytest.mark.parametrize("last", ["Neg(s)", "Unique(s)"], ids=["launches", "virtual machine"])
def test_explain_profiles_what_is_deployed(last, tmp_path):
    source = onnx_text(
        "(float[n, 8] x, float[8, 8] w) => (float[] y)",
        f"p = MatMul(x, w) s = Softmax<axis = 0>(p) y = {last}",
    )
    (model := apollo_tvm.compile(source, measure=False)).save(file := tmp_path / "model.apollo")
    run = {"shapes": {"x": (5, 8)}, "profile": True}
    with mock.patch("apollo_tvm.explaining.profile.SECONDS", 0):
        planned = apollo_tvm.explain(source, keep_open=True, measure=False, **run)
        for each in (planned, apollo_tvm.explain(model, **run), apollo_tvm.explain(file, **run)):
            assert [kernel.stages for kernel in each.plan.kernels] == [
                kernel.stages for kernel in model.plan.kernels
            ]
            assert all(kernel["measured_seconds"] > 0 for kernel in json.loads(each.to_json())["kernels"])
            assert "ms in kernels" in str(each) and "slowest" in each.to_html()
    with pytest.raises(InputError, match="already compiled"):
        apollo_tvm.explain(file, layers=1)


def test_explain_takes_what_compile_takes():
    linear, x = torch.nn.Linear(8, 8).eval(), normal(4, 8)
    explained = apollo_tvm.explain(linear, [x], profile=True)
    assert explained.plan == apollo_tvm.compile(linear, [x]).plan
    assert all(kernel["measured_seconds"] > 0 for kernel in measured(explained).values())


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"example_inputs": [normal(1, 64)]}, "map functions to their inputs; there are decode, prefill"),
        ({"example_inputs": {"prefil": []}}, "map functions to their inputs"),
        ({"example_inputs": {"prefill": {"y": 1}}}, "prefill has no parameter 'y'"),
        ({"example_inputs": {"prefill": [normal(3, 5)]}}, "'x': expected shape 3x64, got 3x5"),
        (
            {"example_inputs": {"prefill": [normal(3, 64, dtype=float)]}},
            "'x': expected dtype float32, got float64",
        ),
        ({"shapes": {"y": [1]}}, "'y', which is no parameter"),
    ],
)
def test_inputs_that_do_not_fit_a_module_are_named(module, options, problem):
    with pytest.raises(InputError, match=problem):
        apollo_tvm.explain(module, profile=True, **options)


@pytest.mark.slow
def test_a_script_without_a_guard_tunes_and_trains_a_cost_model_of_its_own(module, tmp_path):
    script, log, own = (tmp_path / name for name in ("script.py", "log.jsonl", "own.json"))
    tuning = f"import apollo_tvm\nprint('ran')\nprint(apollo_tvm.tune(module, log={str(log)!r}, budget=0))"
    script.write_text(SOURCE + tuning)
    printed = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True).stdout
    assert printed.count("ran\n") == 1 and "candidates" in printed
    assert Plan.of(apollo_tvm.pipeline(tuning_log=log)(module)).tuning.keys() - {
        "the kernel is not in the log"
    }

    subprocess.run(
        [sys.executable, SCRIPTS / "train_cost_model.py", log, "--refine", "--output", own], check=True
    )
    assert {k.chosen_by for k in Plan.of(apollo_tvm.pipeline(cost_model=own)(module)).kernels} == {
        "own model"
    }
    x, square = normal(64, 64), relax_module(lambda _, x: R.matmul(x, x), (64, 64))
    plain, mine = (apollo_tvm.compile(square, cost_model=each) for each in (None, own))
    assert [each.plan.kernels[0].chosen_by for each in (plain, mine)] == ["learned", "own model"]
    assert_close(mine(x), x.astype(float) @ x)

    content = own.read_text()
    for text, problem in (
        (content[:1000], "is no cost model"),
        ("{}", "is no cost model"),
        (content.replace('"version":"1"', '"version":"2"'), "format version 2"),
        (content.replace('"feature_set":"2"', '"feature_set":"1"'), "other features"),
    ):
        own.write_text(text)
        with pytest.raises(InputError, match=problem):
            apollo_tvm.pipeline(cost_model=own)
    with pytest.raises(InputError, match="CUDA has none"):
        apollo_tvm.pipeline("cuda", cost_model=own)


def test_compare_stock_takes_a_script_or_a_saved_module(module, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE + "other = module.clone()")
    Path("saved.json").write_text(tvm.ir.save_json(module), encoding="utf-8-sig")
    compare_stock.compare(["mine.py:module", "saved.json"], shape=["x=5x64"])
    printed = capsys.readouterr().out
    assert "prefill of mine.py:module" in printed and "decode of saved.json" in printed
    assert not list(tmp_path.glob("*.png"))
    with pytest.raises(apollo_tvm.ModelError, match="they are module, other"):
        compare_stock.compare(["mine.py"])


def test_explain_and_tune_take_a_script_or_a_saved_module(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE)
    Path("saved.json").write_text(tvm.ir.save_json(module))
    for words in ("explain mine.py --profile --shape x=5x64", "explain saved.json --json"):
        result = CliRunner().invoke(application(), words.split())
        assert result.exit_code == 0 and "prefill" in result.output and "decode" in result.output
    with mock.patch("apollo_tvm.tuning.run.tune") as tune:
        assert CliRunner().invoke(application(), ["tune", "mine.py", "--log", "log.jsonl"]).exit_code == 0
    assert isinstance(tune.call_args.args[0], tvm.IRModule)
