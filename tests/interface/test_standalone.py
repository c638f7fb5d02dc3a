"""A saved model in a process that has never imported the compiler."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax import op as R
from tvm.relax.op.set import numpy_unique
from typer.testing import CliRunner

import apollo_tvm
from apollo_tvm.cli import application
from apollo_tvm.runtime import native, virtual_machine
from tests.helpers import assert_close, normal, onnx_text, relax_module

HEAVY = """
heavy = {"tvm", "onnx", "xgboost", "torch", "relay_passes"} & set(sys.modules)
assert not heavy and "libtvm_compiler" not in open("/proc/self/maps").read(), heavy
"""
MIXED = onnx_text(
    "(float[n, 6] x) => (float[n, 6] y, float[] top, int64[] places, float[] distinct, float[n, 6] rounded)",
    """y = Softmax(x)  k = Constant<value = int64[1] {2}>()  top, where = TopK(x, k)
    whole = Round(x)  places = NonZero(whole)  distinct = Unique(whole)  rounded = Identity(whole)""",
)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, LLVM is asked about the CPU")


def in_new_process(folder, code):
    start = "import sys, numpy as np, apollo_tvm\n"
    done = subprocess.run([sys.executable, "-c", start + code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    apollo_tvm.compile(MIXED).save(path / "model")
    np.save(path / "x.npy", normal(5, 6))
    return path


def test_loading_calling_and_saving_import_no_compiler(folder):
    in_new_process(
        folder,
        f"""
apollo_tvm.load("model").save("copy")
model = apollo_tvm.load("copy")
np.savez("y.npz", *model(np.load("x.npy")))
assert "ml_dtypes" not in sys.modules
assert isinstance(model, apollo_tvm.Model) and isinstance(model.plan, apollo_tvm.Plan)
{HEAVY}""",
    )
    want = onnxruntime.InferenceSession(MIXED.SerializeToString()).run(None, {"x": normal(5, 6)})
    assert_close(tuple(np.load(folder / "y.npz").values()), want)


def test_the_command_line_runs_a_saved_model_without_it(folder):
    code = f"""
from apollo_tvm.cli import main
for sys.argv[1:] in (["--version"], ["run", "model", "--inputs", "x.npy"]):
    try:
        main()
    except SystemExit as ended:
        assert not ended.code, ended
{HEAVY}"""
    printed = in_new_process(folder, code)
    assert printed.startswith("apollo-tvm 0.")
    assert "y: float32 5x6" in printed


def test_torch_and_the_compiler_may_come_afterwards(folder):
    in_new_process(
        folder,
        """
model, x = apollo_tvm.load("model"), np.load("x.npy")
before = model(x)
import torch, tvm_ffi
tvm_ffi.use_torch_stream()
given = torch.from_numpy(x)
assert torch.equal(model(given)[0], torch.from_numpy(before[0]))
torch.testing.assert_close(apollo_tvm.compile(torch.nn.Softmax(-1), [x])(given), given.softmax(-1))
torch.testing.assert_close(torch.compile(torch.exp, backend="apollo")(given), given.exp())
layer, half = torch.nn.Linear(6, 900).bfloat16().requires_grad_(False), given.bfloat16()
torch.testing.assert_close(apollo_tvm.compile(layer, [half])(half), layer(half))
for again in (model(x), apollo_tvm.load("model")(x)):
    assert all(map(np.array_equal, again, before))
""",
    )


def test_half_types_errors_and_assertions_work_without_it(tmp_path):
    n = tirx.Var("n", "int64")
    x = relax.Var("x", relax.TensorType([n], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x], pure=False):
        builder.emit(R.assert_op(R.greater(R.sum(x), relax.const(0.0)), format="not positive"))
        builder.emit_func_output(R.exp(x))
    apollo_tvm.compile(builder.get()).save(tmp_path / "asserting")
    pairs = relax_module(lambda _, x: R.astype(R.reshape(x, (n // 2, 2)), "bfloat16"), (n,))
    apollo_tvm.compile(pairs).save(tmp_path / "pairs")
    code = f"""
model = apollo_tvm.load("pairs")
print(model([1, 2]).dtype, model([1, 2]).tolist(), model([]).shape)
try:
    model([1, 2, 3])
except apollo_tvm.InputError as error:
    print(error)
{HEAVY}
print(apollo_tvm.load("asserting")([1]).round(2))"""
    first, refusal, last = in_new_process(tmp_path, code).splitlines()
    assert (first, last) == ("bfloat16 [[1.0, 2.0]] (0, 2)", "[2.72]")
    assert refusal.endswith("needs n == 2*(n//2), but n is 3")


@given(st.integers(0, 99), st.tuples(*[st.booleans()] * 4), st.sampled_from([0, 1]))
def test_our_unique_is_tvms(seed, flags, axis):
    x = native.copy_from_numpy(np.random.default_rng(seed).integers(0, 2, (5, 4)))
    flags = (
        flags[0],
        flags[1] or any(flags[2:]),
        *flags[2:],
    )  # ONNX's later outputs come with the earlier ones
    got, want = (function(x, *flags, axis) for function in (virtual_machine._unique, numpy_unique))
    pairs = zip(got, want, strict=True) if flags[1] else [(got, want)]
    assert all(np.array_equal(ours.numpy(), theirs.numpy()) for ours, theirs in pairs)


def test_a_call_does_not_mind_a_half_imported_torch(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", type(sys)("torch"))
    assert_close(apollo_tvm.load(folder / "model")(normal(3, 6))[0].sum(1), np.ones(3))


def test_the_runtime_alone_loads_a_model_and_is_small(folder, tmp_path):
    result = CliRunner().invoke(application(["runtime", "run"]), ["runtime", str(tmp_path / "site")])
    assert result.exit_code == 0, result.output
    assert sum(each.stat().st_size for each in (tmp_path / "site").rglob("*")) < 15e6
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / "site" / each.name).symlink_to(each)
    code = "import apollo_tvm, numpy as np; print(apollo_tvm.load('model')(np.load('x.npy')) is not None)"
    only = {"PYTHONPATH": str(tmp_path / "site")}
    assert subprocess.check_output([sys.executable, "-S", "-c", code], cwd=folder, env=only) == b"True\n"
