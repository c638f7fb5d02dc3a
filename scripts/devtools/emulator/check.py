"""`scripts/check_cuda.py`: NVRTC says what each kernel needs, and the emulator whether it is right."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.table import Table

from apollo_tvm.bench.engines import Job, reference_outputs
from apollo_tvm.bench.measure import Measurement, check_outputs
from apollo_tvm.cli import options
from apollo_tvm.cli.models import built_in, open_model
from apollo_tvm.errors import InputError, ModelError
from apollo_tvm.explaining.text import summary
from apollo_tvm.runtime.threads import core_count
from apollo_tvm.targets import spec_of_flags
from apollo_tvm.targets.cuda.codegen import nvrtc
from devtools.emulator.device import EmulationError, Launch
from devtools.emulator.model import EmulatedModel, emulate
from devtools.emulator.toolchain import require_compiler

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def check(
    model: options.ModelArgument,
    inputs: options.InputsOption = None,
    shape: options.ShapeOption = None,
    layers: options.LayersOption = 3,
    arch: Annotated[str, typer.Option(help="The CUDA architecture.")] = "sm_90a",
    atomics: Annotated[bool, typer.Option("--atomics", help="Let blocks add into one result.")] = False,
) -> None:
    """Compile a model's kernels with NVRTC, and run them on the CPU against a reference.

    The status is 0 only if the results are right, nothing faults and nothing spills.
    """
    require_compiler()
    nvrtc.compile_source("", arch)  # fails early if NVRTC is missing, or lacks this architecture
    proto, signature, given = open_model(model, inputs, shape)
    arrays = signature.made_up() if given is None else given
    with options.console(stderr=True).status("compiling") as status:
        emulated = emulate(proto, arrays, spec_of_flags("cuda", arch), layers, atomics=atomics)
        resources = _resources(emulated, arch)
        status.update("emulating")
        result = _compare(emulated, arrays, reference_outputs(Job(Path(model), arrays, built_in(model))))

    screen = options.console()
    screen.print(f"{summary(emulated.plan)}; for {arch}")
    screen.print(_table(resources, emulated.launches))
    if emulated.plan.fallbacks:
        screen.print("operators that fall back to TVM ran on the CPU; their CUDA is not checked")
    if result.error is not None:
        screen.print(f"largest error: {result.error:.2g}")
    failures = [result.failure] if result.failure else []
    failures += [f"{name} spills {r.spilled_bytes} bytes" for name, r in resources.items() if r.spilled_bytes]
    for failure in failures:
        screen.print(f"failed: {failure}", soft_wrap=True)
    if failures:
        raise typer.Exit(1)
    screen.print("passed: the results are right, nothing faults and nothing spills")


def main() -> None:
    try:
        app(prog_name="check_cuda.py")
    except (ModelError, InputError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")


def _resources(emulated: EmulatedModel, arch: str) -> dict[str, nvrtc.Resources]:
    with ThreadPoolExecutor(core_count()) as pool:
        compiled = pool.map(lambda source: nvrtc.compile_at_best(source, arch), emulated.sources.values())
        return {name: used for each in compiled for name, used in each.resources.items()}


def _compare(emulated: EmulatedModel, arrays: options.Arrays, expected: Sequence[np.ndarray]) -> Measurement:
    """By the benchmark's standard of a right result."""
    try:
        outputs = emulated(**arrays)
    except EmulationError as fault:
        return Measurement(failure=str(fault))
    result = Measurement()
    check_outputs(outputs if isinstance(outputs, tuple) else [outputs], expected, result)
    return result


def _table(resources: Mapping[str, nvrtc.Resources], launches: Sequence[Launch]) -> Table:
    """In the order of launch. Kernels that a fault kept from running come last."""
    table = Table("kernel", box=box.SIMPLE_HEAD)
    for heading in ("grid", "block", "registers", "shared bytes", "spilled bytes"):
        table.add_column(heading, justify="right")
    for launch in dict.fromkeys(launches):
        used = resources[launch.name]
        numbers = (launch.grid, launch.block, used.registers, launch.shared_bytes, used.spilled_bytes)
        table.add_row(launch.name, *map(str, numbers))
    launched = {launch.name for launch in launches}
    for name, used in resources.items():
        if name not in launched:
            table.add_row(name, "-", "-", str(used.registers), "-", str(used.spilled_bytes))
    return table
