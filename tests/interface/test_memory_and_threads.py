import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.build.launch_list import LaunchList
from apollo_tvm.build.memory import resident_bytes
from apollo_tvm.compiler import passes
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.frontend import sources
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.targets import target_of
from devtools import deployment
from tests.helpers import assert_close, normal, onnx_model, onnx_text, relax_module

WEIGHT = normal(96, 96) / 10
DEPTH = 6


def chain(rows):
    def graph(builder, x):
        for _ in range(DEPTH):
            x = builder.emit(R.matmul(x, relax.const(WEIGHT)))
        return x

    return relax_module(graph, (rows, 96))


@pytest.fixture(scope="module")
def model():
    return apollo_tvm.compile(chain(tirx.Var("rows", "int64")), layers=1)


def fused(module):
    return fuse(to_relax(module)[0], target_of("cpu"), Options(layers=1))


def test_intermediates_share_buffers():
    for rows in (50, tirx.Var("rows", "int64")):
        listed = LaunchList(fused(chain(rows))["main"])
        assert list(listed.buffers(lambda _: 1).values()) == [n % 2 for n in range(DEPTH - 1)]


def test_only_what_is_more_than_kernels_needs_the_virtual_machine(model):
    bounds = "a = Constant<value_ints = [0]>()  b = Constant<value_ints = [8]>()"
    clamped = onnx_text("(float[n] x) => (float[] y)", f"{bounds}  y = Slice(x, a, b)")
    clamped = apollo_tvm.compile(clamped)
    assert [len(clamped(normal(n))) for n in (0, 5, 20)] == [0, 5, 8]
    assert not model._program.bytecode and not clamped._program.bytecode
    assert apollo_tvm.compile(onnx_text("(float[n] x) => (int64[] y)", "y = NonZero(x)"))._program.bytecode


def test_memory_stays_bounded_over_many_lengths(model):
    x = normal(3000, 96)
    model(x)
    before = resident_bytes()
    for rows in range(0, 3000, 11):  # a buffer for each would take 450 MB
        assert model(x[:rows]).shape == (rows, 96)
    assert resident_bytes() - before < 30 << 20


def test_a_model_keeps_neither_its_source_nor_a_weight_twice():
    opened = []

    def open_source(*arguments):
        source = sources.open_source(*arguments)
        opened.append(weakref.ref(source))
        return source

    with mock.patch("apollo_tvm.compiler.entries.open_source", open_source):
        model = apollo_tvm.compile(chain(50))
    gc.collect()
    assert opened[0]() is None
    assert len(model._program.bytecode) < WEIGHT.nbytes
    assert [weight.numpy().size // WEIGHT.size for weight in model._program.weights] == [0, 1]


@pytest.mark.parametrize("loaded", [False, True])
def test_threads_start_and_call_at_once_with_their_own_lengths(model, loaded, tmp_path):
    model.save(tmp_path / "file")
    shared = apollo_tvm.load(tmp_path / "file") if loaded else model
    inputs = [normal(rows, 96) for rows in (1, 7, 64, 130)]
    start = threading.Barrier(len(inputs))

    def work(x):
        start.wait()
        return [shared(x) for _ in range(20)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(results[0], x @ np.linalg.matrix_power(WEIGHT.astype(float), DEPTH))
            assert all(np.array_equal(result, results[0]) for result in results)


def test_the_planner_takes_the_threads_as_its_cores():
    with mock.patch.object(passes, "FuseKernels", wraps=passes.FuseKernels) as fuse:
        apollo_tvm.compile(chain(50), threads=7)
    assert fuse.call_args.args[0].hardware.cores == 7


@pytest.mark.parametrize("threads", [0, -1, 1.5])
def test_a_wrong_number_of_threads_is_refused(threads):
    with pytest.raises(ValueError, match="threads must be a whole number"):
        apollo_tvm.compile(chain(50), threads=threads)


@pytest.mark.skipif(not deployment.STATUS.exists(), reason="it needs Linux")
def test_the_measurement_reports_every_step(tmp_path):
    x = normal(3, 40)
    onnx.save(onnx_model(lambda _, x: x + x, x), tmp_path / "m.onnx")
    with mock.patch.object(deployment, "in_new_process", deployment._step):  # each would import TVM
        steps = deployment.measure(tmp_path / "m.onnx", {"x0": x}, {}, None, tmp_path / "saved")
    assert all(step.peak_bytes > 0 for step in steps.values())
    assert deployment.table(steps, deployment.weight_bytes(tmp_path / "m.onnx")).row_count == 3


@pytest.mark.parametrize("rows", ["8", "n"])
def test_a_branch_does_not_reuse_the_memory_of_the_one_not_taken(rows):
    def cube(x, y):
        gram = f"{y}1 = Transpose({x})  {y}2 = MatMul({y}1, {x})"
        return f"{gram}  {y}3 = MatMul({y}2, {y}2)  {y} = MatMul({x}, {y}3)"

    def expected(x):
        return x @ x.T @ x @ x.T @ x

    first, second = (f"g () => (float[] {y}) {{ {cube('x', y)} }}" for y in "pq")
    body = f"z = If(c) <then_branch = {first}, else_branch = {second}>  {cube('z', 'y')}"
    model = apollo_tvm.compile(onnx_text(f"(float[{rows}, 8] x, bool c) => (float[] y)", body), layers=1)
    for taken in (False, True):
        assert_close(model(x := normal(8, 8) / 4, taken), expected(expected(x.astype(float))), 1e-4)
