"""What keeps a compile short, and what every entry point shares."""

import gc
import io
import sys
import time
from unittest import mock

import numpy as np
import onnxruntime
import pytest
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm import passes, progress
from apollo_tvm.lower import kernels
from apollo_tvm.targets.target import Target
from relay_passes import graph
from relay_passes.expr import term
from relay_passes.expr.index import as_index
from tests.cuda.devices import on_each_back_end
from tests.helpers import assert_close, normal, onnx_model, relax_module


def quantized_layers(g, x):
    for n in range(4):
        scale, zero = g.constant(np.float32(0.02 + n / 300)), g.constant(np.uint8(120 + 3 * n))
        x = g.apply("DequantizeLinear", g.apply("QuantizeLinear", x, scale, zero), scale, zero)
        levels = g.constant((normal(40, 40, seed=n) * 25).astype(np.int8))
        x = g.apply("Softmax", x @ g.apply("DequantizeLinear", levels, g.constant(np.float32(0.03 + n / 70))))
    return x


@on_each_back_end
def test_layers_that_differ_only_in_their_scales_share_their_kernels(build):
    source, x = onnx_model(quantized_layers, normal(7, 40)), normal(7, 40)
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = build(source, layers=1)
    assert_close(
        model(x), onnxruntime.InferenceSession(source.SerializeToString(), plain).run(None, {"x0": x})
    )
    assert len({kernel.name for kernel in model.plan.kernels}) <= len(model.plan.kernels) / 2


def test_each_shared_kernel_gets_its_own_numbers():
    def layers(g, x):
        numbers = [(3, 7), (-1, 2**31 - 1), (0, -5), (-(2**31), 1)]
        return [
            g.apply("ReduceSum", x * g.constant(np.int32(a)) + g.constant(np.int32(b)), [1])
            for a, b in numbers
        ]

    x = np.arange(-40, 40, dtype=np.int32).reshape(2, 40)
    model = apollo_tvm.compile(onnx_model(layers, x), layers=1)
    assert len({kernel.name for kernel in model.plan.kernels}) == 1
    for got, (a, b) in zip(model(x), [(3, 7), (-1, 2**31 - 1), (0, -5), (-(2**31), 1)], strict=True):
        np.testing.assert_array_equal(got, (x * np.int32(a) + np.int32(b)).sum(1, np.int32, keepdims=True))


def test_kernels_that_differ_in_one_number_are_told_apart_in_the_cache():
    x = normal(3, 5)
    for factor in (2.0, 3.0, -0.0, 0.0):
        got = apollo_tvm.compile(onnx_model(lambda _, x, factor=factor: x * factor, x))(x)
        assert got.tobytes() == (x * np.float32(factor)).tobytes()


def test_each_operator_is_read_once():
    with mock.patch.object(graph, "read_operation", wraps=graph.read_operation) as read:
        model = apollo_tvm.compile(relax_module(lambda _, x: R.nn.softmax(R.exp(x)), (4, 8)))
    assert read.call_count == len({each.name for kernel in model.plan.kernels for each in kernel.operators})


def test_llvm_starts_before_the_last_kernel_is_written():
    lowered, written = mock.Mock(wraps=Target.lower_kernel), kernels.KernelTable._stitched

    def write(table, group):
        deadline = time.monotonic() + 60
        while table._shared and not lowered.called:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return written(table, group)

    with (
        mock.patch.object(Target, "lower_kernel", lambda *arguments: lowered(*arguments)),
        mock.patch.object(kernels.KernelTable, "_stitched", write),
    ):
        apollo_tvm.compile(relax_module(lambda _, x: R.nn.softmax(x), (4, 8)), layers=1)
    assert lowered.call_count == 3


@pytest.mark.parametrize(
    ("is_terminal", "patience", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_a_long_compile_shows_a_bar_on_a_terminal(is_terminal, patience, shown, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    apollo_tvm.compile(relax_module(lambda _, x: R.exp(x), (4,)))
    assert ("apollo-tvm: compiling kernels" in screen.getvalue()) == shown == bool(screen.getvalue())


ENTRIES = {
    "compile": lambda **options: apollo_tvm.compile(relax_module(lambda _, x: R.exp(x), (4,)), **options),
    "explain": lambda **options: apollo_tvm.explain(relax_module(lambda _, x: R.exp(x), (4,)), **options),
    "pipeline": apollo_tvm.pipeline,
    "FuseLoops": passes.FuseLoops,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_point_takes_the_same_options(entry):
    assert ENTRIES[entry](tf32=True, threads=1, cache=False, measure=False, schedules={}) is not None
    with pytest.raises(TypeError, match=f"{entry} has no option 'thread'; the options are .*threads"):
        ENTRIES[entry](thread=1)


def test_an_option_that_cannot_apply_says_what_to_do():
    with pytest.raises(TypeError, match="pipeline takes no state: .* apollo_tvm.compile"):
        apollo_tvm.pipeline(state={"a": "b"})


def test_compile_takes_a_users_schedule_and_keeps_no_stale_one():
    x, module = normal(4, 8), relax_module(lambda _, x: R.sum(x, 1), (4, 8))

    def first(_):
        return None

    def second(_):
        return None

    for schedule in (first, second):
        model = apollo_tvm.compile(module, schedules={"*": schedule})
        assert model.plan.kernels[0].scheduled_by == schedule.__name__
        assert_close(model(x), x.sum(1))


def test_a_compile_leaves_no_expressions_behind():
    def alive_after(width):
        apollo_tvm.compile(relax_module(lambda _, x, w: R.nn.softmax(R.matmul(x, w)), (3, width), (width, 9)))
        gc.collect()
        as_index(10**9 + width)  # a new term sweeps the dead ones out
        return sum(each() is not None for each in list(term._live.values()))

    first = alive_after(5)
    assert max(map(alive_after, range(6, 10))) < first + 50
