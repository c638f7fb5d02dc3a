"""State, from `compile`, from a saved model and from C."""

import copy
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm import InputError, ModelError
from apollo_tvm.compiler.passes import fuse
from apollo_tvm.compiler.planner import Hooks
from apollo_tvm.compiler.variants import variants_of
from apollo_tvm.frontend.sources import open_source
from apollo_tvm.measure.stopwatch import reach_of
from apollo_tvm.options import Options
from apollo_tvm.targets import target_of
from relay_passes.expr.index import SIZE_HINT
from tests.helpers import assert_close, normal, onnx_text, relax_module

WEIGHT = normal(96, 80) / 8
# A cache that grows, and a running total.
GROWING = onnx_text(
    "(float[b, p, 80] past, float[b, n, 96] x, float[b, 80] sum)"
    " => (float[] y, float[] present, float[] next)",
    """rows = MatMul(x, w)  present = Concat<axis = 1>(past, rows)  axes = Constant<value_ints = [1]>()
        all = ReduceSum<keepdims = 0>(present, axes)  next = Add(sum, all)  y = Neg(next)""",
)
GROWING.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
TIES = {"past": "present", "sum": "next"}
# As Optimum merges two decoders: the branch with a past has nothing to say of the encoder's keys.
MERGED = onnx_text(
    "(float[b, n] x, float[b, e] heard, float[b, p] past_own, float[b, e] past_other, bool[1] use_past)"
    " => (float[] y, float[] present_own, float[] present_other)",
    """y, present_own, present_other = If(use_past) <
        then_branch = g1 () => (float[] y1, float[] own1, float[] other1) {
            own1 = Concat<axis = 1>(past_own, x)  other1 = Constant<value = float[0, 1] {}>()
            a = ReduceSum(own1)  c = ReduceSum(past_other)  y1 = Add(a, c) },
        else_branch = g2 () => (float[] y2, float[] own2, float[] other2) {
            own2 = Identity(x)  other2 = Neg(heard)  y2 = ReduceSum(x) }>""",
)


@pytest.fixture(scope="module")
def model():
    return apollo_tvm.compile(GROWING, state=TIES)


def pieces(counts, batch=1):
    return [normal(batch, count, 96) + n / 4 for n, count in enumerate(counts)]


def answers(xs):
    return list(-np.cumsum(np.cumsum([(x.astype(float) @ WEIGHT).sum(1) for x in xs], 0), 0))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 3), st.integers(1, 30))
def test_any_calls_up_to_the_capacity(model, counts, batch, capacity):
    state, taken = model.new_state(capacity), []
    for x in pieces(counts, batch):
        if state.length + x.shape[1] > capacity:
            with pytest.raises(InputError, match=f"needs a larger capacity.*capacity is {capacity}"):
                state(x)
        else:
            taken.append(x)
            assert_close(state(x=x), answers(taken)[-1], 1e-4)
    assert state.length == sum(x.shape[1] for x in taken)


def test_both_plans_have_one_copy_of_the_weights_and_none_of_the_cache(model, tmp_path):
    assert (model.input_names, model.output_names, len(model.plans)) == (("x",), ("y",), 2)
    for plan in model.plans.values():
        assert not plan.fallbacks
        assert "concatenate" not in {each.op for kernel in plan.kernels for each in kernel.operators}
    assert any({"matmul", "put"} <= {each.op for each in k.operators} for k in model.plan.kernels)
    model.save(tmp_path / "model")
    for each in (model, loaded := apollo_tvm.load(tmp_path / "model")):
        programs = each._program, *each._program.variants
        assert len({w.data_ptr() for p in programs for w in p.weights if w.dtype == "float32"}) == 1
    assert_close(tuple(map(loaded.new_state(), xs := pieces([3, 1]))), answers(xs), 1e-4)


def test_a_state_is_copied_pickled_and_resumed(model):
    state, xs = model.new_state(9), pieces([3, 1, 2])
    state(xs[0])
    assert_close(state.tensors()["past"], xs[0] @ WEIGHT, 1e-4)
    others = copy.copy(state), pickle.loads(pickle.dumps(state)), model.new_state(20, state.tensors())
    state(xs[2])
    for other in others:
        assert other.length == 3
        assert_close(other(xs[1]), answers(xs)[1], 1e-4)


def test_threads_have_states_of_their_own_or_take_turns(model):
    xs, shared = pieces([2, 1, 1, 4]), model.new_state()
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: tuple(map(model.new_state(), xs)), range(8)):
            assert_close(got, answers(xs), 1e-4)
        list(pool.map(shared, [xs[1]] * 40))
    assert_close(shared(xs[1]), answers([xs[1]] * 41)[-1], 1e-4)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda m: m(normal(1, 1, 96)), "call what its new_state"),
        (lambda m: m.new_state(0), "capacity must be from 1"),
        (lambda m: m.new_state(2, {"past": normal(1, 3, 80)}), "more positions than the capacity"),
        (lambda m: m.new_state(2, {"present": 0}), "the state has no 'present'"),
        (lambda m: m.new_state(9, {"past": normal(1, 3, 8)}), "expected shape"),
        (lambda m: m.new_state(9, {"sum": normal(2, 80)})(normal(1, 1, 96)), "'sum': axis 0 has length 2"),
        (
            lambda m: list(map(m.new_state(), [normal(2, 1, 96), normal(1, 1, 96)])),
            "'past': axis 0 has length 2",
        ),
    ],
)
def test_a_mistake_is_named(model, attempt, cause):
    with pytest.raises(InputError, match=cause):
        attempt(model)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"b*": "y"}, "names no input; they are 'a'"),
        ({"a": "x"}, "no output 'x'"),
        ({"a": "i"}, "types or ranks differ"),
        ({"a": "y"}, "the state's 'a' needs 6 == 3"),
    ],
)
def test_a_wrong_tie_is_named(state, cause):
    source = onnx_text(
        "(float[3] a) => (float[] y, int64[] i)", "y = Concat<axis = 0>(a, a)  i = Cast<to = 7>(a)"
    )
    with pytest.raises(ModelError, match=cause):
        apollo_tvm.compile(source, state=state)


def test_a_state_is_never_the_callers_array():
    source = relax_module(lambda _, x, old: relax.Tuple([R.add(x, old), x]), (3,), (3,))
    names = [each.name for each in source["main"].params]
    state, x = apollo_tvm.compile(source, state={names[1]: "output1"}).new_state(), np.ones(3, "f")
    state(x)
    x += 1
    assert state(x).tolist() == [3, 3, 3]


def test_a_relax_module_grows_in_place():
    def build(_, past, x):
        return relax.Tuple([R.max(present := R.concat([past, x], 1), [1]), present])

    source = relax_module(build, *((2, tirx.Var(n, "int64")) for n in "pn"))
    state = apollo_tvm.compile(source, state={source["main"].params[0].name: "output1"}).new_state()
    assert [state(np.array(x, "f")).tolist() for x in ([[1, 5], [3, 2]], [[4], [4]])] == [[5, 3], [5, 4]]


@pytest.mark.parametrize("write", ["TensorScatter<axis = 1>(cache, x, at)", "ScatterND(cache, places, x)"])
def test_a_cache_of_fixed_length_is_written_in_place(write):
    header = "(float[1, 500, 4] cache, float[1, 1, 4] x, int64[1] at, int64[1, 1, 2] places)"
    header += " => (float[] y, float[] next)"
    source = onnx_text(header, f"next = {write}  y = ReduceSum<keepdims = 0>(next)")
    source.opset_import[0].version = 24
    model = apollo_tvm.compile(source, state={"cache": "next"})
    assert max(kernel.bytes_written for kernel in model.plan.kernels) < 100
    state = model.new_state()

    def put(at):
        return state(np.full((1, 1, 4), at, "f"), [at], [[[0, at]]])

    assert [put(3), put(499)] == [12, 2008]
    with pytest.raises(InputError):
        put(500)
    assert put(3) == 2008


@pytest.fixture(scope="module")
def merged():
    return apollo_tvm.compile(MERGED, state={"past_*": "present_*"})


def test_a_merged_decoder(merged):
    assert list(merged.plans) == ["use_past is False", "x.shape[0] is 1 and x.shape[1] is 1", "any call"]
    state = merged.new_state()
    calls = ([[1, 2]], False), ([[3]], True), ([[4, 5]], True)
    assert [state(x, [[10, 20]], [flag]).item() for x, flag in calls] == [3, -24, -15]
    with pytest.raises(InputError, match="needs to be new"):
        state([[1]], [[10, 20]], [False])


def test_from_c(merged, tmp_path):
    merged.export(folder := tmp_path / "model")
    linked = [f"-I{folder}", f"-L{folder}", "-lapollo", f"-Wl,-rpath,{folder}"]
    source = Path(__file__).with_name("converse.c")
    subprocess.run(["cc", "-Wall", "-Werror", source, *linked, "-o", tmp_path / "converse"], check=True)
    lines = subprocess.check_output([tmp_path / "converse", folder], text=True).splitlines()
    assert lines[:3] == ["this model keeps state: call apollo_step", "3 after 2", "-24 after 3"]
    assert "larger capacity" in lines[3] and lines[4] == "-20 after 4"
    assert lines[5:] == ["past_own has 4", "-3 after 6"]


def test_a_kernel_that_is_timed_gets_room_for_what_an_update_reaches():
    def build(_, past, x):
        return relax.Tuple([R.sum(x), R.concat([past, R.exp(x)], 1)])

    source, sites = relax_module(build, (3, tirx.Var("p", "int64"), 8), (3, 1, 8)), []
    variant = next(variants_of(open_source(source, None, None), {source["main"].params[0].name: "output1"}))
    fuse(variant.module, target_of("cpu"), Options(measure=False), Hooks(sites.append))
    assert max(n for site in sites for n in reach_of(site.default).values()) >= 3 * SIZE_HINT * 8


def test_a_model_with_state_is_explained_and_tuned(tmp_path):
    source = onnx_text(
        "(float[n, new, 8] x, float[n, past, 8] old) => (float[] y, float[] kept)",
        "kept = Concat<axis = 1>(old, x) y = ReduceMax(kept)",
    )
    state = {"old": "kept"}
    explained = apollo_tvm.explain(source, state=state, profile=True)
    assert explained.plan == apollo_tvm.compile(source, state=state).plan
    assert "measured_seconds" in explained.to_json()
    assert apollo_tvm.tune(source, state=state, log=tmp_path / "log.jsonl", budget=0).speedup is None
