"""The learned cost model: where it decides, that its plans are right, and that it can be rebuilt."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.cost.records import read_logs
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.cost.learned import shipped_correction, shipped_hardware
from apollo_tvm.targets.cpu.cost.training import fit, samples_by_kernel
from apollo_tvm.tuning.tuner import sites_of
from devtools.cost_evaluation import held_out_scores
from devtools.fuzz.generate import RandomGraph
from tests.helpers import assert_close, learned_model, normal, onnx_model


@pytest.fixture(scope="module")
def records():
    return read_logs(Path(__file__).parents[2] / "tuning_logs")


def test_the_plan_says_which_model_decided():
    graph = workloads.attention(2, 64, 32).to_onnx()
    assert apollo_tvm.compile(graph, cache=False).plan.kernels[0].chosen_by == "roofline"
    with learned_model():
        assert apollo_tvm.compile(graph, cache=False).plan.kernels[0].chosen_by == "learned"


@settings(max_examples=30)
@given(seed=st.integers(0, 2**32))
def test_learned_plans_are_right(seed):
    graph = RandomGraph(seed, 10)
    with learned_model():
        assert_close(apollo_tvm.compile(graph.model)(**graph.inputs), graph.expected, 2e-4)


def test_the_shipped_model_is_what_the_logs_give_in_any_order(records):
    kernels = samples_by_kernel(records)
    first, second = (fit(samples_by_kernel(each).values()) for each in (records, records[::-1]))
    assert first.booster.save_raw("json") == second.booster.save_raw("json")
    assert tuple(json.loads(first.booster.attr("hardware"))) == shipped_hardware()
    features = [tuple(samples[0].record.features[0]) for samples in kernels.values()]
    assert list(map(first.factor, features)) == pytest.approx(
        list(map(shipped_correction().factor, features)), 0.05
    )


def test_it_chooses_better_than_the_roofline_for_models_that_it_has_not_seen(records):
    scores = held_out_scores(records)
    assert scores["learned"].choice_loss < min(scores["roofline"].choice_loss, 0.1)


def test_it_never_takes_a_tile_that_the_roofline_finds_far_slower():
    """Rows two at a time would read all the weights again and again."""

    def layers(g, x):
        return g.apply("Relu", g.apply("Tanh", x) @ g.constant(normal(128, 512))) @ g.constant(
            normal(512, 128)
        )

    with learned_model():
        (site, *_) = sites_of(to_relax(onnx_model(layers, normal(784, 128)))[0], target_of("cpu"), Options())
    prior = site.hardware.prior()
    assert prior.seconds(site.default) < 1.3 * min(prior.seconds([loop]) for loop in site.loops(site.stages))
    assert (shipped_correction().rates > 0).all()
