"""A small part of the zoo, with open sizes: its results, and its plans."""

import pytest

import apollo_tvm
from devtools.zoo import ASIDE, ZOO, routes


def test_a_fifth_of_fifty_is_kept_aside():
    assert len(ZOO) >= 50 and set(ASIDE) <= ZOO.keys() and len(ASIDE) == len(ZOO) // 5


@pytest.mark.parametrize(
    ("name", "route", "most_kernels"),
    [("wavenet", "onnx-script", 14), ("u-net", "onnx-script", 34), ("recommender", "export", 16)],
)
def test_a_network_is_right_and_fused(name, route, most_kernels, monkeypatch, tmp_path):
    models, compile_ = [], apollo_tvm.compile
    monkeypatch.setattr(routes, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(
        apollo_tvm, "compile", lambda source: models.append(compile_(source, measure=False)) or models[-1]
    )
    assert routes.check(ZOO[name], route) == routes.RIGHT
    assert len(models[0].plan.kernels) <= most_kernels and not models[0].plan.fallbacks
