# ruff: noqa: F811
import json
import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R
from tvm.target import Target

import apollo_tvm
from apollo_tvm import InputError, ModelError
from apollo_tvm.build.release import RELEASE_NAME
from apollo_tvm.runtime.cuda_driver import present_architecture
from apollo_tvm.runtime.library import Library
from apollo_tvm.runtime.model_file import MANIFEST, read_program
from apollo_tvm.targets.cuda.codegen import nvrtc
from tests.cuda.devices import needs_nvrtc, sources_and_plan
from tests.helpers import assert_close, normal, onnx_text, relax_module

WEIGHT = (np.arange(72 * 64) % 7 - 3).astype(np.float32).reshape(72, 64)
STORED = Path(__file__).with_name("version1.apollo")
on_x86_linux = pytest.mark.skipif(
    (platform.machine(), sys.platform) != ("x86_64", "linux"), reason="it needs x86-64 Linux"
)


def pairs_module():
    """The rows of x, an even number, in pairs, through a matrix. The stored file holds this."""
    rows = tirx.Var("rows", "int64")
    return relax_module(lambda _, x: R.matmul(R.reshape(x, (rows // 2, 72)), relax.const(WEIGHT)), (rows, 36))


def assert_is_pairs(model):
    for rows in (2, 14):
        x = normal(rows, 36)
        assert_close(model(x0=x), x.reshape(-1, 72) @ WEIGHT)
    with pytest.raises(InputError, match="reshape .* needs .* but rows is 3"):
        model(normal(3, 36))


@pytest.fixture(scope="module")
def model():
    return apollo_tvm.compile(pairs_module())


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "pairs.apollo")
    return tmp_path / "pairs.apollo"


def change_manifest(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(entries[MANIFEST])
    change(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {MANIFEST: json.dumps(manifest)}).items():
            archive.writestr(name, content)


def test_a_loaded_model_is_the_same_model_and_needs_no_compiler(model, saved, monkeypatch):
    monkeypatch.setenv("PATH", "")
    loaded = apollo_tvm.load(saved)
    assert (loaded.plan, loaded.input_names, loaded.output_names) == (model.plan, ("x0",), ("output0",))
    assert_is_pairs(loaded)
    loaded.save(saved.with_name("again"))
    assert saved.with_name("again").read_bytes() == saved.read_bytes()


def test_a_loaded_model_does_not_depend_on_its_file(saved):
    loaded = apollo_tvm.load(saved)
    saved.write_bytes(b"")
    assert_is_pairs(loaded)


def test_fallbacks_half_weights_and_index_errors_survive_quietly(tmp_path, capfd):
    table, at = normal(100, 64, dtype=ml_dtypes.bfloat16), np.array([3, 99])

    def graph(builder, at):
        rows = builder.emit(R.astype(R.take(relax.const(tvm.runtime.tensor(table)), at, axis=0), "float32"))
        return R.sort(rows + relax.const(normal(64)), 1)

    model = apollo_tvm.compile(relax_module(graph, at))
    model(at)
    model.save(tmp_path / "file")
    loaded = apollo_tvm.load(tmp_path / "file")
    assert loaded.plan.fallbacks
    assert_close(loaded(at), np.sort(table[at].astype(float) + normal(64), 1))
    with pytest.raises(InputError, match="'x0' holds 100, and only 0 to 99"):
        loaded(np.array([3, 100]))
    assert capfd.readouterr().err == ""


def test_the_stored_version_1_is_read():
    program = read_program(STORED)
    assert program.signature.inputs[0].shape == ("rows", 36)
    assert [kernel.form for kernel in program.plan.kernels] == ["contraction"]


@on_x86_linux
def test_the_stored_version_1_runs():
    assert_is_pairs(apollo_tvm.load(STORED))


def test_a_file_cut_anywhere_is_refused(saved):
    whole = saved.read_bytes()
    for length in [*range(0, len(whole), 997), *range(len(whole) - 30, len(whole))]:
        saved.write_bytes(whole[:length])
        with pytest.raises(ModelError, match="cut short" if length > 50 else "not a model"):
            apollo_tvm.load(saved)


def test_a_changed_byte_is_refused_or_changes_nothing(saved):
    def content(program):
        return program.bytecode, program.code, program.plan, [w.numpy().tobytes() for w in program.weights]

    whole, expected, refused = saved.read_bytes(), content(read_program(saved)), 0
    for position in [*range(60), *range(60, len(whole), 499), *range(len(whole) - 320, len(whole))]:
        for bits in (0x01, 0xFF):
            saved.write_bytes(whole[:position] + bytes([whole[position] ^ bits]) + whole[position + 1 :])
            try:
                assert content(read_program(saved)) == expected  # such as a date
            except ModelError:
                refused += 1
    assert refused > 300


def test_other_files_are_named_for_what_they_are(saved, tmp_path):
    np.savez(tmp_path / "arrays.npz", WEIGHT)
    for name, message in [("arrays.npz", "not a model that"), ("absent", "No such file"), ("", "directory")]:
        with pytest.raises(ModelError, match=message):
            apollo_tvm.load(tmp_path / name)
    with pytest.raises(ModelError, match="already compiled"):
        apollo_tvm.compile(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: (m.clear(), m.update(version=4)), "format version 4.* upgrade"),
        (lambda m: m.update(tvm="0.99.0"), "compiled with TVM 0.99.0"),
        (lambda m: m["programs"][0]["machine"].update(system="s390x linux"), "compiled for s390x linux"),
    ],
)
def test_a_file_for_something_else_is_refused(saved, change, message):
    change_manifest(saved, change)
    with pytest.raises(ModelError, match=message):
        apollo_tvm.load(saved)


@on_x86_linux
def test_missing_instructions_are_named_before_any_code_is_loaded(tmp_path):
    model = apollo_tvm.compile(pairs_module(), target=Target({"kind": "llvm", "mcpu": "x86-64-v4"}))
    model.save(tmp_path / "file")
    with (
        mock.patch("apollo_tvm.runtime.machine.absent_features", {"avx512f", "avx512bw", "pku"}.intersection),
        mock.patch.object(Library, "open", side_effect=AssertionError),
    ):
        for attempt in (lambda: apollo_tvm.load(tmp_path / "file"), lambda: model(normal(2, 36))):
            with pytest.raises(ModelError, match="x86-64-v4.* lacks: avx512bw, avx512f;"):
                attempt()


def test_a_failed_save_leaves_the_old_file(model, saved):
    before = saved.read_bytes()
    with (
        mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")),
        pytest.raises(OSError, match=r"cannot write .*pairs\.apollo: No space"),
    ):
        model.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_only_a_regular_file_is_replaced(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        model.save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_compiling_caching_saving_and_exporting_need_no_system_compiler(tmp_path, default_cache, monkeypatch):
    for name in ("PATH", "CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    (model := apollo_tvm.compile(pairs_module())).save(tmp_path / "file")
    model.export(tmp_path / "folder")
    assert list(default_cache.glob("*.model"))
    assert_is_pairs(apollo_tvm.load(tmp_path / "file"))


def test_a_file_names_the_release_that_built_it(saved):
    apollo_tvm.load(saved).save(again := saved.with_name("again"))
    assert read_program(again).release == RELEASE_NAME and RELEASE_NAME.startswith("0.")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_saving_over_a_file_keeps_its_permissions(model, saved, mode):
    saved.chmod(mode)
    model.save(saved)
    assert saved.stat().st_mode & 0o777 == mode


@needs_nvrtc
def test_a_cuda_model_is_saved_with_exact_machine_code(tmp_path):
    x = normal(4, 64)
    module = relax_module(lambda _, x: R.exp(x) / x, x)
    apollo_tvm.compile(module, target="cuda").save(tmp_path / "file")
    program, ((source,), _) = read_program(tmp_path / "file"), sources_and_plan(module)
    exact, fast = (
        nvrtc.compile_source(source, program.machine.gpu, flags).fatbin
        for flags in ((), ("--use_fast_math",))
    )
    assert exact != fast and exact in program.code.code
    if present_architecture():
        assert_close(apollo_tvm.load(tmp_path / "file")(x), np.exp(x) / x)
    else:
        with pytest.raises(RuntimeError, match="no CUDA GPU"):
            apollo_tvm.load(tmp_path / "file")


@pytest.fixture
def softmax(tmp_path):
    onnx.save(onnx_text("(float[rows, 40] x) => (float[rows, 40] y)", "y = Softmax(x)"), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_the_command_line_compiles_and_another_process_runs(cli, softmax, tmp_path, default_cache):
    code, printed = cli("compile", softmax, "-o", tmp_path / "file", "--no-cache", "--threads", 1)
    assert (code, default_cache.exists()) == (0, False)
    assert "wrote" in printed
    x = normal(3, 40)
    np.savez(tmp_path / "x.npz", x)
    command = [sys.executable, "-m", "apollo_tvm", "run", "file", "--inputs", "x.npz", "--output", "y.npz"]
    assert "loaded in" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert_close(np.load(tmp_path / "y.npz")["y"], np.exp(x) / np.exp(x).sum(1, keepdims=True))


@on_x86_linux
def test_the_command_line_fixes_shapes_and_the_cpu(cli, softmax, tmp_path):
    options = ["--shape", "x=3x40", "--cpu", "x86-64-v2", "--cache", tmp_path / "cache"]
    assert cli("compile", softmax, "-o", tmp_path / "file", *options)[0] == 0
    program = read_program(tmp_path / "file")
    assert (program.signature.inputs[0].shape, program.machine.cpu) == ((3, 40), "x86-64-v2")
    assert list((tmp_path / "cache").glob("*.model"))


def test_a_mistake_on_the_command_line_is_one_line(cli, softmax, saved):
    for arguments, message in [
        (["compile", softmax, "-o", softmax], "it is an input"),
        (["compile", softmax, "-o", saved / "file"], "folder does not exist"),
        (["compile", softmax, "-o", saved, "--cpu", "z80"], "unknown CPU 'z80'"),
        (["compile", softmax, "-o", saved, "--cache", "here", "--no-cache"], "not both"),
        (["explain", saved, "--source"], "already compiled"),
        (["run", saved, "--layers", 1], "already compiled"),
        (["run", saved], "open shape rows x 36"),
    ]:
        code, _ = cli(*arguments)
        assert message in code
        assert "\n" not in code
