"""The graphs that the CPU back end is tested with, on CUDA."""

import onnx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import apollo_tvm
from apollo_tvm.bench import workloads as w
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.case_graphs import CASES, check_case
from devtools.fuzz.generate import RandomGraph
from tests.cuda.devices import needs_nvrtc, on_each_device, resources, sources_and_plan
from tests.helpers import assert_close

SMALL = {
    "residual_layer_norm": lambda: w.residual_layer_norm(70, 768),
    "masked_softmax": lambda: w.masked_softmax(2, 3, 44),
    "log_softmax": lambda: w.log_softmax(3, 30522),
    "bias_gelu": lambda: w.bias_gelu(9, 3072),
    "bias_add_grad": lambda: w.bias_add_grad(601, 768),
    "layer_norm_backward": lambda: w.layer_norm_backward(520, 512),
    "interleaved_reduce": lambda: w.interleaved_reduce((5, 24, 7, 64)),
    "bias_pool": lambda: w.bias_pool((2, 5, 28, 56)),
    "adam": lambda: w.adam((768, 3071, 16384)),
    "mdh_mask": lambda: w.mdh_mask(3, 100),
    "batch_matmul": lambda: w.batch_matmul((2, 3), 128, 64),
    "attention": lambda: w.attention(2, 200, 64),
    "bert": lambda: w.bert(2, 32, 128, 4, 100),
}


@on_each_device
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("name", SMALL)
def test_workload_matches_float64(name, layers, device):
    workload = SMALL[name]()
    model = device(workload.to_onnx(), layers=layers)
    assert not model.plan.fallbacks
    assert_close(model(**workload.inputs), workload.reference())


@on_each_device
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_matches_float64(path, layers, device):
    check_case(path, lambda model: device(model, layers=layers))


@on_each_device
@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@settings(max_examples=35)
@given(seed=st.integers(0, 2**32), steps=st.sampled_from([4, 8, 14]))
@example(seed=85490, steps=14)  # a gather of a stitched tensor, under a concatenation's guard
def test_random_graphs_match_float64(layers, device, seed, steps):
    graph = RandomGraph(seed + layers, steps)
    model = device(graph.model, layers=layers)
    assert not model.plan.fallbacks
    assert_close(model(**graph.inputs), graph.expected, 2e-4)


@needs_nvrtc
@pytest.mark.parametrize("name", w.SUBGRAPHS)
def test_full_size_workload_spills_nothing_and_has_no_more_kernels_than_on_a_cpu(name):
    graph = w.SUBGRAPHS[name]().to_onnx()
    sources, plan = sources_and_plan(graph, CudaTarget.spec_of("sm_90a"))
    assert len(plan.kernels) <= len(apollo_tvm.compile(graph).plan.kernels)
    assert {(used.spilled_bytes, used.stack_bytes) for used in resources(sources, "sm_90a").values()} == {
        (0, 0)
    }


@needs_nvrtc
def test_nvrtc_compiles_the_cases_and_random_graphs():
    graphs = [onnx.parser.parse_model(path.read_text()) for path in CASES]
    graphs += [RandomGraph(seed, 8).model for seed in range(12)]
    sources = [source for graph in graphs for source in sources_and_plan(graph)[0]]
    assert len(resources(sources, "sm_90a")) == len(sources)
