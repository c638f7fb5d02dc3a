"""Each engine at its best settings, called as its own users call it.

A peer keeps its inputs and results in its own arrays, so a timed call converts and copies nothing.
"""

from __future__ import annotations

import importlib.util
import math
import statistics
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from apollo_tvm.bench.arrays import jax_functions
from apollo_tvm.bench.hub import HubModel, cache_folder
from apollo_tvm.bench.limit import limit_kernel
from apollo_tvm.bench.workloads import BuiltIn
from apollo_tvm.compiler.entries import compile
from apollo_tvm.errors import ModelError
from apollo_tvm.runtime.arrays import from_tvm
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.threads import core_count, use_all_cores
from apollo_tvm.targets.cpu.target import CpuTarget


@dataclass(frozen=True)
class Built:
    run: Callable[[], Any]
    """The timed call. It returns once the results are complete."""
    kernels: int | None = None
    to_numpy: Callable[[Any], Any] = lambda results: results
    """Of what `run` returns. It is not timed."""

    def outputs(self) -> list[np.ndarray]:
        results = self.to_numpy(self.run())
        return list(map(np.array, results if isinstance(results, tuple | list) else [results]))


class Written(ABC):
    """A model that is written both in ONNX and in PyTorch."""

    @abstractmethod
    def module(self) -> Callable[..., Any]: ...

    @abstractmethod
    def reference(self, inputs: dict[str, np.ndarray]) -> Sequence[np.ndarray]: ...


@dataclass(frozen=True)
class Job:
    """A model file and its inputs. `origin` is what the file was exported from, if that is ours."""

    path: Path
    inputs: dict[str, np.ndarray]
    origin: BuiltIn | HubModel | Written | None = None
    keep_open: bool = False
    cpu: str | None = None
    """What ours is built for, if not for this machine."""
    is_approximate: bool = False
    """Whether the expected results are those of the float32 model that the file was made from."""
    mask: str | None = None
    """The input that marks the real tokens of a padded batch."""
    skip_padding: str | None = None
    original: Path | None = None
    samples: Sequence[dict[str, np.ndarray]] = ()
    """The float32 file and some inputs, for a peer that quantizes it in its own way."""

    def without_padding(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        """With 0 in the rows that nobody reads."""
        return [x * self.inputs[self.skip_padding][..., None] if self.skip_padding else x for x in results]


@dataclass(frozen=True)
class Engine:
    name: str
    package: str
    build: Callable[[Job], Built]
    origins: tuple[type, ...] = (object,)
    """Of the jobs that it can run. By default it reads the file."""

    def runs(self, origin: BuiltIn | HubModel | Written | None) -> bool:
        return isinstance(origin, self.origins)

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def _apollo(layers: int) -> Callable[[Job], Built]:
    def build(job: Job) -> Built:
        if job.keep_open:
            model = _with_open_shapes(job.path, job.cpu, layers, job.skip_padding)
        else:
            model = compile(job.path, job.inputs, CpuTarget.spec_of(job.cpu), layers, cache=False)
        return Built(partial(model, *job.inputs.values()), len(model.plan.kernels))

    return build


@lru_cache(maxsize=1)
def _with_open_shapes(path: Path, cpu: str | None, layers: int, skip_padding: str | None) -> Model:
    """One compile serves a file's jobs at every length."""
    return compile(path, None, CpuTarget.spec_of(cpu), layers, cache=False, skip_padding=skip_padding)


def _stock_tvm(job: Job, is_scheduled: bool = True) -> Built:
    from apollo_tvm.bench.stock import stock_pipeline  # dlight is slow to import

    use_all_cores()
    target = CpuTarget.spec_of(job.cpu)
    module = from_onnx(onnx.load(job.path), {name: list(array.shape) for name, array in job.inputs.items()})
    module = (stock_pipeline if is_scheduled else relax.get_default_pipeline)(target)(module)
    calls = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    kernels = sum(isinstance(getattr(call, "op", None), tvm.ir.GlobalVar) for call in calls)
    built = tvm.compile(module, target, relax_pipeline=None)
    main = relax.VirtualMachine(built, tvm.cpu())["main"]
    tensors = map(tvm.runtime.tensor, job.inputs.values())
    return Built(partial(main, *tensors), kernels, partial(from_tvm, as_torch=False))


def _session(job: Job) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = core_count(), 3
    return onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"])


def _onnx_runtime(job: Job) -> Built:
    import onnxruntime

    session = _session(job)
    binding = session.io_binding()
    for name, array in job.inputs.items():
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype)
        value.update_inplace(np.asarray(array, order="C"))
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    return Built(partial(session.run_with_iobinding, binding), None, lambda _: binding.copy_outputs_to_cpu())


def _request(job: Job, keep_open: bool = False, quantizes: bool = False) -> Any:
    import openvino

    core = openvino.Core()
    model = core.read_model(job.path)
    if not keep_open:
        model.reshape({name: list(array.shape) for name, array in job.inputs.items()})
    if quantizes:
        import nncf

        kind = nncf.ModelType.TRANSFORMER if "input_ids" in job.inputs else None
        with redirect_stdout(None):
            model = nncf.quantize(
                model, nncf.Dataset(job.samples), subset_size=len(job.samples), model_type=kind
            )
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    return core.compile_model(model, "CPU", settings).create_infer_request()


def _openvino(job: Job, quantizes: bool = False) -> Built:
    """If it `quantizes`, it starts from the float32 original, with NNCF."""
    request = _request(
        replace(job, path=job.original) if quantizes and job.original else job, quantizes=quantizes
    )
    for name, array in job.inputs.items():
        request.get_tensor(name).data[...] = array

    def start_and_wait() -> None:
        """It changes threads, but does not wrap each result for Python."""
        request.start_async()
        request.wait()

    calls: list[Callable[[], Any]] = [partial(request.infer, share_outputs=True), start_and_wait]
    fastest = min(calls, key=lambda call: statistics.median(timeit.repeat(call, number=1, repeat=15)))
    return Built(fastest, None, lambda _: [tensor.data for tensor in request.output_tensors])


def _in_sorted_groups(job: Job, run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Built:
    """A peer at its best: the texts are sorted, and trimmed in groups of the size that suits it most.

    The sorting, and putting the results together again, are not timed.
    """
    lengths = job.inputs[str(job.mask)].sum(1)
    order = np.argsort(lengths)

    def grouped(size: int) -> Callable[[], list[np.ndarray]]:
        parts = (order[at : at + size] for at in range(0, len(order), size))
        groups = [{name: x[rows, : lengths[rows].max()] for name, x in job.inputs.items()} for rows in parts]
        return lambda: list(map(run, groups))

    def together(results: list[np.ndarray]) -> np.ndarray:
        rows, length = [row for each in results for row in each], job.inputs[str(job.mask)].shape[1]
        padded = [np.pad(x, [(0, length - len(x)), (0, 0)]) if x.ndim == 2 else x for x in rows]
        return np.stack(padded)[np.argsort(order)]

    calls = [grouped(1 << n) for n in range(len(order).bit_length())]
    return Built(min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3))), None, together)


def _sorted_onnx_runtime(job: Job) -> Built:
    session = _session(job)
    return _in_sorted_groups(job, lambda inputs: session.run(None, inputs)[0])


def _sorted_openvino(job: Job) -> Built:
    request = _request(job, keep_open=True)
    return _in_sorted_groups(job, lambda inputs: request.infer(inputs, share_inputs=True)[0])


def _inductor(job: Job) -> Built:
    import torch
    from torch._inductor import config
    from torch.utils._pytree import tree_map

    torch.compiler.reset()  # or the ninth job would run eagerly, past Dynamo's limit of recompiles
    torch.set_num_threads(core_count())
    torch.set_grad_enabled(False)
    # As an option of `torch.compile` it comes too late: Dynamo has made the weights inputs by then.
    config.freezing = True
    assert job.origin
    compiled = torch.compile(job.origin.module(), dynamic=False)
    tensors = map(torch.tensor, job.inputs.values())
    return Built(partial(compiled, *tensors), None, partial(tree_map, torch.Tensor.numpy))


def _xla(job: Job) -> Built:
    import jax

    assert isinstance(job.origin, BuiltIn)
    compiled = jax.jit(job.origin.make().bound(jax_functions()))
    arrays = [jax.numpy.array(array) for array in job.inputs.values()]
    return Built(lambda: jax.block_until_ready(compiled(*arrays)))


def _limit(job: Job) -> Built:
    assert isinstance(job.origin, BuiltIn)
    workload = job.origin.make()
    bytes_read = sum(array.nbytes for array in (*workload.inputs.values(), *workload.weights))
    outputs = (output.type.tensor_type.shape.dim for output in onnx.load(job.path).graph.output)
    bytes_written = sum(4 * math.prod(dim.dim_value for dim in dims) for dims in outputs)
    return Built(
        limit_kernel(bytes_read, bytes_written, workload.flops, CpuTarget.spec_of(job.cpu)),
        None,
        lambda _: [],
    )


OURS, FIXED, STOCK, UNSCHEDULED, LIMIT = "apollo", "fixed", "stock", "unscheduled", "limit"
PEERS = (
    Engine("onnxruntime", "onnxruntime", _onnx_runtime),
    Engine("openvino", "openvino", _openvino),
    Engine("inductor", "torch", _inductor, (BuiltIn, HubModel, Written)),
    Engine("xla", "jax", _xla, (BuiltIn,)),
)
SORTED = {
    "onnxruntime": Engine("onnxruntime, sorted", "onnxruntime", _sorted_onnx_runtime),
    "openvino": Engine("openvino, sorted", "openvino", _sorted_openvino),
}
OWN_INT8 = Engine("openvino-int8", "nncf", partial(_openvino, quantizes=True), ())
LOWER_LAYERS: Sequence[Engine] = [Engine(f"layers={n}", "tvm", _apollo(n)) for n in (0, 1, 2)]
_ALL = (
    Engine(OURS, "tvm", _apollo(3)),
    Engine(FIXED, "tvm", lambda job: _apollo(3)(replace(job, keep_open=False))),
    *LOWER_LAYERS,
    Engine(STOCK, "tvm", _stock_tvm),
    Engine(UNSCHEDULED, "tvm", partial(_stock_tvm, is_scheduled=False)),
    *PEERS,
    *SORTED.values(),
    OWN_INT8,
    Engine(LIMIT, "tvm", _limit, (BuiltIn,)),
)
ENGINES = {engine.name: engine for engine in _ALL}


def reference_outputs(job: Job) -> Sequence[np.ndarray]:
    """For a user's file by ONNX Runtime, or else by ONNX's own slow evaluator."""
    if job.origin:
        return job.origin.reference(job.inputs)
    try:
        if ENGINES["onnxruntime"].installed:
            return _onnx_runtime(job).outputs()
        return list(map(np.asarray, ReferenceEvaluator(str(job.path)).run(None, job.inputs)))
    except Exception as error:  # neither has a common base class for its errors
        raise ModelError(f"no reference result for {job.path}: {' '.join(str(error).split())}") from error


def peer_switches(lanes: int) -> dict[str, str]:
    """The variables that hold peers to vectors of so many float32.

    ONNX Runtime has none, and OpenVINO's products of constant matrices ignore them.
    """
    if lanes >= 16:
        return {}
    onednn, aten, others = ("AVX2", "avx2", "AVX2") if lanes == 8 else ("SSE41", "default", "SSE4_2")
    return {
        "ONEDNN_MAX_CPU_ISA": onednn,
        "ATEN_CPU_CAPABILITY": aten,
        # Inductor's cache ignores that switch, and code made for other vectors then crashes.
        "TORCHINDUCTOR_CACHE_DIR": str(cache_folder() / f"inductor-{aten}"),
        "MKL_ENABLE_INSTRUCTIONS": others,
        "XLA_FLAGS": f"--xla_cpu_max_isa={others}",
    }
