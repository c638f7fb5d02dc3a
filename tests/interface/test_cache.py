import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, topi
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.build import cache, keys
from apollo_tvm.build import program as building
from apollo_tvm.build.cache import Cache, default_folder
from apollo_tvm.build.legalizations import legalizations_are_stock
from apollo_tvm.build.release import package_files
from apollo_tvm.frontend import sources
from apollo_tvm.targets.target import Target
from tests.helpers import assert_close, machine, normal, onnx_text, relax_module

X = normal(3, 40)


def scaled(factor):
    model = onnx_text("(float[rows, 40] x) => (float[rows, 40] y)", "y = Mul(x, w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(factor * normal(40), "w"))
    return model


@contextmanager
def spy(module, name):
    with mock.patch.object(module, name, autospec=True, side_effect=getattr(module, name)) as watched:
        yield watched


def imports(source, **options):
    """Whether compiling had to import the model."""
    with spy(sources, "import_onnx") as importer:
        model = apollo_tvm.compile(source, **options)
    assert model(X).shape == X.shape
    return importer.called


def test_a_model_is_found_by_its_content_without_importing_it(tmp_path, default_cache):
    onnx.save(scaled(2), tmp_path / "a.onnx")
    assert [imports(tmp_path / "a.onnx"), imports(tmp_path / "a.onnx"), imports(scaled(2))] == [1, 0, 0]
    assert_close(apollo_tvm.compile(scaled(2))(X), 2 * X * normal(40))
    assert sorted(path.suffix for path in default_cache.iterdir()) == [".kernel", ".model"]


@pytest.mark.skipif(sys.platform != "linux", reason="the variable is Linux's")
def test_the_default_folder_is_the_users(default_cache):
    assert default_folder() == default_cache  # the function from before it was patched


def test_the_cache_can_be_moved_or_turned_off(tmp_path, default_cache):
    assert [imports(scaled(2), cache=each) for each in (False, False, tmp_path, str(tmp_path))] == [
        1,
        1,
        1,
        0,
    ]
    assert not default_cache.exists()


def test_whatever_steers_the_compiler_is_in_the_key():
    assert imports(scaled(2))
    for options in (
        {"layers": 1},
        {"threads": 3},
        {"shapes": {"x": X.shape}},
        {"target": tvm.target.Target("llvm")},
    ):
        assert imports(scaled(2), **options), options
    assert not imports(scaled(2), example_inputs=[X])
    for change in (
        machine(l2_bytes=1 << 19),
        mock.patch.object(keys, "COMPILER", "another"),
        tvm.transform.PassContext(opt_level=1),
    ):
        with change:
            assert imports(scaled(2))


def test_a_packages_data_files_are_in_the_key_but_not_its_bytecode(tmp_path):
    (tmp_path / "__pycache__").mkdir()
    digests = []
    for name, text in [("a.py", ""), ("__pycache__/a.pyc", ""), ("a.cuh", "1"), ("a.cuh", "2")]:
        (tmp_path / name).write_text(text)
        digests.append(keys.digest(package_files(tmp_path)))
    assert [digests.index(each) for each in digests] == [0, 0, 2, 3]


def test_changed_external_weights_are_seen_and_reuse_the_kernel(tmp_path):
    path = tmp_path / "a.onnx"
    onnx.save(scaled(2), path, save_as_external_data=True, location="weights", size_threshold=0)
    with spy(Target, "lower_kernel") as lower:
        for factor in (2, 3):
            (tmp_path / "weights").write_bytes((factor * normal(40)).tobytes())
            assert_close(apollo_tvm.compile(path)(X), factor * X * normal(40))
    assert lower.call_count == 1
    with pytest.raises(apollo_tvm.ModelError, match="'w' lies in a file that was not loaded"):
        apollo_tvm.compile(onnx.load(path, load_external_data=False))


def test_relax_modules_that_differ_in_a_sign_or_a_name_are_told_apart():
    def module(zero):
        return relax_module(lambda _, x: R.divide(x, relax.const(np.float32(zero))), X)

    with spy(building, "link_kernels") as build:
        for zero in (0.0, -0.0, 0.0):
            assert np.all(apollo_tvm.compile(module(zero))(abs(X)) == np.copysign(np.inf, zero))
    assert build.call_count == 2
    renamed = tvm.ir.load_json(tvm.ir.save_json(module(0.0)).replace('"x0"', '"other"'))
    assert apollo_tvm.compile(renamed).input_names == ("other",)


def test_a_kernel_is_shared_whatever_its_place_in_a_model():
    first = apollo_tvm.compile(relax_module(lambda _, x: R.sum(x, 1), X))
    with spy(Target, "lower_kernel") as lower:
        second = apollo_tvm.compile(relax_module(lambda _, x: R.sum(R.cumsum(R.exp(x), 1), 1), X))
    assert len(second.plan.kernels) == 3
    assert (second.plan.kernels[-1].name != first.plan.kernels[0].name, lower.call_count) == (True, 2)
    assert_close(second(X), np.exp(X).cumsum(1).sum(1))


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:99] + b"\xff" + b[100:]]
)
def test_a_damaged_entry_is_replaced(default_cache, damage):
    imports(scaled(2))
    for path in default_cache.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    with spy(Target, "lower_kernel") as lower:
        assert [imports(scaled(2)), imports(scaled(2)), imports(scaled(3))] == [1, 0, 1]
    assert lower.call_count == 1


def test_a_folder_that_cannot_be_written_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert [imports(scaled(2), cache=tmp_path / "file" / "cache") for _ in range(2)] == [1, 1]


def test_readers_see_whole_entries_while_others_write_and_evict(tmp_path):
    program, key = apollo_tvm.compile(scaled(2), cache=False)._program, "0" * 64

    def work(number):
        shared = Cache(tmp_path, 1 if number % 8 == 0 else 1 << 30)
        shared.add_model(key, program)
        shared.add_kernel(key, program.code.code)
        found = shared.model(key)
        shared.evict()
        return found and found.code.code, shared.kernel(key)

    with ThreadPoolExecutor(4) as pool:
        seen = {code for pair in pool.map(work, range(64)) for code in pair}
    assert seen - {None} == {program.code.code}
    assert not list(tmp_path.glob("*.partial"))


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    small, names = Cache(tmp_path, 2500), [digit * 64 for digit in "abc"]
    (tmp_path / "notes.model").write_bytes(bytes(5000))
    for age, key in enumerate(names):
        small.add_kernel(key, bytes(1000))
        os.utime(tmp_path / f"{key}.kernel", (age, age))
    small.kernel(names[0])
    small.evict()
    assert sorted(path.stem for path in tmp_path.iterdir()) == [names[0], names[2], "notes"]


def test_compiling_keeps_the_bound(default_cache):
    with mock.patch.object(cache, "LIMIT_BYTES", 150_000):
        for factor in range(4):
            imports(scaled(factor))
    assert 0 < sum(path.stat().st_size for path in default_cache.iterdir()) <= 150_000


def test_a_users_own_legalization_is_never_answered_from_the_cache():
    module, sinh = relax_module(lambda _, x: relax.op.sinh(x), (4,)), tvm.ir.Op.get("relax.sinh")
    stock = sinh.get_attr("FLegalize")
    apollo_tvm.compile(module)
    try:
        sinh.reset_attr("FLegalize")
        sinh.set_attr("FLegalize", lambda builder, call: builder.call_te(topi.negative, call.args[0]))
        assert_close(apollo_tvm.compile(module)(normal(4)), -normal(4))
    finally:
        sinh.reset_attr("FLegalize")
        sinh.set_attr("FLegalize", stock)
    assert legalizations_are_stock()


@pytest.mark.parametrize("opened", ["above", "above/cache", "above/cache/*.model"])
def test_what_others_can_write_to_is_not_run(tmp_path, opened):
    (tmp_path / "above").mkdir()
    assert [imports(scaled(2), cache=tmp_path / "above/cache") for _ in range(2)] == [1, 0]
    (path,) = tmp_path.glob(opened)
    path.chmod(0o777)
    assert imports(scaled(2), cache=tmp_path / "above/cache") == 1
