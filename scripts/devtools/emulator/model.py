"""Compile a model for CUDA, and run it with the emulator in the place of the GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tvm
from tvm import relax

from apollo_tvm.build.program import unlinked_program
from apollo_tvm.compiler.passes import fusion_passes
from apollo_tvm.frontend.sizes.requirements import requirements_of
from apollo_tvm.frontend.sources import Examples, Shapes, Source, to_relax
from apollo_tvm.options import Options
from apollo_tvm.runtime.model import Model
from apollo_tvm.runtime.plan import Plan
from apollo_tvm.targets import target_of
from apollo_tvm.targets.cuda.target import CudaTarget
from devtools.emulator.device import Launch
from devtools.emulator.kernels import EmulatedKernels, emulate_kernels


class EmulatedModel:
    """Call it like a `Model`. `sources` has each kernel's CUDA, and `launches` the last call's."""

    def __init__(self, model: Model, plan: Plan, kernels: EmulatedKernels) -> None:
        self.plan = plan
        self.sources = kernels.sources
        self.input_names, self.output_names = model.input_names, model.output_names
        self._device = kernels.device
        self._model = model._watched(partial(_run, kernels))

    @property
    def launches(self) -> list[Launch]:
        return self._device.launches

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        self._device.launches = []
        return self._model(*self._model._with_good_indices(self._model._signature.ordered(inputs, named)))


def emulate(
    source: Source,
    example_inputs: Examples = None,
    target: str | tvm.target.Target = "cuda",
    layers: int = 3,
    *,
    shapes: Shapes = None,
    atomics: bool = False,
    tf32: bool = False,
    edit: Callable[[str], str] | None = None,
) -> EmulatedModel:
    """As `apollo_tvm.compile`. `edit` changes each kernel's CUDA before it is compiled.

    Our kernels and their host code are those that a GPU would get. The virtual machine and the
    operators that fall back to TVM are built for the CPU.
    """
    options = Options(layers, atomics, tf32=tf32)
    gpu, cpu = target_of(target, options), target_of("cpu")
    if not isinstance(gpu, CudaTarget):
        raise ValueError(f"the emulator runs CUDA, not {gpu.spec.kind.name}")
    module, signature = to_relax(source, example_inputs, shapes)
    fused = cpu.run(fusion_passes(gpu, options), module)
    kernels = emulate_kernels(fused, gpu, edit)
    model = Model(unlinked_program(kernels.built, signature, requirements_of(module), cpu), cpu.threads)
    return EmulatedModel(model, Plan.of(fused), kernels)


def _run(
    kernels: EmulatedKernels, _function: Any, name: str, before: bool, _result: Any, *arguments: Any
) -> int:
    """An instrument for the virtual machine."""
    if not before or name not in kernels.hosts:
        return relax.VMInstrumentReturnKind.NO_OP
    kernels.call(name, *arguments)
    return relax.VMInstrumentReturnKind.SKIP_RUN
