"""Model files as users have them."""

import json
import struct

import numpy as np
import onnx
import pytest

import apollo_tvm
from apollo_tvm import InputError, ModelError
from tests.cuda.devices import emulated, needs_emulator, needs_nvrtc
from tests.helpers import assert_close, normal, onnx_text

X, W = normal(2, 300), normal(300, 8)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()


def linear():
    """As older exporters write it, with the weight among the inputs."""
    model = onnx_text("(float[2, 300] x, float[300, 8] w) => (float[2, 8] y)", "y = MatMul(x, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return model


def changed(change):
    model = linear()
    change(model)
    return model.SerializeToString()


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "my models" / "modèle.onnx"
    path.parent.mkdir()
    onnx.save(linear(), path, save_as_external_data=True, location="the weights")
    return path


def test_external_weights_are_found_from_another_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent.parent)
    model = apollo_tvm.compile("my models/modèle.onnx")
    assert model.input_names == ("x",)
    assert_close(model(X), X.astype(float) @ W)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "missing"),
        (lambda data: data.write_bytes(bytes(100)), "cut short"),
        (lambda data: data.write_bytes(LFS_POINTER), "a Git LFS pointer"),
        (lambda data: data.symlink_to(data.rename(data.parent.with_name("blob"))), "outside the model's"),
        (lambda data: data.unlink() or data.mkdir(), "not a file"),
    ],
)
def test_a_bad_data_file_is_named(external, damage, cause):
    damage(external.with_name("the weights"))
    with pytest.raises(ModelError, match=f"weight 'w' of .*the weights is {cause}"):
        apollo_tvm.compile(external)


def test_the_links_of_hugging_faces_cache_are_followed(external, tmp_path):
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    blobs = external.parent.rename(tmp_path / "blobs")
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../../blobs/{file.rename(blobs / str(number)).name}")
    assert_close(apollo_tvm.compile(snapshot / external.name)(X), X.astype(float) @ W)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../secret", "outside"),
        ("offset", "-4", "offset '-4'"),
        ("length", "9" * 30, "cut short"),
    ],
)
def test_a_weight_is_read_only_from_within_its_file(external, key, value, cause):
    external.parent.with_name("secret").write_bytes(W.tobytes())
    model = onnx.load(external, load_external_data=False)
    next(each for each in model.graph.initializer[0].external_data if each.key == key).value = value
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match=cause):
        apollo_tvm.compile(external)


def test_a_folder_is_answered_with_the_models_in_it(external):
    with pytest.raises(ModelError, match=r"is a folder; .* modèle\.onnx"):
        apollo_tvm.compile(external.parent)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.onnx", linear().SerializeToString()[:5000], "cut short"),
        ("cut.onnx", changed(lambda model: model.ClearField("opset_import")), "cut short"),
        ("changed.onnx", linear().SerializeToString().replace(b"MatMul", b"Mat\xfful"), "damaged"),
        ("lfs.onnx", LFS_POINTER, "Git LFS pointer"),
        ("old.pt", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        ("model.safetensors", struct.pack("<Q", len(HEADER)) + HEADER + bytes(4), "weights but no graph"),
        ("config.json", b'{"hidden_size": 384}', "not an ONNX model"),
        ("page.onnx", b"\n<!DOCTYPE html><html>", "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_command_names_the_cause_in_one_line(cli, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    out = tmp_path / "out"
    for command in (["run"], ["explain"], ["bench"], ["compile", "-o", out], ["tune", "--log", out]):
        message, _ = cli(*command, tmp_path / name)
        assert cause in message
        assert "\n" not in message


def test_unnamed_and_differently_named_dimensions_meet():
    model = apollo_tvm.compile(
        onnx_text(
            "(float[?, ?, 4] a, float[b, 4, k] m, float[p, q, 1] c, float[r, s, 2] d) => (float[] y)",
            "t = MatMul(a, m) u = Add(t, c) v = Concat<axis = -1>(u, d) y = Softmax<axis = 1>(v)",
        )
    )
    for batch, rows in [(2, 5), (1, 3)]:
        a, m, c, d = (
            normal(batch, rows, 4),
            normal(batch, 4, 3),
            normal(batch, rows, 1),
            normal(batch, rows, 2),
        )
        weights = np.exp(np.concatenate([a.astype(float) @ m + c, d], -1))
        assert_close(model(a, m, c, d), weights / weights.sum(1, keepdims=True))
    assert not model.plan.fallbacks
    with pytest.raises(InputError, match=r"broadcasting needs q to be 1 or max\(a\[1\], q\), but .* q is 2"):
        model(a, m, c[:, :2], d)


def test_an_open_dimension_that_meets_a_fixed_one_is_checked(tmp_path):
    apollo_tvm.compile(onnx_text("(float[?] a, float[3] b) => (float[] y)", "y = Add(a, b)")).save(
        tmp_path / "m"
    )
    model = apollo_tvm.load(tmp_path / "m")
    assert_close(model(normal(3), normal(3)), 2 * normal(3))
    assert_close(model(normal(1), normal(3)), normal(1) + normal(3))
    with pytest.raises(InputError, match=r"needs a\[0\] to be 1 or 3, but a\[0\] is 2"):
        model(normal(2), normal(3))


NAMES = ["/in/x:0 \"a\" 'b' \\ */ é名\n%s", "9 ../<y>", "int"]


def oddly_named():
    model = onnx_text(
        "(float[n, 40] x) => (float[n, 40] y, float[n, 40] z)",
        "k = Constant<value = int64 {0}>() y = Softmax(x) z = CumSum(y, k)",
    )
    graph = model.graph
    graph.input[0].name = graph.node[1].input[0] = NAMES[0]
    graph.output[0].name = graph.node[1].output[0] = graph.node[2].input[0] = NAMES[1]
    graph.output[1].name = graph.node[2].output[0] = NAMES[2]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = '批 "n" + 1'
    return model


def expected_of(x):
    y = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1, keepdims=True)
    return [y, y.cumsum(0)]


def test_any_name_survives_saving_and_npz_files(cli, tmp_path):
    source, saved, given, results = (tmp_path / name for name in ("a b.onnx", "a b", "x.npz", "y.npz"))
    onnx.save(oddly_named(), source)
    np.savez(given, **{NAMES[0]: normal(3, 40)})
    assert cli("compile", source, "-o", saved)[0] == 0
    assert cli("run", saved, "--inputs", given, "--output", results)[0] == 0
    assert_close(tuple(np.load(results)[name] for name in NAMES[1:]), expected_of(normal(3, 40)))


@needs_emulator
def test_any_name_runs_as_cuda():
    assert_close(emulated(oddly_named())(normal(3, 40)), expected_of(normal(3, 40)))


@needs_nvrtc
def test_no_name_reaches_the_cuda_of_a_fallback(tmp_path):
    model = oddly_named()
    model.graph.node[2].CopyFrom(
        onnx.helper.make_node("ScatterND", [NAMES[1], "at", NAMES[1]], [NAMES[2]], reduction="mul")
    )
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("at", onnx.TensorProto.INT64, ['批 "n" + 1', 1])
    )
    model = apollo_tvm.compile(model, target="cuda", cache=False)
    assert model.plan.fallbacks
    assert len(model._program.code.linked().fatbins) >= 2


@pytest.mark.parametrize(
    ("command", "option"),
    [("run", "--output"), ("explain", "--html"), ("compile", "-o"), ("tune", "--log"), ("bench", "--json")],
)
def test_no_command_writes_over_what_it_reads(cli, external, tmp_path, command, option):
    np.savez(inputs := tmp_path / "x.npz", x=normal(1))
    (link := tmp_path / "link").symlink_to(external)
    for victim in (*external.parent.iterdir(), inputs, link):
        before = victim.read_bytes()
        message, _ = cli(command, external, option, victim, "--inputs", inputs)
        assert "it is an input of this command" in message and victim.read_bytes() == before
