"""An NVIDIA GPU as a target."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.cost.limits import Level, Limits
from apollo_tvm.cost.model import CostModel
from apollo_tvm.errors import InputError
from apollo_tvm.mdh.canonical import Form
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.mdh.split import WIDE_OUTPUT, Reduction, SplitRule
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.options import Options
from apollo_tvm.runtime import cuda_driver as driver
from apollo_tvm.runtime.cuda import KERNEL_ALIGNMENT
from apollo_tvm.runtime.cuda_driver import current_index, present_architecture, require_gpu
from apollo_tvm.runtime.library import compiling_with, source_hash
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.schedule.function import ScatterSchedule, Scheduled, write_function
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup, tile_layout
from apollo_tvm.schedule.stream import StreamShape
from apollo_tvm.targets.cuda.codegen import nvrtc
from apollo_tvm.targets.cuda.codegen.grids import BoundGrids
from apollo_tvm.targets.cuda.codegen.launches import launches_of
from apollo_tvm.targets.cuda.codegen.limits import fit_to_gpu
from apollo_tvm.targets.cuda.codegen.lower import DivideSizes, LowerCudaTiles
from apollo_tvm.targets.cuda.codegen.names import PlainNames
from apollo_tvm.targets.cuda.codegen.shared_memory import shared_bytes
from apollo_tvm.targets.cuda.codegen.split import SplitLaunches
from apollo_tvm.targets.cuda.codegen.writer import CudaWriter
from apollo_tvm.targets.cuda.hardware import COMMON_SHARED_BYTES, Gpu, describe
from apollo_tvm.targets.cuda.roofline import TENSOR_CORE_GAIN, GpuRoofline
from apollo_tvm.targets.cuda.schedule import parameters
from apollo_tvm.targets.cuda.schedule.aligned import schedule_for_any_length
from apollo_tvm.targets.cuda.schedule.open_rows import with_open_rows_recomputed
from apollo_tvm.targets.cuda.schedule.scan import write_scan
from apollo_tvm.targets.cuda.schedule.scatter import CudaScatter
from apollo_tvm.targets.cuda.schedule.streamed import CudaStream, stream_shape
from apollo_tvm.targets.target import DeviceLaunch, Passes, Target
from relay_passes.expr.index import Size
from relay_passes.nodes import PRODUCT, SUM
from relay_passes.refusal import Refusal


def _has_few_outputs(reduction: Reduction) -> bool:
    outputs, folded = reduction.outputs, reduction.iterations // reduction.outputs
    if reduction.form is Form.Y_REDUCE:
        return outputs < WIDE_OUTPUT and folded >= 512 and reduction.iterations >= 1 << 18
    return outputs < 64 and folded > 1 << 15


def _as_present(gpu: Gpu) -> Gpu:
    """With what the current GPU says of itself, if it is of that architecture.

    Otherwise the model may meet any later one, unless a suffix such as `a` ties it to its own.
    """
    if (index := current_index()) is None or present_architecture(index) != f"sm_{gpu.number}":
        is_tied = gpu.arch != f"sm_{gpu.number}"
        return gpu if is_tied else replace(gpu, shared_bytes=min(gpu.shared_bytes, COMMON_SHARED_BYTES))
    transfers = 2e3 * driver.attribute(index, driver.MEMORY_KILOHERTZ)  # on both edges of the clock
    return replace(
        gpu,
        multiprocessors=driver.attribute(index, driver.MULTIPROCESSORS),
        shared_bytes=driver.attribute(index, driver.SHARED_BYTES),
        resident_threads=driver.attribute(index, driver.RESIDENT_THREADS),
        cycles_per_second=1e3 * driver.attribute(index, driver.KILOHERTZ) or gpu.cycles_per_second,
        memory_bytes_per_second=transfers * driver.attribute(index, driver.BUS_BITS) / 8
        or gpu.memory_bytes_per_second,
    )


class CudaTarget(Target):
    name, languages, has_object_files, is_synchronous = "cuda", ("cuda",), False, False
    multiplies_halves = True
    alignment = KERNEL_ALIGNMENT
    hardware: Gpu
    _compiles = True

    @classmethod
    def of(cls, spec: tvm.target.Target, options: Options) -> CudaTarget:
        if options.cost_model is not None:
            raise InputError("a cost model corrects the roofline of a CPU; CUDA has none yet")
        return cls(
            spec,
            replace(
                _as_present(describe(str(spec.attrs["arch"]))), atomics=options.atomics, tf32=options.tf32
            ),
        )

    @staticmethod
    def spec_of(model: str | None = None) -> tvm.target.Target:
        """Without a GPU, the default is the oldest architecture that has all our schedules but Hopper's."""
        present = present_architecture() or "sm_80"
        arch = {"sm_90": "sm_90a"}.get(present, present) if model is None else model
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
        return parameters.tilings_alone(mdh, self.hardware)

    def parameter_choices(self, group: TileGroup) -> Iterable[Parameters]:
        return [Parameters()]

    def tile_threads(self, group: TileGroup) -> int:
        """A tile's own buffer ignores the cut axes, which can make a contraction of a plain reduction."""
        threads = parameters.block_threads(group)
        if threads > parameters.USUAL_THREADS:
            stages = tile_layout(with_open_rows_recomputed(group))
            if any(parameters.matrix_roles(stage.mdh) for stage in stages):
                return parameters.USUAL_THREADS
        return threads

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
        group = with_open_rows_recomputed(group)
        schedules = schedule_for_any_length(tile_layout(group), threads, self.hardware)
        return write_function(group, schedules, self.writer, threads)

    def schedule_scatter(self, scatter: Scatter) -> ScatterSchedule:
        return CudaScatter(scatter, self.hardware)

    def walks(self, op: str) -> bool:
        """TVM's own scan leaves out barriers, trusting the threads of a warp to keep in step."""
        return op in (SUM, PRODUCT)

    def write_lines(self, writer: Writer, lines: Lines) -> None:
        assert isinstance(writer, CudaWriter)
        write_scan(writer, lines)

    def writer(self, variables: dict[Size, tirx.Var]) -> Writer:
        return CudaWriter(variables)

    def fitted(self, function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, Refusal | None]:
        return fit_to_gpu(function, self.hardware, self.source)

    def kernel_passes(self) -> tuple[Passes, Passes]:
        bound = tirx.transform.BindTarget(self.spec.with_host(self.host))
        return [LowerCudaTiles(self.hardware), bound, SplitLaunches()], [
            DivideSizes(),
            tirx.transform.LowerIntrin(),
        ]

    def fallback_passes(self) -> Passes:
        from tvm.s_tir import dlight  # slow to import, and needed only here

        return [
            dlight.ApplyDefaultSchedule(dlight.gpu.Fallback()),
            BoundGrids(),
            PlainNames(),
        ]

    def compiling(self) -> AbstractContextManager[None]:
        """TVM's own compile would use fast-math."""
        return compiling_with(self._fatbin if self._compiles else str.encode)

    def source(self, function: tirx.PrimFunc, language: str = "cuda") -> str:
        return "\n".join(cuda_sources(self._uncompiled(function)))

    def device_launches(self, function: tirx.PrimFunc) -> Sequence[DeviceLaunch] | None:
        name = str(function.attrs["global_symbol"])
        with tvm.transform.PassContext(), compiling_with(str.encode):
            module = tvm.transform.Sequential(self.kernel_passes()[0])(tvm.IRModule({name: function}))
            kernels = tvm.IRModule(
                {each: f for each, f in module.functions_items() if each.name_hint != name}
            )
            sources = list(cuda_sources(codegen_build(kernels, self.spec))) if kernels.functions else []
        return launches_of(module, name, b"".join(map(self._fatbin, sources)))

    def machine_for(self, kernels: Iterable[tirx.PrimFunc]) -> Machine:
        return replace(
            self.machine, shared_bytes=max((shared_bytes(each.body) for each in kernels), default=0)
        )

    def device_code(self, module: tvm.runtime.Module) -> dict[str, bytes]:
        sources = list(dict.fromkeys(cuda_sources(module)))
        with ThreadPoolExecutor(core_count()) as pool:
            return dict(zip(map(source_hash, sources), pool.map(self._fatbin, sources), strict=True))

    def fingerprint(self) -> list[str]:
        return [*super().fingerprint(), nvrtc.version()]

    @property
    def host(self) -> tvm.target.Target:
        return self.spec.host or tvm.target.Target("llvm")

    @cached_property
    def machine(self) -> Machine:
        return replace(super().machine, gpu=self.hardware.arch)

    def require_here(self) -> None:
        require_gpu(self.machine)
        super().require_here()

    def _uncompiled(self, function: tirx.PrimFunc) -> tvm.runtime.Module:
        twin = copy.copy(self)
        twin._compiles = False
        return twin.build_kernel(function)

    def _fatbin(self, source: str) -> bytes:
        key = source_hash("\n".join([nvrtc.version(), self.hardware.arch, source]))
        if self.store and (kept := self.store.kernel(key)):
            return kept
        code = nvrtc.compile_at_best(source, self.hardware.arch).fatbin
        if self.store:
            self.store.add_kernel(key, code)
        return code


def cuda_sources(module: tvm.runtime.Module) -> Iterator[str]:
    if module.kind == "cuda":
        yield str(module.inspect_source("cuda"))
    for imported in module.imports:
        yield from cuda_sources(imported)
