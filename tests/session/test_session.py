"""A session answers as ONNX Runtime does, whichever engine is behind it."""

import gc
import logging
import os
import queue
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

import apollo_tvm
from apollo_tvm import InferenceSession
from apollo_tvm.session import comparison, engines, peer
from tests.helpers import assert_close, normal, onnx_text

X, Z, W = normal(5, 8), normal(5, 4), normal(8, 4)
FEED = {"x": X, "z": Z}
WANTED = [np.maximum(X @ W, 0) + Z, X.sum(1)]


def network(weight=W):
    model = onnx_text(
        "(float[n, 8] x, float[n, 4] z) => (float[n, 4] y, float[n] total) <int64[1] one = {1}>",
        "h = MatMul(x, w)  r = Relu(h)  y = Add(r, z)  total = ReduceSum<keepdims = 0>(x, one)",
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.helper.set_model_props(model, {"author": "someone"})
    return model


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """The model's file, and a cache that has it compiled but not yet compared."""
    folder = tmp_path_factory.mktemp("session")
    onnx.save(network(), folder / "model.onnx")
    assert InferenceSession(folder / "model.onnx", cache=folder / "cache").wait(120)
    return folder


@pytest.fixture
def opened(shared, tmp_path):
    subprocess.run(["cp", "-rp", shared / "cache", shared / "model.onnx", tmp_path], check=True)
    return lambda *arguments: InferenceSession(tmp_path / "model.onnx", *arguments, cache=tmp_path / "cache")


@pytest.fixture(autouse=True)
def we_are_never_slower():
    with mock.patch.object(comparison, "is_slower", return_value=False) as is_slower:
        yield is_slower


@pytest.fixture
def ours(opened):
    (session := opened()).run(None, FEED)
    assert session.engine == "apollo-tvm"
    return session


def compiler_processes():
    return [each for each in psutil.Process().children() if "session.worker" in " ".join(each.cmdline())]


def test_it_answers_at_once_takes_over_and_frees_onnx_runtime(tmp_path, caplog):
    caplog.set_level(logging.INFO, "apollo_tvm")
    onnx.save(network(), path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=64)
    session, twin = InferenceSession(path), InferenceSession(path)
    assert (session.engine, session.reason) == ("onnxruntime", "apollo-tvm is compiling it")
    assert len(compiler_processes()) == 1
    assert_close(tuple(session.run(None, FEED)), WANTED)
    theirs = weakref.ref(session._engines.open_peer())
    assert session.wait(120) and twin.wait(0) and not compiler_processes()
    for _ in range(2):
        assert_close(tuple(session.run(["total", "y"], FEED)), WANTED[::-1])
    assert session.engine == "apollo-tvm" and session.model.plan.kernels and theirs() is None
    assert "is answered by apollo-tvm: it matches ONNX Runtime's results" in caplog.text
    with mock.patch.object(peer, "originals", side_effect=AssertionError):
        assert InferenceSession(path).engine == "apollo-tvm"
    (weights,) = (each for each in tmp_path.iterdir() if each != path)
    weights.write_bytes((2 * W).tobytes())
    assert InferenceSession(path).engine == "onnxruntime"


def test_it_describes_the_model_as_onnx_runtime_does(ours, opened, shared):
    theirs = onnxruntime.InferenceSession(shared / "model.onnx")
    for session in (ours, opened()):
        for method in ("get_inputs", "get_outputs"):
            got, wanted = (
                [(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (session, theirs)
            )
            assert got == wanted
        assert session.get_modelmeta().custom_metadata_map == {"author": "someone"}
        assert session.get_providers() == theirs.get_providers()


@pytest.mark.parametrize(
    ("names", "feed", "kind"),
    [
        (None, {"x": X}, ValueError),
        (["nothing"], FEED, InvalidArgument),
        (None, FEED | {"other": X}, InvalidArgument),
        (None, FEED | {"x": X.astype(float)}, InvalidArgument),
        (None, FEED | {"x": X[0]}, InvalidArgument),
        (None, FEED | {"x": Z}, InvalidArgument),
        (None, FEED | {"z": Z[:2]}, Fail),
    ],
)
def test_a_bad_request_raises_what_onnx_runtime_raises(ours, shared, names, feed, kind):
    for session in (onnxruntime.InferenceSession(shared / "model.onnx"), ours):
        with pytest.raises(kind):
            session.run(names, feed)
    assert ours.engine == "apollo-tvm"


def test_a_bad_model_raises_what_onnx_runtime_raises(tmp_path):
    with pytest.raises(NoSuchFile):
        InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(InvalidProtobuf):
        InferenceSession(b"not a model")
    with pytest.raises(TypeError, match="has no option 'layer'"):
        InferenceSession(network().SerializeToString(), layer=2)


def test_a_request_that_only_onnx_runtime_takes_is_answered_though_the_file_is_gone(ours, tmp_path):
    (tmp_path / "model.onnx").unlink()
    assert_close(ours.run(["y"], {"x": X, "z": Z[:1]})[0], np.maximum(X @ W, 0) + Z[:1])


def test_bindings_values_and_callbacks(ours):
    binding, y, x = (
        ours.io_binding(),
        np.zeros((5, 4), "float32"),
        onnxruntime.OrtValue.ortvalue_from_numpy(0 * X),
    )
    binding.bind_ortvalue_input("x", x)
    binding.bind_input("z", "cpu", 0, np.float32, Z.shape, Z.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_output("total")
    x.update_inplace(X)
    ours.run_with_iobinding(binding)
    assert_close((y, binding.get_outputs()[1].numpy()), WANTED)
    assert_close(tuple(binding.copy_outputs_to_cpu()), WANTED)
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(each) for name, each in FEED.items()}
    assert_close(ours.run_with_ort_values(["y"], values)[0].numpy(), WANTED[0])
    ours.run_async(
        ["y"], FEED, lambda results, box, failure: box.put((results, failure)), box := queue.Queue()
    )
    results, failure = box.get(timeout=60)
    assert not failure and np.allclose(results[0], WANTED[0], atol=1e-5)


def test_a_slower_model_stays_with_onnx_runtime(opened, we_are_never_slower):
    session, we_are_never_slower.return_value = opened(), True
    for rows in (1, 1, 2, 3, 4):
        assert_close(session.run(["y"], {"x": X[:rows], "z": Z[:rows]})[0], WANTED[0][:rows])
    assert we_are_never_slower.call_count == engines.MOST_RACES
    assert session.engine == "onnxruntime" and session.reason.startswith("apollo-tvm is slower")


def test_a_compile_ends_when_it_is_killed_or_no_longer_wanted():
    session = InferenceSession(network(2 * W).SerializeToString())
    compiler_processes()[0].kill()
    assert session.wait(60) and session.reason == "the process that compiled it was killed"
    assert_close(session.run(["total"], FEED)[0], WANTED[1])
    InferenceSession(network(3 * W).SerializeToString())
    gc.collect()
    assert not compiler_processes()


FORKS = """
import os, sys, numpy as np, apollo_tvm
from apollo_tvm.session import comparison
comparison.is_slower = lambda *_: False
session = apollo_tvm.InferenceSession(sys.argv[1], cache=False)
feed = {"x": np.eye(2, 8, dtype="float32"), "z": np.ones((2, 4), "float32")}
first = session.run(None, feed)[0]
if os.fork() == 0:
    session.wait()
    assert all(np.allclose(session.run(None, feed)[0], first) for _ in range(2))
    print(session.engine)
assert "tvm" not in sys.modules
"""


def test_a_fork_takes_over_after_its_parent_has_left(shared):
    done = subprocess.run(
        [sys.executable, "-c", FORKS, shared / "model.onnx"], capture_output=True, text=True, timeout=120
    )
    assert (done.stdout, done.stderr) == ("apollo-tvm\n", "")


def test_a_scikit_learn_pipeline_and_strings_are_left_to_onnx_runtime():
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, [0, 1, 1, 0, 1])
    strings = onnx_text("(string[n] a) => (string[n] b)", "b = StringConcat(a, a)")
    sessions = [InferenceSession(each.SerializeToString()) for each in (to_onnx(pipeline, X), strings)]
    assert all(each.wait(120) and each.reason.startswith("apollo-tvm refuses it") for each in sessions)
    labels, shares = sessions[0].run(None, {"X": X})
    assert list(labels) == list(pipeline.predict(X)) and list(shares[0]) == [0, 1]
    assert sessions[1].run(None, {"a": np.array(["ab"])})[0].tolist() == ["abab"]
    assert InferenceSession(strings.SerializeToString()).reason == sessions[1].reason  # from the cache


def test_without_onnx_runtime_we_answer_from_the_start(opened):
    with mock.patch.object(peer, "IS_INSTALLED", False):
        session = opened()
        assert (session.engine, session.get_inputs()[0].shape) == ("apollo-tvm", ["n", 8])
        assert_close(tuple(session.run(None, FEED)), WANTED)
        with pytest.raises(apollo_tvm.InputError, match="expected shape"):
            session.run(None, FEED | {"x": Z})


def test_a_patch_reaches_names_that_were_imported_before_and_is_undone(shared, monkeypatch):
    library, original = type(os)("library"), onnxruntime.InferenceSession
    library.InferenceSession = original
    monkeypatch.setitem(sys.modules, "library", library)
    with apollo_tvm.patch_onnxruntime(cache=shared / "cache"):
        session = library.InferenceSession(
            shared / "model.onnx", providers=onnxruntime.get_available_providers()
        )
        assert isinstance(session, InferenceSession) and isinstance(session, onnxruntime.InferenceSession)
        assert onnxruntime.IOBinding(session).copy_outputs_to_cpu() == []
    assert library.InferenceSession is onnxruntime.InferenceSession is original


@pytest.mark.parametrize("how", ["add_initializer", "add_external_initializers", None])
def test_replaced_weights_are_noticed_where_a_request_does_not_show_them(opened, tmp_path, how):
    options, other = onnxruntime.SessionOptions(), W.copy()
    other[0] += 1
    value = onnxruntime.OrtValue.ortvalue_from_numpy(other)
    options.add_free_dimension_override_by_name("n", 5)
    if how == "add_external_initializers":
        onnx.save(network(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=64)
        options.add_external_initializers(["w"], [value])
    elif how:
        options.add_initializer("w", value)
    assert (session := opened(options)).wait(float("inf"))
    session.run(None, FEED | {"x": X * (np.arange(8) > 0)})
    assert session.engine == ("onnxruntime" if how else "apollo-tvm")
    assert_close(session.run(["y"], FEED)[0], np.maximum(X @ (other if how else W), 0) + Z)
    assert opened().get_inputs()[0].shape == ["n", 8]


def test_a_warm_up_of_zeros_decides_nothing(opened):
    (session := opened()).run(None, {"x": 0 * X, "z": 0 * Z})
    assert session.engine == "onnxruntime"
    session.run(None, FEED)
    assert session.engine == "apollo-tvm"


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_fault_of_ours_leaves_the_model_to_onnx_runtime(opened, caplog, fault):
    effect = {"wrong": lambda *_: {"y": Z, "total": Z[:, 0]}, "raises": RuntimeError("broken")}[fault]
    with mock.patch.object(engines, "_results", side_effect=effect):
        assert_close(tuple((session := opened()).run(None, FEED)), WANTED)
    assert session.engine == "onnxruntime" and caplog.records[-1].levelname == "WARNING"


def test_sequences_and_random_numbers_stay_with_onnx_runtime():
    models = [
        onnx_text("(float[n] a) => (seq(float[n]) b)", "b = SequenceConstruct(a, a)"),
        onnx_text("(float[n] a) => (float[n] b)", "r = RandomNormalLike(a)  b = Mul(a, r)"),
    ]
    sessions = [InferenceSession(each.SerializeToString()) for each in models]
    assert all(each.wait(120) and each.reason.startswith("apollo-tvm refuses it") for each in sessions)
    assert len(sessions[0].run(None, {"a": X[0]})[0]) == 2
    assert isinstance(sessions[0].io_binding(), onnxruntime.IOBinding)


def test_patches_may_be_undone_in_any_order():
    original, real = onnxruntime.InferenceSession, onnxruntime.InferenceSession(network().SerializeToString())
    first, second = apollo_tvm.patch_onnxruntime(), apollo_tvm.patch_onnxruntime(layers=2)
    first.undo()
    assert onnxruntime.InferenceSession._defaults == {"layers": 2}
    assert isinstance(real, onnxruntime.InferenceSession)
    second.undo()
    assert onnxruntime.InferenceSession is original
