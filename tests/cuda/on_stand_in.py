"""Run by test_stand_in.py. After each test nothing is left on the device, and no call has been refused."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.bench import workloads
from apollo_tvm.runtime.library import compiling_with
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.roofline import GpuRoofline
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.case_graphs import CASES, check_case, in_float64
from devtools.stand_in import compile_source, ledger
from tests.cuda import states
from tests.helpers import as_tuple, assert_close, normal, onnx_text, relax_module

RUNTIME = ctypes.CDLL("libcudart.so.13")
nvrtc.compile_source = compile_source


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


def test_a_graph_follows_open_sizes_and_changes_only_the_nodes_that_must(tmp_path):
    def chain(_, x):
        for _ in range(4):
            x = R.nn.softmax(x + R.sum(x, 0))
        return x

    module = relax_module(chain, (tirx.Var("rows", "int64"), 24))
    model, reference = on_gpu(module, layers=1), apollo_tvm.compile(module)
    for rows in (3, 700, 0, 3, 3):
        before = ledger()
        assert_close(model(x := normal(rows, 24)), reference(x))
        assert ledger().replays - before.replays == (rows > 0)
    assert ledger().node_changes - before.node_changes < len(model.plan.kernels) / 2


def test_another_thread_may_allocate_and_synchronize_during_the_first_call(bert):
    model, done = on_gpu(bert.to_onnx()), threading.Event()

    def allocate():
        while not done.wait(0.002):
            tvm.runtime.tensor(normal(4), tvm.cuda())
            assert RUNTIME.cudaDeviceSynchronize() == 0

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


def test_a_file_of_the_release_that_captured_graphs_still_runs(monkeypatch):
    """Its machine code is for a real GPU, so the stand-in compiles the sources that it holds."""
    stand_in = compiling_with(lambda source: compile_source(source, "sm_90").fatbin)
    monkeypatch.setattr("apollo_tvm.runtime.library.compiling_with", lambda _: stand_in)
    folder, x = Path(__file__).parents[1] / "released/a38aed2", normal(6, 8)
    model = apollo_tvm.load(folder / "cuda.apollo")
    for scale in (1, 2):
        (want,) = in_float64(onnx.parser.parse_model((folder / "cuda.onnxtxt").read_text()), {"x": x * scale})
        assert_close(model(x * scale), want)
    assert b"run_or_capture" in model._program.bytecode


def test_the_current_gpu_is_asked_and_used():
    x = normal(5)
    module = relax_module(lambda _, x: x + x, x)
    newer = on_gpu(module)

    def on_second():
        RUNTIME.cudaSetDevice(1)
        with pytest.raises(apollo_tvm.ModelError, match="compiled for sm_90a, but the GPU is sm_86"):
            newer(x)
        assert_close(on_gpu(module)(x), 2 * x)
        return target_of("cuda").hardware

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(on_second).result()
    assert [(gpu.arch, gpu.multiprocessors) for gpu in (target_of("cuda").hardware, second)] == [
        ("sm_90a", 114),
        ("sm_86", 28),
    ]


def test_each_kernel_is_compiled_once_and_is_cached():
    graph = workloads.bert(1, 24, 32, words=9).to_onnx()
    compile_source.cache_clear()
    kernels = {kernel.name for kernel in on_gpu(graph, cache=True).plan.kernels}
    assert compile_source.cache_info().misses == len(kernels)
    compile_source.cache_clear()
    on_gpu(graph, cache=True, measure=False)  # another model to the cache, with the same kernels
    assert compile_source.cache_info().misses == 0


def test_a_file_that_needs_more_shared_memory_than_the_gpu_has_is_refused_by_load(tmp_path):
    attention, spec = workloads.attention(1, 512, 16).to_onnx(), CudaTarget.spec_of("sm_80")
    with pytest.MonkeyPatch.context() as patch:  # as if an A100 were present, and the scores filled it
        patch.setattr("apollo_tvm.targets.cuda.target._as_present", lambda gpu: gpu)
        patch.setattr(GpuRoofline, "best", lambda self, groups: max(groups, key=self.footprint))
        apollo_tvm.compile(attention, target=spec).save(tmp_path / "a100")
    apollo_tvm.compile(attention, target=spec).save(tmp_path / "any")

    def on_second():
        RUNTIME.cudaSetDevice(1)
        with pytest.raises(
            apollo_tvm.ModelError, match=r"needs 1\d\d KiB of shared memory.*sm_86.* allows 99"
        ):
            apollo_tvm.load(tmp_path / "a100")
        apollo_tvm.load(tmp_path / "any")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(on_second).result()


@pytest.mark.parametrize("then", [lambda x: x, lambda x: R.sort(x)], ids=["launches", "fallback"])
def test_a_failed_allocation_leaves_no_error_for_the_next_library(then):
    n = tirx.Var("n", "int64")
    model = on_gpu(relax_module(lambda _, x: then(x + R.permute_dims(x)), (n, 1)))
    with pytest.raises(MemoryError):
        model(normal(1 << 15, 1))
    assert RUNTIME.cudaPeekAtLastError() == 0


_TRAP = """
import gc, numpy as np, pytest
from tvm.relax import op as R
from tests.cuda.on_stand_in import normal, on_gpu, relax, relax_module
table, ids = normal(10, 8), np.array([3, 4])
graph = lambda _, table, ids: {then}(R.take(table, ids * ids, 0) * relax.const(table_of_ones))
table_of_ones = np.ones(8, "float32")
model, other = (on_gpu(relax_module(graph, table, ids)) for _ in range(2))
other(table, ids // 2)
for _ in range(2):
    with pytest.raises(RuntimeError, match="launch failure"):
        model(table, ids)
del model
gc.collect()
print("alive")
"""


@pytest.mark.parametrize("then", ["", "R.nonzero"], ids=["launches", "fallback"])
def test_after_a_trap_models_can_be_dropped_and_python_ends_well(then):
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", _TRAP.format(then=then)],
        env=os.environ | paths,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "alive\n"), done.stderr


def test_a_caller_that_allocates_gets_its_results_in_its_own_memory():
    """PyTorch is such a caller, so that `record_stream` holds for them."""
    x, made = normal(9, 40), {}
    model = on_gpu(relax_module(lambda _, x: (R.nn.softmax(x, 0) + R.sum(x), R.sum(x, 1)), x), layers=1)

    def allocate(number, dtype, *shape):
        made[number] = tvm.runtime.empty(shape, dtype, tvm.cuda())
        return made[number].data_ptr()

    call = tvm.get_global_func("apollo_tvm.call_on_gpu")
    call(0, allocate, False, model._open().address, 0, tvm.runtime.tensor(x, tvm.cuda()))
    assert sorted(made) == [-1, 0, 1]
    assert_close((made[0].numpy(), made[1].numpy()), model(x))


@pytest.mark.parametrize("check", states.CHECKS, ids=lambda check: check.__name__)
def test_state(check):
    check(on_gpu)


def test_a_state_stays_on_the_gpu():
    state, xs = on_gpu(states.GROWING, state=states.TIES).new_state(1 << 12), states.pieces([2, 1, 1, 1, 1])
    for x in xs[:-1]:
        state(x)
    warm = ledger()
    assert_close(state(xs[-1]), states.answers(xs)[-1], 1e-4)
    assert ledger().allocations == warm.allocations and ledger().live_bytes > (1 << 12) * 80 * 4
