import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
from tvm import relax
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.targets.cpu.target import CpuTarget
from tests.helpers import assert_close, normal, onnx_text, relax_module, run_relax

ADD = onnx_text("(float[n, 300] a, float[n, 300] b) => (float[n, 300] y)", "y = Add(a, b)")


@pytest.fixture(scope="module")
def add():
    return apollo_tvm.compile(ADD, shapes={"a": (500, 300)})


def misaligned(x, by):
    shifted = np.zeros(x.nbytes + by, np.uint8)[by:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "prepare", [np.asarray, read_only, lambda x: misaligned(x, 4), lambda x: misaligned(x, 1)]
)
def test_contiguous_inputs_are_not_copied(add, prepare):
    x = prepare(normal(500, 300))
    add(x, x)
    tracemalloc.start()
    result = add(x, b=x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(result, x + x)
    assert peak < x.nbytes / 10
    assert np.from_dlpack(apollo_tvm.runtime.arrays.to_tvm(x)).ctypes.data == x.ctypes.data


def test_strided_inputs_work(add):
    a, b = np.asfortranarray(normal(500, 300)), np.broadcast_to(normal(300)[::-1], (500, 300))
    np.testing.assert_array_equal(add(a, b), a + b)


def test_a_result_outlives_the_next_call_and_dropped_memory_is_reused(add):
    x = normal(500, 300)
    first, second = add(x, x), add(x, -x)
    np.testing.assert_array_equal(first, x + x)
    assert not np.shares_memory(first, second)
    assert len({add(x, x).ctypes.data for _ in range(10)}) == 1


def test_threads_may_share_a_model(add):
    inputs = [normal(500, 300, seed=n) for n in range(24)]
    with ThreadPoolExecutor(3) as pool:
        assert_close(tuple(pool.map(add, inputs, inputs)), [x + x for x in inputs], 0)


def test_torch_in_torch_out(add):
    x = torch.randn(300, 500, requires_grad=True).T
    assert torch.equal(add(x, x), x + x)


X = normal(500, 300)


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ([X], {}, "missing input 'b'; the model takes 'a', 'b'"),
        ([X], {"c": X}, "unknown input 'c'; the model takes 'a', 'b'"),
        ([X], {"a": X}, "input 'a' is given both by position and by name"),
        ([X, X, X], {}, "got 3 inputs"),
        ([X, X.T], {}, "input 'b': expected shape 500x300, got 300x500"),
        ([X.astype(float), X], {}, "input 'a': expected dtype float32, got float64"),
        ([X, None], {}, "input 'b': expected dtype float32, got object"),
    ],
)
def test_wrong_inputs_are_named(add, positional, named, message):
    with pytest.raises(apollo_tvm.InputError, match=message):
        add(*positional, **named)


def test_open_dimensions_must_agree():
    with pytest.raises(apollo_tvm.InputError, match="'b': expected shape n x 300, got 3x300; n is 2 in 'a'"):
        apollo_tvm.compile(ADD)(X[:2], X[:3])


@pytest.mark.parametrize("bad", [50, -51, 2**40])
def test_a_token_outside_the_table_is_an_error(bad):
    model = apollo_tvm.compile(
        onnx_text("(float[50, 64] t, int64[900] ids) => (float[900, 64] y)", "y = Gather(t, ids)")
    )
    table, ids = normal(50, 64), np.zeros(900, np.int64)
    with pytest.raises(apollo_tvm.InputError, match=f"gather index .* 'ids' holds .*{bad}"):
        model(table, np.append(ids[1:], bad))
    np.testing.assert_array_equal(model(table, ids), table[ids])


@pytest.mark.parametrize(
    ("options", "message"), [({"layers": 4}, "layers must be"), ({"target": "tpu"}, "unknown target")]
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        apollo_tvm.compile(ADD, **options)


def test_what_we_cannot_schedule_runs_on_tvm_and_the_plan_says_so():
    x = misaligned(normal(6, 64), 4)
    got, plan = run_relax(lambda _, x: R.exp(R.sort(R.cumsum(x, 1), 1)), x)
    assert_close(got, np.exp(np.sort(x.astype(float).cumsum(1), 1)))
    assert [kernel.form for kernel in plan.kernels] == ["lines", "fallback", "fallback", "element-wise"]
    assert all(kernel.fallback for kernel in plan.fallbacks)


def test_an_empty_input_reaches_a_fallback():
    assert run_relax(lambda _, x: R.sort(x, 1), normal(0, 3))[0].shape == (0, 3)


@pytest.mark.parametrize("shapes", [None, {"x0": (4,)}])
def test_a_derived_dimension_is_checked(shapes):
    n = tvm.tirx.Var("n", "int64")
    module = relax_module(lambda _, x, z: R.concat([x, x]) + z, (n,), (n * 2,))
    with pytest.raises(apollo_tvm.InputError, match="input 'x1'"):
        apollo_tvm.compile(module, shapes=shapes)(normal(4), normal(6))


def test_the_pipeline_works_in_a_users_own_script_and_exports(tmp_path):
    x, w = normal(7, 33), normal(33, 20)
    module = relax_module(lambda _, x: R.nn.relu(R.matmul(x, relax.const(w))), x)
    target = CpuTarget.spec_of()
    built = tvm.compile(module, target, relax_pipeline=apollo_tvm.pipeline(target))
    built.export_library(str(tmp_path / "model.so"))
    for executable in (built, tvm.runtime.load_module(str(tmp_path / "model.so"))):
        got = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(x))
        assert_close(got.numpy(), np.maximum(x.astype(float) @ w, 0))


def test_a_plan_survives_json_and_an_unknown_version_is_refused(add):
    assert apollo_tvm.Plan.from_json(add.plan.to_json()) == add.plan
    with pytest.raises(ValueError, match="format version 99"):
        apollo_tvm.Plan.from_json(json.dumps({"version": 99, "kernels": []}))


def test_a_model_takes_bytes_and_describes_itself(tmp_path):
    graph = onnx_text(
        "(float[n, 4] x) => (float[] y, int64[] at)", "y = Concat<axis = 0>(x, x)  at = ArgMax<axis = 1>(x)"
    )
    apollo_tvm.compile(graph.SerializeToString()).save(tmp_path / "model")
    model = apollo_tvm.load(tmp_path / "model")
    assert [(each.name, each.dtype, each.shape) for each in (*model.inputs, *model.outputs)] == [
        ("x", "float32", ("n", 4)),
        ("y", "float32", ("2*n", 4)),
        ("at", "int64", ("n", 1)),
    ]
    with pytest.raises(InputError, match=r"call it as model\(\*\*inputs\)"):
        model({"x": normal(2, 4)})
    with pytest.raises(ModelError, match="these bytes are not an ONNX model"):
        apollo_tvm.compile(b"some text")
