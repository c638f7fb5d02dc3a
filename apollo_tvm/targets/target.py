"""What a target is: everything in which one kind of machine differs from another."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import tvm
from tvm import tirx
from tvm.target import codegen
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

from apollo_tvm.codegen.writer import Writer
from apollo_tvm.cost.limits import Limits
from apollo_tvm.cost.model import CostModel
from apollo_tvm.cost.records import Record
from apollo_tvm.mdh.lines import Lines
from apollo_tvm.mdh.scatter import Scatter
from apollo_tvm.options import Options
from apollo_tvm.plan.hardware import Hardware
from apollo_tvm.runtime.host import system_of
from apollo_tvm.runtime.machine import Machine
from apollo_tvm.schedule.function import ScatterSchedule, Scheduled
from apollo_tvm.schedule.layout import TiledStage, TileGroup
from apollo_tvm.targets.dl_tensor import AddByteOffsets
from relay_passes.expr.index import Size
from relay_passes.refusal import Refusal
from relay_passes.scopes import one_at_a_time

ALWAYS_RUNS = "apollo.always_runs"  # on a kernel that checks its indices even if it writes nothing
SYSTEM_PREFIX = "system_lib_prefix"  # TVM's, on a module whose code registers itself when it is linked
KERNEL = "apollo.kernel"  # marks the PrimFuncs that we scheduled
STRUCTURE = "apollo.structure"  # on a kernel: a hash of what it was written from
OUTPUTS = "apollo.outputs"  # on a kernel: how many of its last parameters it writes
# The extensions that LLVM uses unasked. Virtual machines hide many of the others, such as `pku`.
_EMITTED = re.compile(
    r"s?sse\d?.?.?|avx.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|xop|tbm|adx|egpr|ndd|push2pop2|ppx|ccmp|nf|zu|cf"
    r"|neon|fp-armv8|fullfp16|fp16fml|bf16|dotprod|i8mm|lse|rdm|sve.*"
)
# Kernels come unrolled and vectorised. At its default of 3, LLVM takes a third longer and gains nothing.
_EFFORT = {"opt-level": 2}
Passes = list[tvm.transform.Pass]


def emitted_features(spec: tvm.target.Target) -> set[str]:
    """The extensions that code for this target may hold, by LLVM's names."""
    return {str(name) for name in codegen.llvm_get_cpu_features(spec) if _EMITTED.fullmatch(name)}


@dataclass(frozen=True)
class DeviceLaunch:
    """One launch that a kernel makes on a device. One that adds atomically, for example, first clears."""

    code: bytes
    name: str
    blocks: Any
    """An expression of the kernel's sizes."""
    threads: int
    shared_bytes: int
    arguments: Sequence[int]
    """Numbers of the kernel's parameters."""


class KernelStore(Protocol):
    def kernel(self, key: str) -> bytes | None: ...

    def add_kernel(self, key: str, code: bytes) -> None: ...


class Target(Hardware, ABC):
    """The methods are in the order in which a model meets them. Those of planning are `Hardware`'s."""

    name: ClassVar[str]
    """As users and TVM name the device."""
    languages: ClassVar[tuple[str, ...]]
    """In which `source` shows a kernel."""
    has_object_files: ClassVar[bool]
    """Whether a kernel is one object file, which can be cached."""
    is_synchronous: ClassVar[bool]
    """Whether a kernel has ended when its launch returns, so that the host's clock can time it."""
    alignment: ClassVar[int] = 1
    """In bytes, of the tensors that its kernels take."""
    scatter_reductions: ClassVar[tuple[str, ...]] = ("add",)
    """Those of `scatter_nd` that `schedule_scatter` takes."""
    multiplies_halves: ClassVar[bool] = False
    """Whether half types are any faster to multiply than float32."""
    packs_rows: ClassVar[bool] = False
    """Whether `lower/packed_rows.py` can frame its kernels."""
    repeats_halos: ClassVar[bool] = False
    """Whether its schedules can write tiles that overlap."""
    runs_loops_in_turn: ClassVar[bool] = False
    """Whether a kernel whose tile loops were never stitched can still be built."""

    def __init__(self, spec: tvm.target.Target, hardware: Any) -> None:
        self.spec, self.hardware = spec, hardware
        self.store: KernelStore | None = None
        """Where a device's machine code is kept."""

    @classmethod
    @abstractmethod
    def of(cls, spec: tvm.target.Target, options: Options) -> Target: ...

    @staticmethod
    @abstractmethod
    def spec_of(model: str | None = None) -> tvm.target.Target:
        """For a processor by its name. By default for this machine's."""

    @staticmethod
    def completed(spec: tvm.target.Target) -> tvm.target.Target:
        """With what the target of a user's own build leaves unsaid."""
        return spec

    @staticmethod
    def is_present() -> bool:
        return True

    def with_call_seconds(self, seconds: float) -> Target:
        """For a caller that takes longer over each launch than TVM's virtual machine."""
        return self

    @property
    def can_be_timed(self) -> bool:
        """Whether it is this machine, so that the compiler may run kernels to choose among them."""
        return False

    @property
    def threads(self) -> int:
        """Of the host, for one launch."""
        return 1

    @property
    def rates(self) -> Sequence[float]:
        """What its prior takes the hardware's speeds to be, as far as those can be measured."""
        return ()

    def measured_rates(self) -> Sequence[float]:
        return ()

    def with_rates(self, rates: Sequence[float]) -> Target:
        return self

    def run(self, passes: Passes, module: tvm.IRModule) -> tvm.IRModule:
        """Every pass runs, whatever the caller's `opt_level`."""
        with one_at_a_time(), self.spec:
            for each in passes:
                module = each(module)
        return module

    def activation_type(self, largest_weight: int) -> str | None:
        """The bytes that it multiplies with signed ones fastest, if it cares."""
        return None

    @property
    def multiplies_pairs(self) -> bool:
        """Whether it multiplies 16-bit integers faster than floats."""
        return False

    def graph_passes(self) -> Passes:
        """Rewrites that pay on this target alone, before the partition."""
        return []

    @abstractmethod
    def prior(self) -> CostModel:
        """The cost model that has learned nothing."""

    def cost_model(self) -> CostModel:
        return self.prior()

    @abstractmethod
    def limits(self) -> Limits: ...

    def features(self, group: TileGroup) -> Sequence[float]:
        """What a tuning log keeps of a tile loop, to learn from."""
        return ()

    def cost_model_after(self, records: Iterable[Record]) -> CostModel:
        return self.cost_model()

    @abstractmethod
    def schedule(self, group: TileGroup) -> Scheduled:
        """Layer I."""

    @abstractmethod
    def schedule_scatter(self, scatter: Scatter) -> ScatterSchedule: ...

    @abstractmethod
    def walks(self, op: str) -> bool:
        """Whether `write_lines` takes an operation of `Lines`. Otherwise it is left to TVM."""

    @abstractmethod
    def write_lines(self, writer: Writer, lines: Lines) -> None: ...

    @abstractmethod
    def writer(self, variables: dict[Size, tirx.Var]) -> Writer: ...

    def fitted(self, function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, Refusal | None]:
        """A stitched kernel at its best, and the limit of the hardware that it still passes."""
        return function, None

    @abstractmethod
    def kernel_passes(self) -> tuple[Passes, Passes]:
        """From tile loops to a host function and its launches; and then what that host function needs."""

    @abstractmethod
    def fallback_passes(self) -> Passes:
        """Prepare what we did not schedule to run on TVM's own code."""

    def without_weights(self, lowered: tvm.IRModule) -> tuple[tvm.IRModule, tuple[tvm.runtime.Tensor, ...]]:
        """By default they stay constants, which the virtual machine uploads."""
        return lowered, ()

    def compiling(self) -> AbstractContextManager[None]:
        """Around every use of TVM's code generators."""
        return nullcontext()

    def lower_kernel(self, function: tirx.PrimFunc) -> tvm.runtime.Module:
        """Kernels are already flat and vectorised, so TVM's simplifier never sees their floats.

        They check no argument: the Relax function checks shapes and strides.
        """
        T, (lowering, for_host) = tirx.transform, self.kernel_passes()
        attributes = {name: function.attrs[name] for name in [SYSTEM_PREFIX] if name in function.attrs}
        module = tvm.IRModule({str(function.attrs["global_symbol"]): function}, attributes)
        with tvm.transform.PassContext():
            module = tvm.transform.Sequential(
                [*lowering, T.MakePackedAPI(), T.SkipAssert(), AddByteOffsets()]
            )(module)
            host_code, device_code = split_host_device_mods(module)
            host_code = tvm.transform.Sequential([T.LowerTVMBuiltin(), *for_host])(host_code)
            with self.compiling():
                return tir_to_runtime(
                    host_code, device_code, tvm.target.Target({**_EFFORT, **self.host.export()})
                )

    def build_kernel(self, function: tirx.PrimFunc) -> tvm.runtime.Module:
        """Ready to be called."""
        return self.lower_kernel(function)

    @abstractmethod
    def source(self, function: tirx.PrimFunc, language: str) -> str: ...

    def device_launches(self, function: tirx.PrimFunc) -> Sequence[DeviceLaunch] | None:
        """A kernel without object files, for the runtime to launch. None if it needs host code of its own."""
        raise NotImplementedError

    def machine_for(self, kernels: Iterable[tirx.PrimFunc]) -> Machine:
        """What these kernels need."""
        return self.machine

    def device_code(self, module: tvm.runtime.Module) -> dict[str, bytes]:
        """What a `Library` needs beside the host's code."""
        return {}

    def allows(self, stage: TiledStage) -> bool:
        return True

    def fingerprint(self) -> list[str]:
        """All of it that compiled code depends on."""
        return [str(self.spec), repr(self.machine), repr(self.hardware)]

    @property
    def host(self) -> tvm.target.Target:
        return self.spec

    @cached_property
    def machine(self) -> Machine:
        host = self.host
        cpu = str(host.attrs.get("mcpu", "generic"))
        features = emitted_features(host)
        system = system_of(str(host.attrs.get("mtriple", codegen.llvm_get_system_triple())))
        return Machine(system, cpu, tuple(sorted(features)), None)

    def require_here(self) -> None:
        """Raises unless this machine can run its code."""
        self.machine.require_host()
