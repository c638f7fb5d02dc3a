import copy
import os
import time
from contextlib import closing
from functools import partial

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from devtools.fuzz.campaign import fuzz, replay
from devtools.fuzz.case import Case, Setup
from devtools.fuzz.findings import WRONG
from devtools.fuzz.generate import RandomGraph
from devtools.fuzz.reference import evaluate
from devtools.fuzz.trial import attempt
from devtools.fuzz.worker import Worker
from tests.helpers import normal, onnx_text


def faulty_build(model, setup):
    """A back end that takes minima for maxima, fails at a Log, dies at an Exp and hangs at a Sqrt."""
    operators = {node.op_type for node in model.graph.node}
    if "Log" in operators:
        raise KeyError("Log")
    if "Exp" in operators:
        os._exit(3)
    if "Sqrt" in operators:
        time.sleep(60)
    model = copy.deepcopy(model)
    for node in model.graph.node:
        node.op_type = node.op_type.replace("ReduceMax", "ReduceMin")
    return lambda **inputs: tuple(ReferenceEvaluator(model).run(None, inputs))


def case_of(body, **setup):
    model = onnx_text("(float[6,40] x) => (float[6,40] y) <int64[1] axes = {1}>", body, 20)
    return Case(model, [{"x": normal(6, 40)}], Setup(**setup))


def test_planted_faults_are_found_shrunk_and_replayed(tmp_path, capsys):
    body = "a = Tanh(x) b = Add(a, x) c = ReduceMax<keepdims = 1>(b, axes) d = Sub(x, c) y = Abs(d)"
    wrong = case_of(body, layers=2, tiny=True)
    cases = {"wrong": wrong, "right": case_of("y = Tanh(x)"), "raises": case_of("a = Abs(x) y = Log(a)")}
    with closing(Worker(partial(attempt, build=faulty_build))) as worker:
        found = fuzz(cases.items(), worker, tmp_path)
        replayed = replay(sorted(tmp_path.iterdir()), worker)
    assert found.graphs == {"cpu": 3}
    assert found.failures == replayed.failures == {WRONG: 1, "KeyError in test_fuzzer.faulty_build": 1}
    assert f"--replay {tmp_path / 'wrong'}" in capsys.readouterr().out

    small = Case.load(tmp_path / "wrong")
    onnx.checker.check_model(small.model, full_check=True)
    assert [node.op_type for node in small.model.graph.node] == ["ReduceMax"]
    assert [x.shape for x in small.runs[0].values()] == [(1, 2)]
    assert small.setup == Setup()


def test_the_worker_outlives_a_crash_and_a_hang():
    with closing(Worker(partial(attempt, build=faulty_build))) as worker:
        crash = worker.attempt(case_of("y = Exp(x)"))
        assert (crash.kind, crash.detail) == ("crash", "the process ended with status 3")
        worker.patience = 0.1
        assert worker.attempt(case_of("y = Sqrt(x)")).kind == "hang"


def test_only_results_that_rounding_can_turn_are_excused():
    model = onnx_text("(float[3] x, float[3] z) => (bool[3] y)", "a = Mul(x, x) y = Less(a, z)", 20)
    x = np.float32([0.1, 0.1, np.nan])
    result = evaluate(model, {"x": x, "z": np.float32([x[0] * x[0], 0.0101, 1])})["y"]
    assert result.rejects(np.array([True, False, True])).tolist() == [False, True, True]
    assert not result.rejects(np.array([False, True, False])).any()


@pytest.mark.parametrize("seed", range(8))
def test_wide_graphs_are_valid_and_repeatable(seed):
    graph = RandomGraph(seed, 8, wide=True)
    onnx.checker.check_model(graph.model, full_check=True)
    assert graph.model == RandomGraph(seed, 8, wide=True).model
    tensors = evaluate(graph.model, graph.inputs)
    for output, expected in zip(graph.model.graph.output, graph.expected, strict=True):
        np.testing.assert_array_equal(tensors[output.name].value, expected)
