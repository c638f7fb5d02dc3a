from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import apollo_tvm
from devtools.fuzz.generate import RandomGraph
from devtools.fuzz.trial import older_cpu
from tests.helpers import assert_close, tiny_tiles


@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@settings(max_examples=50)
@given(
    seed=st.integers(0, 2**32),
    steps=st.sampled_from([4, 8, 14]),
    tiling=st.sampled_from([tiny_tiles, nullcontext]),
    cpu=st.sampled_from(["host", "haswell", "x86-64-v2"]),
)
def test_random_graphs_match_float64(layers, seed, steps, tiling, cpu):
    graph = RandomGraph(seed + layers, steps)
    with tiling():
        model = apollo_tvm.compile(graph.model, target=older_cpu(cpu), layers=layers)
    assert not model.plan.fallbacks
    assert_close(model(**graph.inputs), graph.expected, 2e-4)
