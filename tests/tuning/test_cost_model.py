"""The learned cost model: that it decides on every CPU, how well, and that it can be rebuilt."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xgboost
from tvm.target import Target

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.cost.records import FEATURE_SET, read_logs
from apollo_tvm.frontend.sources import to_relax
from apollo_tvm.options import Options
from apollo_tvm.schedule.layout import tile_extents
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cpu.cost.features import NAMES
from apollo_tvm.targets.cpu.cost.learned import safest
from apollo_tvm.targets.cpu.cost.training import fit, samples_by_kernel
from apollo_tvm.targets.cpu.cost.trees import shipped_correction
from apollo_tvm.tuning.tuner import sites_of
from devtools.cost_data import refreshed
from devtools.cost_evaluation import held_out_scores
from devtools.sweep import Row
from tests.helpers import machine, on_x86

LOGS = Path(__file__).parents[2] / "tuning_logs"


@pytest.fixture(scope="module")
def records():
    return read_logs(sorted(LOGS.rglob("*.jsonl")))


def test_the_plan_says_that_it_decided():
    assert apollo_tvm.compile(workloads.attention(2, 64, 32).to_onnx()).plan.kernels[0].chosen_by == "learned"


def test_the_shipped_model_is_what_the_logs_give_in_any_order(records):
    kernels = samples_by_kernel(records[::-1])
    rows = [tuple(samples[0].record.features[0]) for samples in kernels.values()]
    assert fit(kernels.values()).factors(rows) == pytest.approx(shipped_correction().factors(rows), 0.1)


def test_it_chooses_better_tiles_than_the_roofline_on_a_configuration_that_it_has_not_seen(records):
    (scores,) = held_out_scores(records, read_logs(LOGS / "corpus/zen3-one-thread.jsonl")).values()
    assert scores["learned"].choice_loss < min(scores["roofline"].choice_loss, 0.05)


@on_x86
def test_the_stored_features_are_those_of_this_release():
    """Otherwise run `scripts/train_cost_model.py --refresh`. A new meaning needs a new FEATURE_SET."""
    stored = [each for each in read_logs(LOGS / "corpus/zen3.jsonl")[:80] if each.feature_set == FEATURE_SET]
    with machine(name="znver3"):
        again = refreshed([replace(each, features=[]) for each in stored])
    pairs = [(new.features, old.features) for new, old in zip(again, stored, strict=True) if new.features]
    assert len(stored) == 80 and len(pairs) >= 60  # the others' kernels are planned differently by now
    assert all(new == old for new, old in pairs)


@on_x86
@pytest.mark.parametrize("cpu", ["znver1", "haswell", "skylake-avx512"])
@pytest.mark.parametrize("l2_kib", [256, 512, 2048])
@pytest.mark.parametrize("cores", [2, 8])
def test_no_tile_of_a_few_rows_streams_all_of_a_large_weight(cpu, l2_kib, cores):
    body = "n = LayerNormalization(x, G) a = MatMul(n, U) b = Gelu(a) y = MatMul(b, V)"
    graph, _ = Row("", body, "x:128x768 G:768 U:768x3072 V:3072x768").made()
    with machine(name=cpu, l2_bytes=l2_kib << 10, cores=cores):
        sites = sites_of(
            to_relax(graph)[0], target_of(Target({"kind": "llvm", "mcpu": cpu})), Options(measure=False)
        )
    products = [stage for site in sites for stage in site.default[0].stages if stage.mdh.iterations > 1e8]
    assert len(products) == 2
    for stage in products:
        rows, columns, depth = tile_extents(stage).values()
        assert rows >= 12 or 4 * columns * depth <= l2_kib << 10


def test_a_near_tie_goes_to_the_choice_that_depends_least_on_a_rate():
    def features(**shares):
        return [shares.get(name, 0) for name in NAMES]

    risky, safe = features(multiplying=0.7, l3=0.7), features(multiplying=1, l3=0.05)
    assert safest([1, 1.005], [risky, safe]) == 1
    assert safest([1, 1.1], [risky, safe]) == 0


def test_our_walk_through_the_trees_gives_what_xgboost_predicts():
    trees = shipped_correction()
    booster = xgboost.Booster(model_file=bytearray(trees.content))
    # Features are rounded, so many lie exactly on a threshold.
    nodes = json.loads(trees.content)["learner"]["gradient_booster"]["model"]["trees"]
    asked, thresholds = (
        np.concatenate([each[key] for each in nodes]) for key in ("split_indices", "split_conditions")
    )
    rng = np.random.default_rng(0)
    columns = [rng.choice([0, *thresholds[asked == n]], 300) for n in range(booster.num_features())]
    rows = np.stack(columns, 1).astype(np.float32)
    got = trees.factors(list(map(tuple, rows.tolist())))
    np.testing.assert_allclose(got, np.exp(booster.inplace_predict(rows)), rtol=1e-5)
