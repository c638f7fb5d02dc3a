"""Run by test_stand_in.py. After each test nothing is left on the device, and no call has been refused."""

import ctypes
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.codegen.nvcc import compile_source
from devtools.stand_in import ledger
from tests.case_graphs import CASES, check_case
from tests.helpers import as_tuple, assert_close, normal, onnx_text, relax_module

RUNTIME = ctypes.CDLL("libcudart.so.13")


def on_gpu(source, *examples, **options):
    return apollo_tvm.compile(source, *examples, target="cuda", **{"cache": False} | options)


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = ledger()
    yield
    if ledger().live_bytes or ledger().live_handles:
        gc.collect()
    after = ledger()
    assert (after.live_bytes, after.live_handles, after.refusals) == (0, 0, before.refusals)


@pytest.fixture
def bert():
    return workloads.bert(layers=2, length=16, width=32, words=9)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    check_case(path, on_gpu)


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 50, "intermediate_size": 48}
IDS, PIXELS = torch.arange(12)[None], torch.from_numpy(normal(1, 3, 28, 28))
MODELS = {
    "minilm, bert-base": (transformers.BertConfig(**TEXT), IDS),
    "distilgpt2": (transformers.GPT2Config(**SMALL, vocab_size=50, use_cache=False), IDS),
    "resnet-50": (transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]), PIXELS),
    "dinov2-small": (transformers.Dinov2Config(**SMALL, image_size=28), PIXELS),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_published_architecture_at_one_layer_from_several_threads(name):
    config, x = MODELS[name]
    module = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    model, want = on_gpu(module, [x]), module(x)[0].numpy()
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(model, [x.numpy()] * 4):
            assert_close(as_tuple(results)[0], want, 1e-4)


def test_a_saved_model_replays_and_allocates_nothing_once_warm(bert, tmp_path):
    on_gpu(bert.to_onnx()).save(tmp_path / "model")
    model = apollo_tvm.load(tmp_path / "model")
    model(**bert.inputs)
    warm = ledger()
    for _ in range(2):
        bert.inputs["input_ids"] = (bert.inputs["input_ids"] + 1) % 9
        assert_close(model(**bert.inputs), bert.reference(), 1e-4)
    assert ledger().allocations == warm.allocations and ledger().replays >= warm.replays + 2


def test_another_thread_may_use_cuda_during_a_capture(bert):
    model, done = on_gpu(bert.to_onnx()), threading.Event()

    def allocate():
        while not done.wait(0.002):
            tvm.runtime.tensor(normal(4), tvm.cuda())

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(allocate)
        try:
            assert_close(model(**bert.inputs), bert.reference(), 1e-4)
        finally:
            done.set()
        other.result()


def test_training_steps_from_several_threads():
    def loss(_, x, w):
        return R.sum(R.tanh(R.matmul(x, w)))

    x, w = normal(9, 20), normal(20, 7) / 4
    both = relax.transform.Gradient("main")(relax_module(loss, x, w))
    model = on_gpu(tvm.IRModule({"main": both["main_adjoint"].with_attr("global_symbol", "main")}))
    with ThreadPoolExecutor(3) as pool:
        for n, (_, (_, gradient)) in enumerate(pool.map(lambda n: model(x, w * n), range(3))):
            assert_close(gradient, x.T @ (1 - np.tanh(x.astype(float) @ (w * n)) ** 2))


@pytest.mark.parametrize(
    "body",
    [
        "n = NonZero(x)  y = Cast<to = 1>(n)",
        "u = Unique(x)  y = Neg(u)",
        "b = Cast<to = 9>(x)  c = Compress(x, b)  y = Neg(c)",
        "n = NonZero(x)  s = Shape(n)  c = Cast<to = 1>(s)  y = Sqrt(c)",
    ],
)
def test_what_the_host_computes_goes_back_to_the_gpu(body):
    graph, x = onnx_text("(float[n] x) => (float[] y)", body), np.float32([0, 3, 3, 0, -1])
    (want,) = onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"x": x})
    assert_close(on_gpu(graph)(x), want)


@pytest.mark.parametrize("is_open", [False, True])
def test_a_fallback_takes_more_rows_than_a_grid_has(is_open):
    x = normal(65_540, 2)
    spec = tvm.target.Target(
        {"kind": "cuda", "arch": "sm_90", "max_num_threads": 2}
    )  # to emulate few threads
    module = relax_module(lambda _, x: R.sort(x), (tirx.Var("rows", "int64"), 2) if is_open else x)
    with ThreadPoolExecutor(1) as pool:  # TVM keeps a fallback's scratch until its thread ends
        got = pool.submit(apollo_tvm.compile(module, target=spec), x).result()
    np.testing.assert_array_equal(got, np.sort(x))
    time.sleep(0.2)  # that comes after Python's part of the thread


def test_the_current_gpu_is_asked_and_used():
    x = normal(5)
    module = relax_module(lambda _, x: x + x, x)
    newer = on_gpu(module)

    def on_second():
        RUNTIME.cudaSetDevice(1)
        with pytest.raises(apollo_tvm.ModelError, match="compiled for sm_90, but the GPU is sm_86"):
            newer(x)
        assert_close(on_gpu(module)(x), 2 * x)
        return target_of("cuda").hardware

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(on_second).result()
    assert [(gpu.arch, gpu.multiprocessors) for gpu in (target_of("cuda").hardware, second)] == [
        ("sm_90", 114),
        ("sm_86", 28),
    ]


def test_nvcc_under_cuda_home_runs_once_for_each_kernel_and_is_cached():
    log, graph = Path(os.environ["CUDA_HOME"], "compiled"), workloads.bert(1, 24, 32, words=9).to_onnx()
    log.write_text("")
    kernels = {kernel.name for kernel in on_gpu(graph, cache=True).plan.kernels}
    assert len(log.read_text()) == len(kernels)
    compile_source.cache_clear()
    on_gpu(graph, cache=True, measure=False)  # another model to the cache, with the same kernels
    assert len(log.read_text()) == len(kernels)
