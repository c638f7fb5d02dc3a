"""Calls on a real GPU."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tvm
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.runtime.cuda_driver import present_architecture
from tests.cuda import states
from tests.helpers import assert_close, normal, relax_module

pytestmark = pytest.mark.skipif(not present_architecture(), reason="this machine has no CUDA GPU")
X = normal(64, 64)
BUSY_CYCLES = 200_000_000


@pytest.fixture
def torch():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return torch


@pytest.fixture(scope="module")
def doubled():
    return apollo_tvm.compile(relax_module(lambda _, x: x + x, X), target="cuda")


def test_numpy_comes_back_as_numpy(doubled):
    assert type(doubled(X)) is np.ndarray
    assert_close(doubled(X.T), 2 * X.T)


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:1"])
def test_torch_comes_back_on_its_device(doubled, torch, device):
    if device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("this machine has one GPU")
    result = doubled(torch.from_numpy(X).to(device))
    assert (result.device, torch.cuda.current_device()) == (torch.device(device), 0)
    assert_close(result.cpu().numpy(), 2 * X)


@pytest.mark.parametrize("offset", [0, 4, 1])
def test_an_input_may_start_anywhere(doubled, torch, offset):
    x = torch.randn(X.size + offset, device="cuda")[offset:].view(X.shape)
    assert torch.equal(doubled(x), 2 * x)


def test_a_strided_input(doubled, torch):
    x = torch.from_numpy(X).cuda().T
    assert torch.equal(doubled(x), 2 * x)


@pytest.mark.parametrize("fallback", [False, True])
def test_work_follows_the_current_stream(torch, fallback):
    model = apollo_tvm.compile(
        relax_module(lambda _, x: R.sort(x + x) if fallback else x + x, X), target="cuda"
    )
    x = torch.zeros(X.shape, device="cuda")
    model(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        result = model(x.fill_(1)).cpu()
    assert_close(result.numpy(), np.full(X.shape, 2))


def test_a_dropped_result_is_not_reused_while_another_stream_reads_it(doubled, torch):
    ones, zeros = torch.ones(X.shape, device="cuda"), torch.zeros(X.shape, device="cuda")
    kept = torch.empty_like(ones)
    torch.cuda.synchronize()
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(slow):
        result = doubled(ones)
    with torch.cuda.stream(quick):
        doubled(zeros)
    with torch.cuda.stream(slow):
        torch.cuda._sleep(BUSY_CYCLES)
        kept.copy_(result)
    del result
    with torch.cuda.stream(quick):
        doubled(zeros)
    torch.cuda.synchronize()
    assert torch.equal(kept, 2 * ones)


@pytest.mark.parametrize("fallback", [False, True])
def test_record_stream_keeps_a_dropped_result_for_another_stream(torch, fallback):
    model = apollo_tvm.compile(
        relax_module(lambda _, x: R.sort(x + x) if fallback else x + x, X), target="cuda"
    )
    ones, zeros, other = (
        torch.ones(X.shape, device="cuda"),
        torch.zeros(X.shape, device="cuda"),
        torch.cuda.Stream(),
    )
    kept, result = torch.empty_like(ones), model(ones)
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        torch.cuda._sleep(BUSY_CYCLES)
        kept.copy_(result)
    result.record_stream(other)
    del result
    model(zeros)
    torch.cuda.synchronize()
    assert torch.equal(kept, 2 * ones)


def test_a_call_is_captured_in_a_graph_of_torchs(torch):
    workload = workloads.layer_norm_backward(300, 96)
    model = apollo_tvm.compile(workload.to_onnx(), target="cuda", layers=1)
    inputs = [torch.zeros(x.shape, device="cuda") for x in workload.inputs.values()]
    model(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = model(*inputs)
    for tensor, array in zip(inputs, workload.inputs.values(), strict=True):
        tensor.copy_(torch.from_numpy(array))
    graph.replay()
    assert_close(tuple(each.cpu().numpy() for each in results), workload.reference())


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch_goes_on_after_we_ran_out_of_memory(torch, device, fallback):
    def graph(_, x):
        return R.sort(x + R.permute_dims(x)) if fallback else x + R.permute_dims(x)

    model = apollo_tvm.compile(relax_module(graph, (tvm.tirx.Var("n", "int64"), 1)), target="cuda")
    with pytest.raises(MemoryError):
        model(torch.ones(1 << 19, 1, device=device))
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.mark.parametrize("check", states.CHECKS, ids=lambda check: check.__name__)
def test_state(check):
    check(partial(apollo_tvm.compile, target="cuda"))


def test_a_state_takes_tensors_on_the_gpu_from_any_stream(torch):
    state = apollo_tvm.compile(states.GROWING, target="cuda", state=states.TIES).new_state()
    xs, results = states.pieces([3, 1, 1]), []
    for x in [torch.from_numpy(each).cuda() for each in xs]:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES // (1 + 9 * len(results)))
            results.append(state(x))
    torch.cuda.synchronize()
    assert_close(tuple(each.cpu().numpy() for each in results), states.answers(xs), 1e-4)


def test_replays_follow_their_inputs_and_leave_earlier_results_alone(torch):
    workload = workloads.bert(layers=2, length=16, width=32, words=9)
    model = apollo_tvm.compile(workload.to_onnx(), target="cuda")
    ids, mask = workload.inputs.values()
    batches = [(ids + shift) % 9 for shift in range(3)]
    results = [model(torch.from_numpy(batch).cuda(), mask) for batch in batches]
    for batch, result in zip(batches, results, strict=True):
        workload.inputs["input_ids"] = batch
        assert_close(result.cpu().numpy(), workload.reference(), 1e-4)


def test_threads_share_a_model(doubled):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: doubled(X * n), range(16)))
    assert_close(tuple(results), [2 * X * n for n in range(16)])


def test_a_profile_times_each_launch():
    explained = apollo_tvm.explain(relax_module(lambda _, x: x + x, X), target="cuda", profile=True)
    assert [kernel["measured_seconds"] > 0 for kernel in json.loads(explained.to_json())["kernels"]] == [True]
