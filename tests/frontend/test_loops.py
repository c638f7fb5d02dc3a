"""Loops that are not unrolled, against ONNX Runtime."""

import os
import signal
import threading
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

import apollo_tvm
from apollo_tvm.plan import common_tile
from tests.cuda.devices import emulated, needs_emulator
from tests.frontend.test_onnx_operators import assert_as_onnx_runtime, untyped
from tests.helpers import assert_close, normal, onnx_text

ONE_LAUNCH = "loop: all steps run in one launch"


def rules(compiled):
    return {rule for kernel in compiled.plan.kernels for rule in kernel.rules if rule.startswith("loop")}


def recurrent(gates, outputs, call, sizes="t, b"):
    ways = 1 + ("bidirectional" in call)
    model = onnx_text(
        f"(float[{sizes}, 4] x, int32[b] n, float[{ways}, b, 3] h) => ({untyped(outputs)})",
        f"{', '.join(outputs.split())} = {call}",
    )
    shapes = {"w": (3 * gates, 4), "r": (3 * gates, 3), "c": (6 * gates,), "p": (9,)}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(ways, *shape), name) for name, shape in shapes.items()
    )
    return model, ways


def sequences(ways, steps, batch):
    lengths = np.maximum(steps - np.arange(batch, dtype=np.int32), 1)
    return {"x": normal(steps, batch, 4), "n": lengths, "h": normal(ways, batch, 3)}


LSTM = 4, "y last cell", 'LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, c, n, h, h, p)'


@pytest.mark.parametrize(
    "layer",
    [
        (
            1,
            "y last",
            'RNN<hidden_size = 3, direction = "bidirectional", activations = ["Relu", "Tanh"]>(x, w, r)',
        ),
        (3, "y last", 'GRU<hidden_size = 3, direction = "reverse">(x, w, r, c, n, h)'),
        LSTM,
    ],
    ids=["RNN", "GRU", "LSTM"],
)
def test_a_recurrent_layer_takes_any_length_in_one_launch(layer):
    model, ways = recurrent(*layer)
    compiled = apollo_tvm.compile(model)
    for steps, batch in ((1, 1), (6, 3), (3, 7)):
        assert_as_onnx_runtime(model, compiled, **sequences(ways, steps, batch))
    assert rules(compiled) == {ONE_LAUNCH}
    assert not compiled.plan.fallbacks


@pytest.mark.parametrize("threads", [2, 3])
def test_a_large_recurrent_weight_is_shared_out_in_whole_vectors(threads):
    """Each core has several tiles, which it takes in reverse in odd steps."""
    model = onnx_text("(float[t, 1, 4] x) => (float[] y)", "y = LSTM<hidden_size = 384>(x, w, r)")
    weights = {"w": normal(1, 1536, 4), "r": normal(1, 1536, 384) / 20}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    with mock.patch.object(common_tile, "tile_lengths", lambda axis, of_rows: [2, 32]):
        compiled = apollo_tvm.compile(model, threads=threads, cache=False)
    assert_as_onnx_runtime(model, compiled, x=normal(5, 1, 4))
    assert [each.tile for each in compiled.plan.kernels if ONE_LAUNCH in each.rules] == ["32 of 384"]


@needs_emulator
def test_a_recurrent_layer_on_cuda():
    model, ways = recurrent(*LSTM)
    assert_as_onnx_runtime(model, emulated(model), **sequences(ways, 3, 2))


def test_scan_over_an_open_length():
    model = onnx_text(
        f"(float[2] h, float[2, t] x) => ({untyped('last all')})",
        "last, all = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], "
        "scan_output_axes = [-1], scan_output_directions = [1], "
        "body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) "
        "{ p = Mul(s, h) t = Add(p, e) o = Neg(t) }>(h, x)",
    )
    compiled = apollo_tvm.compile(model)
    for length in (1, 4, 9):
        assert_as_onnx_runtime(model, compiled, h=normal(2), x=normal(2, length))
    last, none = compiled(normal(2), normal(2, 0))
    assert np.array_equal(last, normal(2)) and none.shape == (2, 0)


HALVING = (
    "body = l (int64 i, bool c, float[k] s, float[] g) => (bool d, float[k] t, float[] grown, float[k] o) "
    "{ t = Mul(s, half) size = ReduceL2<keepdims = 0>(t) d = Greater(size, small) "
    "grown = Concat<axis = 0>(g, t) f = Cast<to = 1>(i) o = Add(t, f) }"
)


def test_a_condition_ends_a_loop_that_stacks_and_grows(tmp_path):
    model = onnx_text(
        f"(float[k] x, int64 n, bool go) => ({untyped('y all steps')}) "
        "<float half = {0.5}, float small = {0.01}>",
        f"y, grown, rows = Loop<{HALVING}>(n, go, x, x) all = Neg(grown) steps = Exp(rows)",
    )
    compiled = apollo_tvm.compile(model)
    compiled.save(tmp_path / "loop.apollo")
    for each in (compiled, apollo_tvm.load(tmp_path / "loop.apollo")):
        for most in (1, 3, 2**63 - 1):
            assert_as_onnx_runtime(model, each, x=normal(5), n=np.array(most), go=np.array(True))
    for most, go in ((0, True), (-2, True), (5, False)):
        y, whole, steps = compiled(normal(3), most, go)
        assert np.array_equal(y, normal(3)) and np.array_equal(whole, -y) and steps.shape == (0, 3)
    assert "the shape of a result is known only when it ends" in rules(compiled).pop()


def test_loops_nest_and_branch():
    inner = (
        "body = m (int64 j, bool e, float[3] u) => (bool f, float[3] v) { f = Identity(e) "
        "r = Gather(x, j) v = Add(u, r) }"
    )
    choice = (
        "then_branch = p () => (float[3] a) { a = Neg(w) }, else_branch = q () => (float[3] b) { b = Abs(w) }"
    )
    model = onnx_text(
        "(float[n, 3] x, float[3] h, int64 count) => (float[3] y) <bool go = {1}, int64 two = {2}>",
        "y = Loop<body = l (int64 i, bool c, float[3] s) => (bool d, float[3] t) { d = Identity(c) "
        f"w = Loop<{inner}>(i, go, s) early = Less(i, two) t = If<{choice}>(early) }}>(count, go, h)",
    )
    compiled = assert_as_onnx_runtime(
        model, apollo_tvm.compile(model), x=normal(4, 3), h=normal(3), count=np.array(5)
    )
    with pytest.raises(apollo_tvm.InputError, match="index"):
        compiled(normal(4, 3), normal(3), 6)


@pytest.mark.parametrize("stacks", [False, True], ids=["kernel", "virtual machine"])
def test_ctrl_c_ends_a_loop_without_end(stacks):
    more, made = (", float o", "o = Abs(s)") if stacks else ("", "")
    model = onnx_text(
        f"(float x, bool go) => (float y{', float[n] all' * stacks})",
        f"y{', all' * stacks} = Loop<body = l (int64 i, bool c, float s) => (bool d, float t{more}) "
        f"{{ d = And(c, go) t = Neg(s) {made} }}>(, go, x)",
    )
    compiled = apollo_tvm.compile(model)
    assert (rules(compiled) == {ONE_LAUNCH}) != stacks
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            compiled(1.0, True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (compiled(2.0, False)[0] if stacks else compiled(2.0, False)) == 2


def test_a_stack_past_the_limit_is_refused():
    model = onnx_text(
        "(float[4] x, int64 n) => (float[4] y, float[m, 4] all)",
        "y, all = Loop<body = l (int64 i, bool c, float[4] s) => (bool d, float[4] t, float[4] o) "
        "{ d = Identity(c) t = Neg(s) o = Abs(s) }>(n, , x)",
    )
    compiled = apollo_tvm.compile(model)
    assert compiled(normal(4), 70)[1].shape == (70, 4)
    with pytest.raises(apollo_tvm.InputError, match="elements"):
        compiled(normal(4), 2**62)


def test_a_recurrent_weight_that_an_exporter_builds_is_a_constant_in_the_step():
    model = onnx_text(
        "(float[t, b, 4] x) => (float[] y)",
        "r = Concat<axis = 1>(top, bottom) y = RNN<hidden_size = 32>(x, w, r)",
    )
    shapes = {"top": (1, 10, 32), "bottom": (1, 22, 32), "w": (1, 32, 4)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(normal(*s) / 6, n) for n, s in shapes.items())
    compiled, x = apollo_tvm.compile(model), normal(70, 3, 4)
    assert_close(compiled(x), onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x}))
    (loop,) = (kernel for kernel in compiled.plan.kernels if ONE_LAUNCH in kernel.rules)
    assert "constant" in loop.stages[0].mdh


def counting_loop(start="0", stride=1, test="Less(next, n)", before="Less(first, n)", limit='""', sizes="t"):
    return onnx_text(
        f"(float[{sizes}, 3] x, float[3] h, int64 most) => (float[3] sum, int64 end, float[?, 3] rows)",
        f"""
        shape = Shape(x)
        zero = Constant<value = int64 {{0}}>()
        five = Constant<value = int64 {{5}}>()
        first = Constant<value = int64 {{{start}}}>()
        n = Gather(shape, zero)
        starts = {before}
        sum, end, rows = Loop({limit}, starts, h, first)<body = step(int64 s, bool c, float[3] total, int64 i)
            => (bool going, float[3] more, int64 next, float[3] row) {{
            stride = Constant<value = int64 {{{stride}}}>()
            one = Constant<value = int64[1] {{1}}>()
            axes = Constant<value = int64[1] {{0}}>()
            next = Add(i, stride)
            from = Reshape(i, one)
            to = Add(from, one)
            taken = Slice(x, from, to)
            row = ReduceSum<keepdims = 0>(taken, axes)
            more = Add(total, row)
            going = {test}
        }}>""",
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"start": "2", "stride": 3},
        {"test": "GreaterOrEqual(n, next)", "before": "GreaterOrEqual(n, first)"},
        {"before": "Constant<value = bool {1}>()", "start": "1", "stride": 2},
        {"limit": "five"},
        {"limit": "most"},
        {"test": "Less(s, n)", "before": "Less(zero, five)"},
        {"before": "Less(five, n)"},
        {"start": "-2"},
        {"test": "Less(next, most)", "before": "Less(first, most)"},
    ],
    ids=str,
)
def test_a_while_loop_with_a_counter(spelling):
    compiled = apollo_tvm.compile(model := counting_loop(**spelling))
    for length in (0, 1, 2, 7):
        given = {"x": normal(length, 3), "h": normal(3), "most": np.array(4)}
        expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
        for got, want in zip(compiled(**given), expected, strict=True):
            assert_close(got, want.reshape(got.shape))  # ONNX Runtime does not shape a stack of no rows


def test_a_loop_that_counts_through_an_axis_is_one_launch():
    assert rules(apollo_tvm.compile(counting_loop())) == {ONE_LAUNCH}
