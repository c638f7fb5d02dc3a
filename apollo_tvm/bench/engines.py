"""Each engine at its best settings, as a function from NumPy arrays to NumPy arrays."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from apollo_tvm.bench.arrays import jax_functions, torch_functions
from apollo_tvm.bench.workloads import WORKLOADS
from apollo_tvm.hardware import core_count

Run = Callable[..., Any]


@dataclass(frozen=True)
class Job:
    """A model file and its inputs. `workload` names the built-in one that it was traced from."""

    path: Path
    inputs: dict[str, np.ndarray]
    workload: str | None = None


@dataclass(frozen=True)
class Engine:
    name: str
    package: str
    build: Callable[[Job], Run]
    reads_onnx: bool = True

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _apollo(layers: int) -> Callable[[Job], Run]:
    def build(job: Job) -> Run:
        from apollo_tvm.compiler import compile

        return compile(job.path, job.inputs, layers=layers)

    return build


def _stock_tvm(job: Job) -> Run:
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    from apollo_tvm.hardware import resolve_target
    from apollo_tvm.runtime.arrays import from_tvm
    from apollo_tvm.runtime.threads import use_all_cores

    use_all_cores()
    target = resolve_target("cpu")
    module = from_onnx(onnx.load(job.path), {name: list(array.shape) for name, array in job.inputs.items()})
    built = tvm.compile(module, target, relax_pipeline=relax.get_default_pipeline(target))
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    # Its kernels assume 64-byte alignment, so NumPy's arrays have to be copied.
    return lambda *arrays: from_tvm(main(*map(tvm.runtime.tensor, arrays)), as_torch=False)


def _onnx_runtime(job: Job) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = core_count(), 3
    session = onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(job.inputs, arrays, strict=True)))


def _openvino(job: Job) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(job.path)
    model.reshape({name: list(array.shape) for name, array in job.inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    # As with every other engine, a result must outlive the next call, so outputs are not shared.
    return lambda *arrays: request.infer(arrays, share_inputs=True).to_tuple()


def _inductor(job: Job) -> Run:
    import torch

    torch.set_num_threads(core_count())
    torch.set_grad_enabled(False)
    function = WORKLOADS[str(job.workload)]().bound(torch_functions())
    compiled = torch.compile(function, dynamic=False, options={"freezing": True})
    return lambda *arrays: [result.numpy() for result in compiled(*map(torch.from_numpy, arrays))]


def _xla(job: Job) -> Run:
    import jax

    compiled = jax.jit(WORKLOADS[str(job.workload)]().bound(jax_functions()))
    return lambda *arrays: [np.asarray(result) for result in compiled(*arrays)]


OURS, STOCK = "apollo", "stock"
PEERS = (
    Engine("onnxruntime", "onnxruntime", _onnx_runtime),
    Engine("openvino", "openvino", _openvino),
    Engine("inductor", "torch", _inductor, reads_onnx=False),
    Engine("xla", "jax", _xla, reads_onnx=False),
)
LOWER_LAYERS: Sequence[Engine] = [Engine(f"layers={n}", "tvm", _apollo(n)) for n in (1, 2)]
_ALL = (Engine(OURS, "tvm", _apollo(3)), *LOWER_LAYERS, Engine(STOCK, "tvm", _stock_tvm), *PEERS)
ENGINES = {engine.name: engine for engine in _ALL}
