"""A call of a state happens whole or not at all, whatever ends it, and a fork may come at any moment."""

import contextlib
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from apollo_tvm import InputError
from tests.helpers import normal, onnx_text
from tests.interface.test_standalone import in_new_process

WRITES = {
    "scatter": "out = ScatterND(cache, places, rows)",
    "sum": 'out = ScatterND<reduction = "add">(cache, places, rows)',
    "twice": 'once = ScatterND(cache, places, rows)  out = ScatterND<reduction = "add">(once, places, rows)',
    "rows": "out = TensorScatter<axis = 1>(cache, rows, starts)",
    "ring": 'out = TensorScatter<axis = 1, mode = "circular">(cache, rows, starts)',
}


@pytest.fixture(scope="module", params=WRITES)
def source(request):
    """It writes to a cache of fixed length, and only then meets an index that may be wrong."""
    header = (
        "(float[2, 6, 3] cache, float[2, n, 3] rows, int64[2] starts, int64[2, n, 2] places, int64[1] look)"
    )
    body = f"{WRITES[request.param]}  y = Gather<axis = 1>(out, look)"
    return onnx_text(f"{header} => (float[] y, float[] out)", body, 24)


@pytest.fixture(scope="module")
def models(source):
    """With state, as an earlier release would have built that, and without."""
    model = apollo_tvm.compile(source, state={"cache": "out"})
    earlier = apollo_tvm.Model(replace(model._program, release="", description=b""), 1)
    return model, earlier, apollo_tvm.compile(source)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 999), st.booleans()), min_size=2, max_size=6))
def test_a_refused_call_changes_nothing(models, calls):
    *kept, plain = models
    states, cache = [each.new_state() for each in kept], np.zeros((2, 6, 3), "f")
    for count, seed, looks_outside in [(1, 0, False), *calls]:
        random = np.random.default_rng(seed)
        places = np.stack([random.integers(-2, 2, (2, count)), random.integers(-6, 7, (2, count))], -1)
        places = places if seed else places * 0
        inputs = (
            normal(2, count, 3, seed=seed),
            random.integers(0, 6, 2),
            places,
            np.array([6 * looks_outside]),
        )
        with contextlib.suppress(InputError):
            cache = plain(cache, *inputs)[1]
        for state in states:
            with contextlib.suppress(InputError):
                state(*inputs)
            np.testing.assert_array_equal(state.tensors()["cache"], cache)


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Each call counts itself twice: in place, and in a tensor that is replaced."""
    source = onnx_text(
        "(float[n, 64] x, int64[1, 1] at, float[9999, 1] counts) => (float[] y, int64[] next, float[] out)",
        """one = Constant<value_int = 1>()  unit = Constant<value = float[1, 1] {1}>()  next = Add(at, one)
        out = ScatterND<reduction = "add">(counts, at, unit)  h = MatMul(x, w)  y = ReduceSum(h)""",
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(64, 64), "w"))
    folder = tmp_path_factory.mktemp("counting")
    apollo_tvm.compile(source, state={"counts": "out", "at": "next"}).save(folder / "model")
    return folder


START = """
import os, signal, threading
state, x = apollo_tvm.load("model").new_state(), np.ones((4000, 64), "f")
state(x)
def is_whole():
    kept = state.tensors()
    return kept["counts"].sum() == kept["at"].item()
"""


def test_ctrl_c_never_tears_a_state(counting):
    code = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.random.default_rng(0).uniform(1e-5, 1e-3, 100):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            state(x)
    except KeyboardInterrupt:
        assert is_whole()
print("whole")
"""
    assert in_new_process(counting, START + code) == "whole\n"


def test_a_child_that_is_forked_amid_a_call_has_a_whole_state(counting):
    code = """
(thread := threading.Thread(target=lambda: [state(x) for _ in range(1500)])).start()
for _ in range(6):
    if not (child := os.fork()):
        signal.alarm(20)
        state(x)
        os._exit(not is_whole())
    print(os.waitpid(child, 0)[1], end="", flush=True)
thread.join()
"""
    assert in_new_process(counting, START + code) == "000000"
