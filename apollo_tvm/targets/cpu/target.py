"""The CPU as a target."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from pathlib import Path

import tvm
from tvm import tirx
from tvm.target import codegen

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.cost.limits import Level, Limits
from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.records import Record
from apollo_tvm.mdh.form import Mdh
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.mdh.split import WIDE_OUTPUT, Reduction, SplitRule
from apollo_tvm.mdh.streaming.form import Streamed
from apollo_tvm.options import Options
from apollo_tvm.plan.sizes import typical_sizes
from apollo_tvm.runtime.machine import absent_features
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.schedule.function import ScatterSchedule, Scheduled, write_function
from apollo_tvm.schedule.layout import Parameters, TiledStage, TileGroup
from apollo_tvm.schedule.stream import StreamShape
from apollo_tvm.targets.cpu.codegen.float_pairs import DefineFloatPairs
from apollo_tvm.targets.cpu.codegen.lower_tiles import LowerCpuTiles
from apollo_tvm.targets.cpu.codegen.vector_writer import VectorWriter
from apollo_tvm.targets.cpu.cost.features import features_of
from apollo_tvm.targets.cpu.cost.learned import Learned
from apollo_tvm.targets.cpu.cost.roofline import Roofline
from apollo_tvm.targets.cpu.cost.streaming import stream_shape
from apollo_tvm.targets.cpu.cost.trees import Correction, shipped_correction
from apollo_tvm.targets.cpu.dots import BFLOAT16_PAIRS
from apollo_tvm.targets.cpu.empty import SkipEmpty
from apollo_tvm.targets.cpu.fallback import AcceptAnyAlignment
from apollo_tvm.targets.cpu.hardware import Cpu, Rates, describe
from apollo_tvm.targets.cpu.probes import measure_rates
from apollo_tvm.targets.cpu.schedule import parameters
from apollo_tvm.targets.cpu.schedule.body import schedule_for_cpu
from apollo_tvm.targets.cpu.schedule.lines import write_lines
from apollo_tvm.targets.cpu.schedule.scatter import CpuScatter
from apollo_tvm.targets.cpu.schedule.streamed import CpuStream
from apollo_tvm.targets.cpu.weights import lift_weights
from apollo_tvm.targets.target import Passes, Target, emitted_features
from relay_passes.expr.index import Size
from relay_passes.expr.ranges import SMALL_WEIGHT
from relay_passes.prepare.winograd import Winograd

_TRIPLES = ("aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu")


def _has_few_outputs(reduction: Reduction) -> bool:
    """Below so many iterations, a second launch costs more than it can gain."""
    outer, outputs = reduction.outer, reduction.outputs
    return outer < 4 and outputs // outer < WIDE_OUTPUT and reduction.iterations >= 1 << 17


class CpuTarget(Target):
    name, languages, has_object_files, is_synchronous = "cpu", ("llvm", "asm"), True, True
    scatter_reductions, runs_loops_in_turn, packs_rows = ("add", "update"), True, True
    repeats_halos = True
    hardware: Cpu

    def __init__(self, spec: tvm.target.Target, hardware: Cpu, correction: Correction | None = None) -> None:
        """`correction` is the user's own."""
        super().__init__(spec, hardware)
        self._correction = correction

    @classmethod
    def of(cls, spec: tvm.target.Target, options: Options) -> CpuTarget:
        spec = _as_it_is(spec)
        cpu = describe(spec)
        correction = None if options.cost_model is None else Correction.read(Path(options.cost_model))
        return cls(
            spec,
            replace(cpu, cores=options.threads or cpu.cores, shares_weights=options.shares_weights),
            correction,
        )

    @staticmethod
    def spec_of(model: str | None = None) -> tvm.target.Target:
        here = tvm.target.Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
        if model is None:
            return here
        if model in (known := codegen.llvm_get_cpu_archlist(here)):
            return tvm.target.Target({"kind": "llvm", "mcpu": model})
        for triple in _TRIPLES:
            if model in codegen.llvm_get_cpu_archlist(tvm.target.Target({"kind": "llvm", "mtriple": triple})):
                return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": model})
        raise ValueError(
            f"unknown CPU {model!r}; choose from {', '.join(known)}, or one of Arm's, such as neoverse-n1"
        )

    @staticmethod
    def completed(spec: tvm.target.Target) -> tvm.target.Target:
        """One that says nothing about its machine is this one."""
        if {"mcpu", "mattr"} & set(spec.attrs.keys()) or _is_foreign(spec):
            return spec
        return tvm.target.Target({**spec.export(), "mcpu": codegen.llvm_get_system_cpu()})

    def with_call_seconds(self, seconds: float) -> CpuTarget:
        return CpuTarget(self.spec, replace(self.hardware, call_seconds=seconds), self._correction)

    @property
    def can_be_timed(self) -> bool:
        is_here = self.hardware.name == codegen.llvm_get_system_cpu() and not _is_foreign(self.spec)
        is_whole = [*self.spec.attrs.get("mattr", ())] == [*_as_it_is(self.spec_of()).attrs.get("mattr", ())]
        return is_here and is_whole and self.threads <= core_count()

    @property
    def threads(self) -> int:
        return self.hardware.cores

    @property
    def rates(self) -> Sequence[float]:
        return astuple(self.hardware.rates)

    def measured_rates(self) -> Sequence[float]:
        return astuple(measure_rates(self, self.hardware))

    def with_rates(self, rates: Sequence[float]) -> CpuTarget:
        if len(rates) != len(self.rates):  # of another release
            return self
        return CpuTarget(self.spec, replace(self.hardware, rates=Rates(*rates)), self._correction)

    def activation_type(self, largest_weight: int) -> str | None:
        dots = (dot for dot in self.hardware.dots if dot.lanes == self.hardware.lanes and dot.right == "int8")
        return next((dot.left for dot in dots if largest_weight <= SMALL_WEIGHT or not dot.pairs_first), None)

    @property
    def multiplies_pairs(self) -> bool:
        return any(dot.left == "int16" and dot.lanes == self.hardware.lanes for dot in self.hardware.dots)

    def graph_passes(self) -> Passes:
        return [Winograd(typical_sizes)]

    @property
    def key(self) -> str:
        return self.hardware.key

    @property
    def tile_bytes(self) -> int:
        return self.hardware.tile_bytes

    @property
    def split_rule(self) -> SplitRule:
        return SplitRule(_has_few_outputs, lanes=64, block_iterations=1 << 15, shortest_block=32)

    def stream_shape(self, stream: Streamed) -> StreamShape | None:
        return stream_shape(stream)

    def tilings_alone(self, mdh: Mdh, every: bool) -> Iterable[TiledStage]:
        return parameters.tilings_alone(mdh, self.hardware, every)

    def allows(self, stage: TiledStage) -> bool:
        keeps_panels = not self.hardware.shares_weights or parameters.keeps_panels_whole(stage)
        suits = parameters.keeps_batches_together(stage) and parameters.fills_vectors(stage, self.hardware)
        return keeps_panels and suits and not parameters.splits_lines(stage)

    def parameter_choices(self, group: TileGroup) -> Iterable[Parameters]:
        return parameters.parameter_choices(group, self.hardware)

    def tile_threads(self, group: TileGroup) -> int:
        return 1

    def prior(self) -> CostModel:
        return Roofline(self.hardware)

    def cost_model(self) -> CostModel:
        return Learned(self.hardware, self._correction, "own model" if self._correction else Learned.name)

    def limits(self) -> Limits:
        cpu, rates = self.hardware, self.hardware.rates
        levels = (
            Level("L2", cpu.l2_bytes * cpu.cores, rates.l2_bytes * cpu.cores),
            Level("L3", cpu.l3_bytes, rates.l3_bytes * cpu.cores),
            Level("memory", math.inf, rates.memory_bytes * cpu.cores),
        )
        gain = max(dot.group / dot.slots for dot in cpu.dots if dot.total == "int32")
        gains = {"float64": 0.5, "int32": gain} | ({"bfloat16": 2} if BFLOAT16_PAIRS in cpu.dots else {})
        return Limits(rates.flops * cpu.cores, levels, 1 / rates.launches, gains)

    def features(self, group: TileGroup) -> Sequence[float]:
        return features_of(group, self.hardware)

    def cost_model_after(self, records: Iterable[Record]) -> CostModel:
        from apollo_tvm.targets.cpu.cost.training import fit, samples_by_kernel  # xgboost is slow to import

        start = self._correction or shipped_correction()
        return Learned(self.hardware, fit(samples_by_kernel(records).values(), start))

    def schedule(self, group: TileGroup) -> Scheduled:
        cpu = replace(self.hardware, parameters=group.parameters)
        if group.is_stream:
            return write_function(group, [CpuStream(group.stages[0], cpu)], self.writer, 1)
        return write_function(group, schedule_for_cpu(group, cpu), self.writer, 1)

    def schedule_scatter(self, scatter: Scatter) -> ScatterSchedule:
        return CpuScatter(scatter, self.hardware)

    def walks(self, op: str) -> bool:
        return True

    def write_lines(self, writer: Writer, lines: Lines) -> None:
        write_lines(writer, lines, self.hardware)

    def writer(self, variables: dict[Size, tirx.Var]) -> Writer:
        return VectorWriter(variables, self.hardware.avx512)

    def kernel_passes(self) -> tuple[Passes, Passes]:
        bound = tirx.transform.BindTarget(self.spec.with_host(self.host))
        return [SkipEmpty(), LowerCpuTiles(), DefineFloatPairs(), bound, tirx.transform.SplitHostDevice()], []

    def fallback_passes(self) -> Passes:
        return [AcceptAnyAlignment(), SkipEmpty(sees_writes=False)]

    def without_weights(self, lowered: tvm.IRModule) -> tuple[tvm.IRModule, tuple[tvm.runtime.Tensor, ...]]:
        return lift_weights(lowered)

    def build_kernel(self, function: tirx.PrimFunc) -> tvm.runtime.Module:
        built = self.lower_kernel(function)
        if not _is_foreign(self.spec):  # LLVM emits machine code on first use; do that in this thread
            built.get_function(str(function.attrs["global_symbol"]))
        return built

    def source(self, function: tirx.PrimFunc, language: str) -> str:
        return str(self.build_kernel(function).inspect_source("ll" if language == "llvm" else language))

    def fingerprint(self) -> list[str]:
        own = [self._correction.content.decode()] if self._correction else []
        return [*super().fingerprint(), *own]


def _as_it_is(spec: tvm.target.Target) -> tvm.target.Target:
    """LLVM's name for this CPU may promise extensions that it lacks, or that a virtual machine hides.

    AMD's `sse4a` is left out too: it gains nothing, and would tie the code to AMD.
    """
    if "mattr" in spec.attrs or _is_foreign(spec):
        return spec
    features, is_here = emitted_features(spec), spec.attrs.get("mcpu") == codegen.llvm_get_system_cpu()
    unwanted = features & {"sse4a"} | (absent_features(features) if is_here else set())
    return (
        tvm.target.Target({**spec.export(), "mattr": [f"-{name}" for name in sorted(unwanted)]})
        if unwanted
        else spec
    )


def _is_foreign(spec: tvm.target.Target) -> bool:
    return spec.attrs.get("mtriple") not in (None, codegen.llvm_get_system_triple())
