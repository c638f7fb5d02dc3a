"""An NVIDIA GPU as a target."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import tvm
from tvm import tirx

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.cost.limits import Level, Limits
from apollo_tvm.cost.model import CostModel
from apollo_tvm.errors import InputError
from apollo_tvm.mdh.canonical import Form
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.mdh.split import WIDE_OUTPUT, Reduction, SplitRule
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.options import Options
from apollo_tvm.runtime.cuda import present_architecture, require_gpu
from apollo_tvm.runtime.library import compiling_with, source_hash
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.runtime.signature import Signature
from apollo_tvm.schedule.function import ScatterSchedule, Scheduled, write_function
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup, tile_layout
from apollo_tvm.schedule.stream import StreamShape
from apollo_tvm.targets.cuda.codegen import nvcc
from apollo_tvm.targets.cuda.codegen.limits import fit_to_gpu
from apollo_tvm.targets.cuda.codegen.lower import LowerCudaTiles
from apollo_tvm.targets.cuda.codegen.names import PlainNames
from apollo_tvm.targets.cuda.codegen.split import SplitLaunches
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.graphs import CaptureCudaGraphs, can_replay
from apollo_tvm.targets.cuda.hardware import Gpu, describe
from apollo_tvm.targets.cuda.roofline import TENSOR_CORE_GAIN, GpuRoofline
from apollo_tvm.targets.cuda.schedule import parameters
from apollo_tvm.targets.cuda.schedule.body import schedule_for_cuda
from apollo_tvm.targets.cuda.schedule.scatter import CudaScatter
from apollo_tvm.targets.cuda.schedule.streamed import CudaStream, stream_shape
from apollo_tvm.targets.target import Passes, Target
from relay_passes.expr.index import Size
from relay_passes.refusal import Refusal


def _has_few_outputs(reduction: Reduction) -> bool:
    outputs, folded = reduction.outputs, reduction.iterations // reduction.outputs
    if reduction.form is Form.Y_REDUCE:
        return outputs < WIDE_OUTPUT and folded >= 512 and reduction.iterations >= 1 << 18
    return outputs < 64 and folded > 1 << 15


class CudaTarget(Target):
    name, languages, has_object_files, is_synchronous = "cuda", ("cuda",), False, False
    multiplies_halves = True
    hardware: Gpu

    @classmethod
    def of(cls, spec: tvm.target.Target, options: Options) -> CudaTarget:
        if options.cost_model is not None:
            raise InputError("a cost model corrects the roofline of a CPU; CUDA has none yet")
        return cls(spec, replace(describe(str(spec.attrs["arch"])), atomics=options.atomics))

    @staticmethod
    def spec_of(model: str | None = None) -> tvm.target.Target:
        arch = present_architecture() or "sm_90" if model is None else model
        return tvm.target.Target({"kind": "cuda", "arch": describe(arch).arch})

    @staticmethod
    def is_present() -> bool:
        return present_architecture() is not None

    @property
    def key(self) -> str:
        return self.hardware.arch

    @property
    def tile_bytes(self) -> int:
        return self.hardware.shared_bytes

    @property
    def split_rule(self) -> SplitRule:
        return SplitRule(
            _has_few_outputs,
            lanes=256,
            block_iterations=1 << 14,
            shortest_block=16,
            depth=1024,
            atomics=self.hardware.atomics,
        )

    def stream_shape(self, stream: Streamed) -> StreamShape | None:
        return stream_shape(stream, self.hardware)

    def tilings_alone(self, mdh: Mdh, every: bool) -> Iterable[TiledStage]:
        return parameters.tilings_alone(mdh)

    def parameter_choices(self, group: TileGroup) -> Iterable[Parameters]:
        return [Parameters()]

    def tile_threads(self, group: TileGroup) -> int:
        return parameters.block_threads(group)

    def prior(self) -> CostModel:
        return GpuRoofline(self.hardware)

    def limits(self) -> Limits:
        gpu = self.hardware
        return Limits(
            2 * gpu.lanes * gpu.multiprocessors * gpu.cycles_per_second,
            (Level("memory", math.inf, gpu.memory_bytes_per_second),),
            gpu.launch_seconds,
            dict.fromkeys(gpu.tensor_core_types, TENSOR_CORE_GAIN),
        )

    def schedule(self, group: TileGroup) -> Scheduled:
        threads = self.tile_threads(group)
        if group.is_stream:
            return write_function(group, [CudaStream(group.stages[0], self.hardware)], self.writer, threads)
        return write_function(
            group, schedule_for_cuda(tile_layout(group), threads, self.hardware), self.writer, threads
        )

    def schedule_scatter(self, scatter: Scatter) -> ScatterSchedule:
        return CudaScatter(scatter, self.hardware)

    def writer(self, variables: dict[Size, tirx.Var]) -> Writer:
        return CudaWriter(variables)

    def fitted(self, function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, Refusal | None]:
        return fit_to_gpu(function, self.hardware, self.source)

    def kernel_passes(self) -> tuple[Passes, Passes]:
        bound = tirx.transform.BindTarget(self.spec.with_host(self.host))
        return [LowerCudaTiles(), bound, SplitLaunches()], [tirx.transform.LowerIntrin()]

    def fallback_passes(self) -> Passes:
        from tvm.s_tir import dlight  # slow to import, and needed only here

        return [dlight.ApplyDefaultSchedule(dlight.gpu.Fallback()), PlainNames()]

    def replay_passes(self, signature: Signature, plan: Plan) -> Passes:
        return [CaptureCudaGraphs()] if can_replay(signature, plan) else []

    def compiling(self) -> AbstractContextManager[None]:
        """TVM's own compile would use fast-math."""
        return compiling_with(self._fatbin)

    def source(self, function: tirx.PrimFunc, language: str = "cuda") -> str:
        return "\n".join(cuda_sources(self.build_kernel(function)))

    def device_code(self, module: tvm.runtime.Module) -> dict[str, bytes]:
        return {source_hash(source): self._fatbin(source) for source in cuda_sources(module)}

    def fingerprint(self) -> list[str]:
        return [*super().fingerprint(), nvcc.version()]

    @property
    def host(self) -> tvm.target.Target:
        return self.spec.host or tvm.target.Target("llvm")

    @cached_property
    def machine(self) -> Machine:
        return replace(super().machine, gpu=self.hardware.arch)

    def require_here(self) -> None:
        require_gpu(self.hardware.arch)
        super().require_here()

    def _fatbin(self, source: str) -> bytes:
        return nvcc.compile_source(source, self.hardware.arch).fatbin


def cuda_sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield str(module.inspect_source("cuda"))
    for imported in module.imports:
        yield from cuda_sources(imported)
